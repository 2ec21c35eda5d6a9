"""Sources that give chosen rows of other sources."""
