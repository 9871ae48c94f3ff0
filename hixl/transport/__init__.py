"""Addresses, the shared secret, and the Unix, TCP and ZeroMQ sockets that other layers use."""
