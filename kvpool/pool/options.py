"""What a put can say besides its keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hixl.base.settings import parse_seconds
from hixl.errors import UsageError
from kvpool.keys import as_tokens
from kvpool.pool.messages import Commit, Describe
from kvpool.pool.pins import PinKind
from kvpool.pool.replication import check_replicas
from kvpool.pool.session import tenant_version

MAX_BLOCK_TOKENS = 32768


@dataclass(frozen=True)
class BlockInfo:
    """What the pool's KV events say of the blocks of one put. Without events it is ignored.

    Attributes:
        token_ids: The tokens of all the blocks, in order. Further tokens are ignored.
        block_size: The number of tokens in a block, up to 32,768.
        hashes: What the engine's own events call each block: bytes, or an integer of 64 bits. By
            default the put's keys, as 16 bytes each.
        parent_hash: The hash of the block before the first, or None at the start of a sequence.
        lora_name: The name of the LoRA adapter, if any.
    """

    token_ids: Sequence[int] | Any
    block_size: int
    hashes: Sequence[bytes | int] | None = None
    parent_hash: bytes | int | None = None
    lora_name: str | None = None


class PutOptions(NamedTuple):
    """The options of a put, after they have been checked."""

    version: bytes
    wait_s: float
    pin: PinKind | None = None
    pin_s: float = 0
    replicas: int | None = None
    waits_for_directory: bool = True
    blocks: Sequence[Describe] = ()  # whose `hold` and `position` are still to be set

    def commit(self, hold: int) -> Commit:
        """Return the request that ends one part of the put."""
        return Commit(hold, self.pin, self.pin_s, self.replicas or 0, self.waits_for_directory)


def put_options(
    tenant: str,
    keys: list[bytes],
    *,
    version: str | int = "",
    wait_s: float = 1.0,
    pin: bool = False,
    replicas: int | None = None,
    wait_for_directory: bool = True,
    info: BlockInfo | None = None,
) -> PutOptions:
    """Check the options of `Client.put`."""
    return PutOptions(
        tenant_version(tenant, version),
        0 if wait_s == 0 else parse_seconds(wait_s),
        PinKind.HARD if pin else None,
        0,
        None if replicas is None else check_replicas(replicas),
        bool(wait_for_directory),
        () if info is None else _descriptions(info, keys),
    )


def _descriptions(info: BlockInfo, keys: list[bytes]) -> list[Describe]:
    if not isinstance(info, BlockInfo):
        raise UsageError(f"info must be a kvpool.BlockInfo, not {type(info).__name__}")
    size, hashes = info.block_size, list(keys if info.hashes is None else info.hashes)
    if not isinstance(size, int) or not 0 < size <= MAX_BLOCK_TOKENS:
        raise UsageError(f"block_size must be from 1 to {MAX_BLOCK_TOKENS}, not {size!r}")
    tokens, parents = as_tokens(info.token_ids), [info.parent_hash, *hashes]
    if len(hashes) != len(keys) or len(tokens) < size * len(keys):
        given = f"{len(hashes)} hashes and {len(tokens)} tokens"
        raise UsageError(f"{len(keys)} blocks of {size} tokens cannot have {given}")
    for each in parents[info.parent_hash is None :]:
        if not (type(each) is bytes or (type(each) is int and -(2**63) <= each < 2**64)):
            raise UsageError(f"a block's hash must be bytes or an integer of 64 bits, not {each!r}")
    return [
        Describe(0, 0, each, parents[at], tokens[at * size :][:size].tobytes(), info.lora_name)
        for at, each in enumerate(hashes)
    ]
