"""Sources whose rows are read one record at a time, and then collated."""
