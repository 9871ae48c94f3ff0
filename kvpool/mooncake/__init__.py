"""Mooncake's Python classes, with its names, raw pointers and return codes, on hixl's wire."""

from kvpool.mooncake.engine import TransferEngine
from kvpool.mooncake.store import MooncakeDistributedStore, ReplicateConfig

__all__ = ["MooncakeDistributedStore", "ReplicateConfig", "TransferEngine"]
