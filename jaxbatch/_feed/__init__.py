"""Reading ahead for `Loader` and `scan`: how much at once, and which chunks to keep."""
