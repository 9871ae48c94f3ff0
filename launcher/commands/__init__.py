"""The subcommands of `hixl`, one to a file."""
