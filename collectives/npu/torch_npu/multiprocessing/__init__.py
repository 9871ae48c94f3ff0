"""Sharing NPU tensors between processes."""
