"""Sources that hold values: in memory, on a device, in a file or in chunks."""
