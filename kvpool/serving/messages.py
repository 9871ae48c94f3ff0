"""What a router and its workers say.

A *job* is one attempt at a request, with all its tokens so far. Whoever decodes it needs the KV of
all but the last, and can get that from a prefill, from another decode, or by computing it. So a
first hand-over, a move and a recovery are one and the same, and any worker can do any part.
"""

from typing import NamedTuple

from hixl.base.codec import Codec

MAX_TOKENS = 32_768  # of a job, so that it and a ticket fit one notification


class Job(NamedTuple):
    id: int
    tokens: tuple[int, ...]
    num_wanted: int
    stop_tokens: tuple[int, ...]
    temperature: float
    top_p: float
    seed: int
    salt: str


class Join(NamedTuple):
    name: str
    role: str
    pid: int
    spec: str
    weight_version: str
    vocab_size: int
    max_tokens: int
    stop_tokens: tuple[int, ...]


class Joined(NamedTuple):
    refusal: str


class Status(NamedTuple):
    """Also the heartbeat."""

    used_blocks: int


class Prefill(NamedTuple):
    """Compute, and push to the ticket. Without one, lend the blocks and answer `Offered`."""

    job: bytes
    ticket: bytes


class Decode(NamedTuple):
    """Pull from the ticket. Without one, or if that fails, compute."""

    job: bytes
    ticket: bytes


class Expect(NamedTuple):
    """Answer `Offered`, and decode once the KV has been pushed. If it is not, compute."""

    job: bytes


class Yield(NamedTuple):
    """Stop decoding, lend the blocks and answer `Offered`."""

    id: int


class Abort(NamedTuple):
    id: int


class Leave(NamedTuple):
    """Once the work and the leases that are left have ended."""


class Offered(NamedTuple):
    id: int
    ticket: bytes  # empty if there is no KV to hand over


class Tokens(NamedTuple):
    ids: tuple[int, ...]
    tokens: tuple[int, ...]


class Report(NamedTuple):
    id: int
    cached_tokens: int
    moved_bytes: int
    recomputations: int


class Failed(NamedTuple):
    id: int
    reason: str


CODEC = Codec(
    Job,
    Join,
    Joined,
    Status,
    Prefill,
    Decode,
    Expect,
    Yield,
    Abort,
    Leave,
    Offered,
    Tokens,
    Report,
    Failed,
)
