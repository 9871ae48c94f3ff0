"""What a router and its workers say.

A *job* is one attempt at a request, with all its tokens so far. Whoever decodes it needs the KV of
all but the last, and can get that from a prefill, from another decode, or by computing it. So a
first hand-over, a move and a recovery are one and the same, and any worker can do any part.
"""

from hixl import rpc

MAX_TOKENS = 32_768  # of a job


class Job(rpc.Message):
    id: int
    tokens: tuple[int, ...]
    num_wanted: int
    stop_tokens: tuple[int, ...]
    temperature: float
    top_p: float
    seed: int
    salt: str


class Join(rpc.Request[None]):
    name: str
    role: str
    pid: int
    spec: str
    weight_version: str
    vocab_size: int
    max_tokens: int
    stop_tokens: tuple[int, ...]


class Status(rpc.Message):
    used_blocks: int


class Prefill(rpc.Message):
    """Compute, and push to the ticket. Without one, lend the blocks and answer `Offered`."""

    job: Job
    ticket: bytes


class Decode(rpc.Message):
    """Pull from the ticket. Without one, or if that fails, compute."""

    job: Job
    ticket: bytes


class Expect(rpc.Message):
    """Answer `Offered`, and decode once the KV has been pushed. If it is not, compute."""

    job: Job


class Yield(rpc.Message):
    """Stop decoding, lend the blocks and answer `Offered`."""

    id: int


class Abort(rpc.Message):
    id: int


class Leave(rpc.Message):
    """Once the work and the leases that are left have ended."""


class Offered(rpc.Message):
    id: int
    ticket: bytes  # empty if there is no KV to hand over


class Tokens(rpc.Message):
    ids: tuple[int, ...]
    tokens: tuple[int, ...]


class Report(rpc.Message):
    id: int
    cached_tokens: int
    moved_bytes: int
    recomputations: int


class Failed(rpc.Message):
    id: int
    reason: str
