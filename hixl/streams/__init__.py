"""Ordered background work on a device: streams, events and kernels."""
