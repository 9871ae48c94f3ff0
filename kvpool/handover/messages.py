"""The ticket of a hand-over, and the messages between its two sides.

The *holder* puts a *lease* on blocks of its cache, and gives out the lease's *ticket*. The other
side turns tickets into a *claim*, and moves the bytes: it pulls from or pushes into the blocks.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hixl import rpc
from hixl.base.codec import Codec, DecodeError
from hixl.errors import UsageError
from kvpool.paged.reshard import Side
from kvpool.paged.spec import decode_spec


class Ticket(NamedTuple):
    holder: bytes  # the descriptor of its courier's endpoint
    lease: int
    lease_s: float
    start: int  # the tokens that it covers
    stop: int
    spec: str
    regions: tuple[bytes, ...]  # a descriptor for each span
    guard: bytes  # of a 1-byte region that closes before the blocks are reused; empty for a push
    planes: tuple[int, ...]
    spans: tuple[int, ...]
    blocks: tuple[int, ...]
    token_stride: int
    head_stride: int

    @classmethod
    def decode(cls, data: bytes) -> "Ticket":
        with suppress(DecodeError, OverflowError):
            ticket = CODEC.decode_with_checksum(data) if isinstance(data, bytes) else None
            if isinstance(ticket, cls) and _is_consistent(ticket):
                return ticket
        raise UsageError("this is not the ticket of a lease, or it is damaged")

    def side(self) -> Side:
        arrays = (np.array(each, np.int64) for each in (self.planes, self.spans, self.blocks))
        planes, spans, blocks = arrays
        spec = decode_spec(self.spec)
        return Side(spec, planes, spans, blocks, self.token_stride, self.head_stride)


def _is_consistent(ticket: Ticket) -> bool:
    """Check what planning needs. The engine checks that the offsets lie in their regions."""
    spec = ticket.side().spec
    return (
        ticket.lease_s > 0
        and 0 <= ticket.start <= ticket.stop <= len(ticket.blocks) * spec.block_size
        and len(ticket.planes) == len(ticket.spans) == spec.num_layers * spec.num_parts
        and 0 <= min(ticket.spans) <= max(ticket.spans) < len(ticket.regions)
        and max(abs(ticket.token_stride), abs(ticket.head_stride)) < 1 << 63
    )


CODEC = Codec(Ticket)


class Attach(rpc.Request[None]):
    """A claim has begun. The lease then lasts as long as this connection."""

    lease: int
    claim: int


class Finish(rpc.Request[None]):
    """A claim has moved these heads of these layers."""

    lease: int
    claim: int
    heads: tuple[int, ...]
    layers: tuple[int, ...]


class Abandon(rpc.Message):
    lease: int
    claim: int
    reason: str
