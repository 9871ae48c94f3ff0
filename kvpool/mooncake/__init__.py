"""Mooncake's Python classes, with the same names, raw pointers and return codes.

They use hixl's protocols, so they cannot communicate with real Mooncake peers.
"""

from kvpool.mooncake.buffers import BufferHandle, MooncakeHostMemAllocator
from kvpool.mooncake.config import ObjectDataType, ReplicateConfig, SoftPinAction
from kvpool.mooncake.engine import TransferEngine
from kvpool.mooncake.store import MooncakeDistributedStore

__all__ = [
    "BufferHandle",
    "MooncakeDistributedStore",
    "MooncakeHostMemAllocator",
    "ObjectDataType",
    "ReplicateConfig",
    "SoftPinAction",
    "TransferEngine",
]
