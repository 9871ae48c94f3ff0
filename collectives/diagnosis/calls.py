"""One rank's record of one operation, as the checks for hangs and mismatches use it."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from collectives.diagnosis.progress import Progress
from collectives.diagnosis.timeline import GroupKey, describe_group, group_key
from hixl.base.phrases import count, name_ranks, plain
from hixl.trace.dumps import Dump
from hixl.trace.records import Frame, Kind

MAX_EVIDENCE_LINES = 12
MAX_CALLS = 64  # that are examined for each rank

_MAX_RANKS_TEXT = 60


class Call(NamedTuple):
    dump: Dump
    record: Any
    progress: Progress | None = None

    @property
    def rank(self) -> int:
        return self.dump.process.rank

    @property
    def name(self) -> str:
        return self.dump.names[self.record["name"]]

    @property
    def group_name(self) -> str:
        return self.dump.groups[index].name if (index := self.record["group"]) >= 0 else ""

    @property
    def purpose(self) -> str:
        """What the program calls the group, such as "TENSOR_PARALLEL". Usually empty."""
        descriptions = self.progress.descriptions if self.progress else {}
        return plain(descriptions.get(self.group_name, ""), 80)

    @property
    def stack(self) -> tuple[Frame, ...]:
        return self.progress.stacks.get(int(self.record["arrival"]), ()) if self.progress else ()

    @property
    def collective_id(self) -> tuple[GroupKey, int] | None:
        """The group and sequence number, the same on all ranks. None for send and recv."""
        if self.record["kind"] != Kind.COLLECTIVE or self.record["group"] < 0:
            return None
        return group_key(self.dump.groups[self.record["group"]]), int(self.record["sequence"])

    @property
    def waited_s(self) -> float:
        return max(0, int(self.record["end"]) - int(self.record["arrival"])) * 1e-9

    @property
    def entered_ns(self) -> int:
        """When the rank made the call, on the job's clock."""
        return int(self.record["arrival"]) + self.dump.clock_offset_ns

    @property
    def last_seen_ns(self) -> int:
        """The last time that the rank is known to have been in the call, on the job's clock."""
        return int(max(self.record["end"], self.record["arrival"])) + self.dump.clock_offset_ns

    def fields(self) -> dict[str, Any]:
        """Return the fields of a `Finding` that identify this call."""
        record, dump = self.record, self.dump
        zero_ns = dump.process.started_ns or int(dump.operations["arrival"][0])
        onset_s = (int(record["arrival"]) - zero_ns) * 1e-9
        return {
            "group": dump.groups[record["group"]].name if record["group"] >= 0 else None,
            "operation": self.name,
            "onset_s": onset_s if onset_s or self.progress is None else None,
            "onset_step": int(record["step"]) if record["step"] >= 0 else None,
            "onset_sequence": int(record["sequence"]) if record["sequence"] >= 0 else None,
        }

    @property
    def title(self) -> str:
        """Such as "all_reduce number 5", or "recv from rank 2"."""
        record, text = self.record, plain(self.name)
        if record["kind"] in (Kind.SEND, Kind.RECV) and record["peer"] >= 0:
            text += f" {'to' if record['kind'] == Kind.SEND else 'from'} rank {record['peer']}"
        elif record["sequence"] > 0:
            text += f" number {record['sequence']}"
        return text

    def __str__(self) -> str:
        record, text = self.record, self.title
        if record["group"] >= 0:
            text += " of " if record["kind"] == Kind.COLLECTIVE else " in "
            text += describe_group(self.dump.groups[record["group"]])
            text += f" ({self.purpose})" if self.purpose else ""
        if record["step"] >= 0:
            text += f" in step {record['step']}"
        return text


def some_ranks(ranks: Collection[int]) -> str:
    """Name the ranks. If that is too long to read, give their number and the first few."""
    if len(text := name_ranks(ranks)) <= _MAX_RANKS_TEXT:
        return text
    return f"{count(len(ranks), 'rank')} ({', '.join(map(str, sorted(ranks)[:4]))}, ...)"


def minority_ranks(choices: dict[int, Any]) -> list[int]:
    """Return the ranks whose value is not the most common one, or all ranks if there is a tie."""
    (usual, most), *rest = Counter(choices.values()).most_common(2)
    is_tied = not rest or rest[0][1] == most
    return [rank for rank, choice in sorted(choices.items()) if is_tied or choice != usual]
