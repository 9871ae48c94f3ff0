"""What the two sides of a hand-over say.

The *holder* puts a *lease* on blocks of its cache, and gives out its *ticket*. The other side turns
tickets into a *claim*, and does all the moving: it pulls from the blocks, or pushes into them.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hixl.base.codec import Codec, DecodeError
from hixl.errors import UsageError
from kvpool.paged.reshard import Side
from kvpool.paged.spec import CacheSpec


class Ticket(NamedTuple):
    holder: bytes  # its engine's descriptor
    lease: int
    lease_s: float
    start: int  # the tokens that it covers
    stop: int
    spec: str
    regions: tuple[bytes, ...]  # a descriptor for each span
    seal: bytes  # of a region that is closed before the blocks can be reused; empty for a push
    planes: tuple[int, ...]
    spans: tuple[int, ...]
    blocks: tuple[int, ...]
    token_stride: int
    head_stride: int

    @classmethod
    def decode(cls, data: bytes) -> "Ticket":
        with suppress(DecodeError, OverflowError):
            ticket = CODEC.decode_with_checksum(data) if isinstance(data, bytes) else None
            if isinstance(ticket, cls) and ticket._is_consistent():
                return ticket
        raise UsageError("this is not the ticket of a lease, or it is damaged")

    def side(self) -> Side:
        arrays = (np.array(each, np.int64) for each in (self.planes, self.spans, self.blocks))
        planes, spans, blocks = arrays
        spec = CacheSpec._decode(self.spec)
        return Side(spec, planes, spans, blocks, self.token_stride, self.head_stride)

    def _is_consistent(self) -> bool:
        """Enough to plan by. Whether its offsets lie in their regions is for the engine to say."""
        spec = self.side().spec
        return (
            self.lease_s > 0
            and 0 <= self.start <= self.stop <= len(self.blocks) * spec.block_size
            and len(self.planes) == len(self.spans) == spec.num_layers * spec.num_parts
            and 0 <= min(self.spans) <= max(self.spans) < len(self.regions)
            and max(abs(self.token_stride), abs(self.head_stride)) < 1 << 63
        )


class Renew(NamedTuple):
    lease: int
    claim: int


class Finished(NamedTuple):
    """A push says which heads of which layers it has written."""

    lease: int
    claim: int
    heads: tuple[int, ...]
    layers: tuple[int, ...]


class Abandoned(NamedTuple):
    lease: int
    claim: int
    reason: str


CODEC = Codec(Ticket, Renew, Finished, Abandoned)
