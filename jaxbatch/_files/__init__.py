"""Finding files and reading their bytes, on a disk or behind a URL."""
