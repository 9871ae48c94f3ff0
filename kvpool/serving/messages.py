"""The messages between a router and its workers.

A *job* is one attempt at a request, with all its tokens so far. The worker that decodes it needs
the KV of all tokens but the last. It gets that from a prefill worker, from another decode worker,
or by computing it. So the first hand-over, a migration and a recovery use the same messages, and
any worker can do any part.
"""

from hixl import rpc

MAX_TOKENS = 32_768  # in a job: its prompt and its answer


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
    """Compute the KV, and push it to the ticket. With no ticket, lend it and send `Leased`."""

    job: Job
    ticket: bytes


class Decode(rpc.Message):
    """Pull the KV from the ticket, and decode. With no ticket, or if the pull fails, compute it."""

    job: Job
    ticket: bytes


class Expect(rpc.Message):
    """Send `Leased`, and decode when the KV has been pushed. If the push fails, compute it."""

    job: Job


class Migrate(rpc.Message):
    """Stop decoding the job, lend its blocks and send `Leased`."""

    id: int


class Abort(rpc.Message):
    id: int


class Leave(rpc.Message):
    """Exit when the remaining jobs and leases have ended."""


class Leased(rpc.Message):
    """From a worker: the ticket that the router must pass to the other side of a hand-over."""

    id: int
    ticket: bytes  # empty if there is no KV to hand over


class Tokens(rpc.Message):
    """From a worker: the next token of each of these jobs."""

    ids: tuple[int, ...]
    tokens: tuple[int, ...]


class Report(rpc.Message):
    """From a worker: how it got a job's KV."""

    id: int
    cached_tokens: int
    moved_bytes: int
    recomputations: int


class Failed(rpc.Message):
    id: int
    reason: str
