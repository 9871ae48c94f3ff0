"""The programs that `hixl bench` and `hixl tune` run."""
