"""Everything that can be a leaf of a dataset, and how its rows are read."""
