"""A whole dataset: its leaves checked together, and the functions that cut and join it."""
