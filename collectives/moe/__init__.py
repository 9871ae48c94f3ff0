"""Sending tokens to the ranks of their experts, and the answers back."""
