"""Device memory, and sharing it with other processes."""
