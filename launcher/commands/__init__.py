"""The subcommands of `hixl`, one in each file."""
