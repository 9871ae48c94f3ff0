"""Chooses workers for requests. It sends nothing, and handles only counts and keys."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from hixl import rpc
from hixl.errors import UsageError
from kvpool.paged.spec import check_compatible, decode_spec
from kvpool.serving.messages import Join, Status

ROLES = ("prefill", "decode", "both")
LEAVING = "leaving"
_MAX_REMEMBERED_KEYS = 16_384


@dataclass(eq=False)
class WorkerState:
    """What the router knows about one worker."""

    join: Join
    role: str
    connection: rpc.Connection
    status: Status = field(default_factory=Status)
    keys: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # of its recent prefills

    def record_keys(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            self.keys[key] = None
            self.keys.move_to_end(key)
        while len(self.keys) > _MAX_REMEMBERED_KEYS:
            self.keys.popitem(last=False)

    def num_missing(self, keys: Sequence[bytes]) -> int:
        return len(keys) - sum(1 for _ in takewhile(self.keys.__contains__, keys))


def check_can_join(join: Join, first: Join, workers: Iterable[WorkerState]) -> None:
    """Raise `UsageError` unless a new worker can run the same jobs as the `first` one."""
    if join.role not in ROLES:
        raise UsageError(f"the role must be one of {', '.join(ROLES)}")
    if any(worker.join.name == join.name for worker in workers):
        raise UsageError(f"it already has a worker named {join.name!r}")
    check_compatible(decode_spec(join.spec), decode_spec(first.spec))
    if join.weight_version != first.weight_version:
        raise UsageError(f"it serves weights {first.weight_version!r}, not {join.weight_version!r}")
    if join.follows_publisher != first.follows_publisher:
        raise UsageError("either all its workers follow a publisher of weights, or none does")
    if join.max_tokens < first.max_tokens:
        raise UsageError(f"its cache must hold {first.max_tokens} tokens, as the others' do")


def decoders(workers: Iterable[WorkerState]) -> list[WorkerState]:
    """Return the workers that may decode. If there is none, the prefill workers decode too."""
    active = [worker for worker in workers if worker.role != LEAVING]
    return [worker for worker in active if worker.role != "prefill"] or active


def choose_prefiller(
    candidates: Sequence[WorkerState],
    keys: Sequence[bytes],
    queued_blocks: Counter[WorkerState | None],
) -> WorkerState | None:
    """Return the worker with the fewest blocks to compute, not counting a prefix that it has."""
    return min(
        candidates,
        key=lambda worker: queued_blocks[worker] + worker.num_missing(keys),
        default=None,
    )
