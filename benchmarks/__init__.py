"""Benchmarks of hixl against other libraries. See `python -m benchmarks --help`."""
