"""Work that is done once. `precompute.py` is the outline, and calls on the other files."""
