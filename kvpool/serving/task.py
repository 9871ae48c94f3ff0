"""A job as its worker sees it."""

from dataclasses import dataclass, field

from hixl.base.work import Work
from kvpool.handover.claim import Claim
from kvpool.serving.messages import Job

# The `kv_version` of KV that was kept across an update. It equals the version of no weights, so
# such KV has no keys, and gets into no prefix cache or pool, even after a hand-over.
STALE = "\0stale"


@dataclass(eq=False)
class Task:
    """A task *waits* until it has blocks, may then *load* KV into them, and then *runs*."""

    job: Job
    is_prefill: bool = False  # it ends after one token, and hands its KV over
    pushes: bool = False  # it hands the KV over by a push

    # Where its KV comes from. With neither of the first two, this worker computes it.
    claim: Claim | None = None
    num_pushed: int = 0  # another worker pushes the KV of this many tokens
    awaits_decode: bool = False  # the push's `Decode`, with the first token, has yet to arrive
    keys: list[bytes] = field(default_factory=list)  # of its full blocks, for the prefix cache
    lookup: Work | None = None  # its result is how many of those are cached, here or in the pool

    tokens: list[int] = field(init=False)
    blocks: list[int] = field(default_factory=list)
    loading: Work | None = None
    num_computed: int = 0  # how many tokens have their KV in the blocks
    kv_version: str | None = None  # of the weights to which the KV and the keys belong

    def __post_init__(self) -> None:
        self.tokens = list(self.job.tokens)

    @property
    def is_handed_over(self) -> bool:
        """Whether its KV has yet to arrive from another worker."""
        return self.claim is not None or self.num_pushed > 0

    @property
    def num_found(self) -> int:
        """The result of the lookup, or 0 if there is none yet."""
        lookup = self.lookup
        return lookup.wait() if lookup is not None and lookup.done() and not lookup.error() else 0

    @property
    def can_start(self) -> bool:
        """Whether it waits only for blocks."""
        return not self.blocks and (self.lookup is None or self.lookup.done())

    @property
    def is_running(self) -> bool:
        return bool(self.blocks) and self.loading is None and not self.awaits_decode

    @property
    def num_left(self) -> int:
        """How many tokens must be computed to get the next one."""
        return len(self.tokens) - self.num_computed

    @property
    def is_decoding(self) -> bool:
        return self.is_running and self.num_left == 1

    @property
    def is_prompt(self) -> bool:
        """Whether this worker has yet to compute its prompt."""
        return not (self.is_handed_over or self.awaits_decode or self.is_decoding)

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs the logits of all tokens, so that no cached prefix can be used."""
        job = self.job
        return job.prompt_logprobs is not None and len(self.tokens) == job.num_prompt_tokens

    @property
    def is_finished(self) -> bool:
        """After a new token: whether that is the last."""
        return self.tokens[-1] in self.job.stop_tokens or len(self.tokens) == self.job.max_length
