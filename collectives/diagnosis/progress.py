"""`Progress`: what a Flight Recorder dump or a log says about a rank, beside its records."""

from dataclasses import dataclass, field

from hixl.trace.records import Frame

DEFAULT_GROUP = "0"  # as PyTorch names it
UNNAMED = "collective"  # an operation of which only the number is known


@dataclass
class Progress:
    """How far a rank of an NCCL, HCCL or Gloo job has come.

    Attributes:
        entered: By group name, the number of the last collective that the rank enqueued.
        finished: By group name, the number of the last collective known to have finished.
        is_whole: Every unfinished operation has a record. Otherwise nothing is known about a group
            that is not in `entered`.
        stands_at_ns: The arrival time of the unfinished operations that block the rank. It enqueued
            the later ones ahead.
        has_started: Whether the device has started those operations, if that is recorded.
        stacks: By arrival time, the Python stacks of some operations, innermost frame first.
        descriptions: By group name, the purpose of the group, such as "TENSOR_PARALLEL".
        unlisted: The names of the groups that may have more members than are known.
    """

    entered: dict[str, int] = field(default_factory=dict)
    finished: dict[str, int] = field(default_factory=dict)
    is_whole: bool = True
    stands_at_ns: int = 0
    has_started: bool | None = None
    stacks: dict[int, tuple[Frame, ...]] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    unlisted: frozenset[str] = frozenset()
