"""`WaitForGraph`: which ranks of a hung job wait for which, as the report draws it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockedOperation:
    """Edges from each of `waiters` to each of `awaited`. Ranks are global, and sorted.

    Attributes:
        waiters: The ranks that are blocked in the operation.
        awaited: The ranks that they wait for.
        operation: Such as "all_reduce number 5", or "recv".
        group: The group's name, or "" if it is not known.
    """

    waiters: tuple[int, ...]
    awaited: tuple[int, ...]
    operation: str
    group: str


@dataclass(frozen=True)
class WaitForGraph:
    """The waits of a hung job, over all groups and point-to-point pairs.

    Attributes:
        operations: The blocked operations. Those that wait directly for a root come first.
        roots: The ranks that are blamed, each with its state, such as "left no dump". Every other
            rank in `operations` is a victim.
        cycle: For a deadlock, ranks that each wait for the next, and the last for the first.
    """

    operations: tuple[BlockedOperation, ...]
    roots: dict[int, str]
    cycle: tuple[int, ...] = ()
