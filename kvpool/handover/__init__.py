"""Handing a sequence's KV from one process's cache to another's."""
