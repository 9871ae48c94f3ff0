"""One-sided transfers: reading and writing memory that another process has registered."""
