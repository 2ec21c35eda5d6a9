"""Where the slots of a batch go: devices, meshes and processes."""
