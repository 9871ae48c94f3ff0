"""Tagged messages from one rank to another."""
