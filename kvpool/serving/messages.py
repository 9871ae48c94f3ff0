"""The messages between a router and its workers.

A *job* is one attempt at a request, with all its tokens so far. A prefill worker computes their KV
and the next token. The worker that decodes the job needs the KV of all tokens but the last. It gets
that from a prefill worker, from another decode worker, or by computing it. So the first hand-over,
a migration and a recovery use the same messages, and any worker can do any part.

A hand-over is `Prefill`, `Tokens`, `Leased`, and then `Decode`. For a push, `Expect`, `Expecting`
and `Push` are sent meanwhile.
"""

from hixl import rpc

MAX_TOKENS = 32_768  # in a job: its prompt and its answer


class Sampling(rpc.Message):
    """How each token is chosen. `Router.submit` describes the fields."""

    temperature: float
    top_p: float
    top_k: int
    seed: int
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    logit_bias: tuple[tuple[int, float], ...]


class Job(rpc.Message):
    id: int
    tokens: tuple[int, ...]  # the prompt, and the answer so far
    num_prompt_tokens: int
    max_length: int  # of the prompt and the answer together
    stop_tokens: tuple[int, ...]
    sampling: Sampling
    salt: str
    logprobs: int | None  # how many alternatives to report with each token of the answer
    prompt_logprobs: int | None
    keep_stale_kv: bool


class Score(rpc.Message):
    """A token's log probability, and the likeliest tokens at its position with theirs."""

    logprob: float
    top: tuple[tuple[int, float], ...]


# To a worker.


class Prefill(rpc.Message):
    """Compute the KV and the next token, and send `Leased`. With `pushes`, a `Push` follows."""

    job: Job
    pushes: bool


class Push(rpc.Message):
    """Push a prefill's KV to the ticket. An empty ticket means that it is no longer wanted."""

    id: int
    ticket: bytes


class Expect(rpc.Message):
    """Allocate blocks for a push of the job's KV, and send `Expecting`. A `Decode` follows."""

    job: Job


class Decode(rpc.Message):
    """Decode, with KV from the ticket or from a push. Without either, compute it."""

    job: Job
    ticket: bytes = b""
    kv_version: str | None = None  # as in `Leased`


class Migrate(rpc.Message):
    """Stop decoding the job, lend its blocks and send `Leased`."""

    id: int


class Abort(rpc.Message):
    id: int


class Pause(rpc.Request[None]):
    """Run no step until `Resume`. The reply is sent when the current step has ended."""


class Resume(rpc.Message):
    pass


class Leave(rpc.Message):
    """Exit when the remaining jobs and leases have ended."""


# To the router.


class Join(rpc.Request[bool]):
    """The reply is False if the worker must first load published weights, as others have."""

    name: str
    role: str
    pid: int
    spec: str
    weight_version: str
    vocab_size: int
    max_tokens: int
    stop_tokens: tuple[int, ...]
    num_blocks: int
    follows_publisher: bool
    published_version: int | None  # as in `Status`


class Status(rpc.Message):
    used_blocks: int = 0
    num_waiting: int = 0  # jobs that have no blocks yet
    step_s: float = 0.0  # how long the current step has taken so far
    published_version: int | None = None  # of the weights that it has loaded from a publisher


class Leased(rpc.Message):
    """The job can go on at another worker."""

    id: int
    ticket: bytes = b""  # empty if the KV is pushed, or if there is none
    kv_version: str | None = None  # of the weights that computed the KV


class Expecting(rpc.Message):
    """The ticket for `Push`."""

    id: int
    ticket: bytes


class Tokens(rpc.Message):
    """The next token of each of these jobs."""

    ids: tuple[int, ...]
    tokens: tuple[int, ...]
    scores: tuple[Score | None, ...]
    published_version: int | None  # as in `Status`


class PromptScores(rpc.Message):
    """The scores of a prompt's tokens from `start` on. They all arrive before the first token."""

    id: int
    start: int
    scores: tuple[Score, ...]


class Report(rpc.Message):
    """How a worker got a job's KV, or that it has lost it."""

    id: int
    cached_tokens: int = 0
    moved_bytes: int = 0
    recomputations: int = 0
    preemptions: int = 0


class Failed(rpc.Message):
    id: int
    reason: str
