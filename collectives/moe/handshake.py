"""The handshake that starts a dispatch or combine: the ranks check that their calls match."""

import hashlib
import time
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from collectives.api.operations import Operations
from collectives.runtime.tracing import GroupTrace
from hixl.base.arrays import Array
from hixl.base.phrases import name_difference, ranks_by_value
from hixl.errors import MismatchError

# Named values that must be equal on all ranks. A rank whose own arguments are invalid passes its
# error message instead.
Signature: TypeAlias = tuple[tuple[str, object], ...] | str

_MAX_VALUES = 3


class HandshakeResult(NamedTuple):
    values: list[tuple[int, ...]]  # `values[i][rank]` is the i-th value that `rank` passed
    waited_s: Array  # by rank: how much later than this rank it made the call


class Handshake:
    def __init__(self, in_step: Operations[Any], trace: GroupTrace) -> None:
        self._in_step, self._trace = in_step, trace

    def run(self, operation: str, signature: Signature, values: tuple[int, ...]) -> HandshakeResult:
        """Gather `values` from all ranks, or raise the same `MismatchError` on every rank.

        All ranks leave a barrier at the same time. So the time that each spent in the barrier shows
        how late the others were, even if messages were relayed or the clocks differ.
        """
        began_ns = time.monotonic_ns()
        self._in_step.barrier()
        padding = [0] * (_MAX_VALUES - len(values))  # a rank with invalid arguments has no values
        spent_ns = time.monotonic_ns() - began_ns
        mine = np.array([spent_ns, _digest(signature), *values, *padding], np.uint64)
        everyone = self._in_step.all_gather(mine)
        all_spent_ns, digests, *by_rank = zip(*everyone.tolist(), strict=True)
        if isinstance(signature, str) or len(set(digests)) > 1:
            raise self._explain(operation, signature)
        waited_s = [max(0, spent_ns - theirs) * 1e-9 for theirs in all_spent_ns]
        return HandshakeResult(by_rank, np.array(waited_s))

    def _explain(self, operation: str, signature: Signature) -> MismatchError:
        by_rank = dict(enumerate(self._in_step.all_gather_values(signature)))
        if errors := {rank: each for rank, each in by_rank.items() if isinstance(each, str)}:
            lines = [
                f"{operation} has an invalid argument on {ranks}: {error}"
                for error, ranks in ranks_by_value(errors).items()
            ]
            self._trace.describe_call(
                signature if isinstance(signature, str) else "valid arguments"
            )
            return MismatchError("\n".join(lines))
        lines, own = [f"the ranks called {operation} with different arguments"], []
        for index, (name, _) in enumerate(by_rank[0]):
            if listed := name_difference({rank: each[index][1] for rank, each in by_rank.items()}):
                lines.append(f"  {name}: {listed}")
                own.append(f"{name} {signature[index][1]}")
        self._trace.describe_call(", ".join(own))
        return MismatchError("\n".join(lines))


@lru_cache(256)
def _digest(signature: Signature) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(signature).encode(), digest_size=8).digest())
