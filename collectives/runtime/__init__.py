"""The internals of a communicator: its group, links, algorithm table and failure checks."""
