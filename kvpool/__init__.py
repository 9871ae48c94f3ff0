"""KV caches: paged memory, hand-over between processes, and a pool of prefixes."""

from kvpool.errors import LeaseLostError, OutOfBlocksError, PoolFullError
from kvpool.handover.claim import Claim
from kvpool.handover.courier import Courier
from kvpool.handover.lease import Lease
from kvpool.keys import prefix_keys
from kvpool.paged.cache import PagedCache
from kvpool.paged.spec import HEAD_MAJOR, MLA, TOKEN_MAJOR, CacheSpec
from kvpool.pool.client import Client, connect
from kvpool.pool.lease import PrefixLease
from kvpool.pool.options import BlockInfo
from kvpool.pool.pool import Pool
from kvpool.pool.tenants import Tenant

__all__ = [
    "HEAD_MAJOR",
    "MLA",
    "TOKEN_MAJOR",
    "BlockInfo",
    "CacheSpec",
    "Claim",
    "Client",
    "Courier",
    "Lease",
    "LeaseLostError",
    "OutOfBlocksError",
    "PagedCache",
    "Pool",
    "PoolFullError",
    "PrefixLease",
    "Tenant",
    "connect",
    "prefix_keys",
]
