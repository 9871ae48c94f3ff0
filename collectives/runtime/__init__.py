"""What runs behind a communicator: its group, links, algorithm table and failure checks."""
