"""Convert another tool's records to hixl dumps, so that the same analysis applies to them."""

from collections import Counter

import numpy as np

from collectives.diagnosis.timeline import Timeline
from hixl.base.phrases import name_ranks
from hixl.errors import UsageError
from hixl.trace.dumps import Dump, check_references
from hixl.trace.records import OPERATION, Group, Kind, Process, Status

MAX_NAMES = 1 << 16  # a record stores the index of a name in 16 bits


class DumpBuilder:
    """Builds the dump of one rank, one operation at a time."""

    def __init__(self, rank: int, world_size: int = 0) -> None:
        self._process = Process(int(rank), int(world_size))
        self._names: dict[str, int] = {"": 0}
        self._groups: dict[str, tuple[int, Group]] = {}
        self._records: list[tuple[int | bytes, ...]] = []

    def group(self, name: str, members: tuple[int, ...] = ()) -> int:
        """Return the index of the named group, and add the group if it is new."""
        if name not in self._groups:
            self._groups[name] = len(self._groups), Group(name, members)
        return self._groups[name][0]

    def add(
        self,
        name: str,
        arrival_ns: int,
        end_ns: int,
        *,
        kind: Kind = Kind.COLLECTIVE,
        group: int = -1,
        sequence: int = -1,
        step: int = -1,
        peer: int = -1,
        size: int = 0,
        detail: str = "",
        status: Status = Status.SUCCEEDED,
    ) -> None:
        """Add an operation. `size` only distinguishes operations, so it may have any unit."""
        known = self._names
        names = known.setdefault(name, len(known)), known.setdefault(detail, len(known))
        if len(self._names) > MAX_NAMES:
            raise UsageError(f"the file has more than {MAX_NAMES:,} names and shapes of operations")
        times = int(arrival_ns), int(end_ns), int(sequence), size % (1 << 62), 0
        self._records.append((*times, step, group, peer, *names, kind, 0, status, 0, 0, b""))

    def finish(self, is_cut_short: bool) -> Dump:
        if self._process.rank < 0:
            raise UsageError("the rank in the file is negative")
        operations = np.array(self._records, OPERATION)
        dump = Dump(self._process, operations[np.argsort(operations["arrival"], kind="stable")])
        dump.names, dump.is_cut_short = tuple(self._names), is_cut_short
        dump.groups = tuple(group for _, group in self._groups.values())
        check_references(dump)
        return dump


def timeline_of(source: str, dumps: list[Dump], **traits: bool) -> Timeline:
    """Join dumps. If a rank has several, prefer a complete dump, and then the latest."""
    dumps.sort(key=lambda dump: (not dump.is_cut_short, dump.operations["arrival"].max(initial=0)))
    timeline = Timeline(f"{source}s", {dump.process.rank: dump for dump in dumps}, **traits)  # type: ignore[arg-type]
    counts = Counter(dump.process.rank for dump in dumps)
    if repeated := [rank for rank, number in counts.items() if number > 1]:
        timeline.notes.append(
            f"there are several files of {name_ranks(repeated)}; only the latest were used"
        )
    return timeline


def kind_of(name: str) -> Kind:
    name = name.lower()
    return Kind.SEND if "send" in name else Kind.RECV if "rec" in name else Kind.COLLECTIVE
