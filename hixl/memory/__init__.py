"""Device memory, and how it reaches other processes."""
