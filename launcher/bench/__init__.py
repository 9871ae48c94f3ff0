"""Timing collectives, as nccl-tests does."""
