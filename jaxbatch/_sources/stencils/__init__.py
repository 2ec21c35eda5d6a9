"""Sources whose every row is several rows of another: those of `around`, and of `pack`."""
