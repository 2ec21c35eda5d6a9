"""What runs things: threads, their turns in user code, processes and compiled programs."""
