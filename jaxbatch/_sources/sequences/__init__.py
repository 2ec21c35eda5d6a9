"""Sources whose rows are runs of consecutive values in a store."""
