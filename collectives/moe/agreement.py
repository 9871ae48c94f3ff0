"""The opening of an exchange, where the ranks find out whether all of them can go on."""

import hashlib
import time
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from collectives.api.operations import Operations
from collectives.runtime.journal import Journal
from hixl.base.arrays import Array
from hixl.base.phrases import name_difference, ranks_by_value
from hixl.errors import MismatchError

# Names and values that all ranks must have in common, or why this rank cannot take part.
Terms: TypeAlias = tuple[tuple[str, object], ...] | str

_MAX_FACTS = 3


class Agreement(NamedTuple):
    facts: list[tuple[int, ...]]  # each of them, by rank
    waited_s: Array  # how long after this rank each one came


class Opening:
    def __init__(self, in_step: Operations[Any], journal: Journal) -> None:
        self._in_step, self._journal = in_step, journal

    def agree(self, operation: str, terms: Terms, facts: tuple[int, ...]) -> Agreement:
        """Swap `facts`, or raise the same `MismatchError` on every rank.

        All leave a barrier together. So the times that they spent in it tell how far apart they
        came, whoever relayed the news and whatever their clocks say.
        """
        began_ns = time.monotonic_ns()
        self._in_step.barrier()
        padding = [0] * (_MAX_FACTS - len(facts))  # a rank that refuses has none
        spent_ns = time.monotonic_ns() - began_ns
        mine = np.array([spent_ns, _digest(terms), *facts, *padding], np.uint64)
        everyone = self._in_step.all_gather(mine)
        all_spent_ns, digests, *by_rank = zip(*everyone.tolist(), strict=True)
        if isinstance(terms, str) or len(set(digests)) > 1:
            raise self._explain(operation, terms)
        waited_s = [max(0, spent_ns - theirs) * 1e-9 for theirs in all_spent_ns]
        return Agreement(by_rank, np.array(waited_s))

    def _explain(self, operation: str, terms: Terms) -> MismatchError:
        everyone = dict(enumerate(self._in_step.all_gather_values(terms)))
        if faults := {rank: why for rank, why in everyone.items() if isinstance(why, str)}:
            lines = [
                f"{operation} was refused on {n}: {w}" for w, n in ranks_by_value(faults).items()
            ]
            self._journal.describe_call(terms if isinstance(terms, str) else "sound arguments")
            return MismatchError("\n".join(lines))
        lines, own = [f"the ranks disagree on their {operation}"], []
        for index, (name, _) in enumerate(everyone[0]):
            if listed := name_difference({rank: its[index][1] for rank, its in everyone.items()}):
                lines.append(f"  {name}: {listed}")
                own.append(f"{name} {terms[index][1]}")
        self._journal.describe_call(", ".join(own))
        return MismatchError("\n".join(lines))


@lru_cache(256)
def _digest(terms: Terms) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(terms).encode(), digest_size=8).digest())
