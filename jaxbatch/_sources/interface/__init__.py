"""What every source implements, and what a read is given."""
