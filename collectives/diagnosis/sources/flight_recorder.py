"""Read dumps of PyTorch's Flight Recorder: one JSON or pickle file for each rank.

Gloo's entries have a creation time but no duration. Such an operation is assumed to end when the
last rank enters it, which requires that the hosts' clocks agree.
"""

import math
import re
from collections import defaultdict
from typing import Any

import numpy as np

from collectives.diagnosis.sources.builder import DumpBuilder, kind_of, timeline_of
from collectives.diagnosis.sources.files import File
from collectives.diagnosis.timeline import Timeline, indices_by_key
from hixl.base.arrays import Array
from hixl.base.phrases import name_ranks
from hixl.trace.dumps import Dump
from hixl.trace.records import Kind, Status

SOURCE = "Flight Recorder dump"

_NEEDED = {"profiling_name", "collective_seq_id", "time_created_ns", "process_group"}
_SAME_SHAPE_ON_ALL_RANKS = ("all_reduce", "allreduce", "broadcast", "reduce", "_all_gather_base")
_MAX_DIMENSIONS = 16


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and bool({"entries", "pg_status"} & document.keys())


def read(file: File) -> Dump:
    document, rank = file.document, file.rank_in_path()
    members = {str(k) or "0": _ranks(v) for k, v in document.get("pg_config", {}).items()}
    builder = DumpBuilder(
        rank, 1 + max((max(each) for each in members.values() if each), default=-1)
    )
    entries = document.get("entries", [])
    if file.is_cut_short and entries and not entries[-1].keys() >= _NEEDED:
        entries = entries[:-1]
    completed = set()
    for entry in entries:
        name = entry["profiling_name"].rpartition(":")[2]
        group_name = _text(entry["process_group"][0])
        ranks, created_ns = members.get(group_name, ()), entry["time_created_ns"]
        end_ns = created_ns + 1e6 * entry["duration_ms"] if entry.get("duration_ms") else 0
        if entry.get("is_p2p"):
            ends = [int(end) for end in re.findall(r"\d+", name)]  # ranks within the group
            peers = [ranks[end] for end in ends if end < len(ranks) and ranks[end] != rank]
            name = name.split()[0]
            fields: dict[str, Any] = {
                "kind": kind_of(name) or Kind.SEND,
                "peer": next(iter(peers), -1),
            }
        else:
            fields = {"sequence": entry["collective_seq_id"], **_shape(name, entry)}
        builder.add(name, created_ns, end_ns, group=builder.group(group_name, ranks), **fields)
        if entry.get("state") == "completed":
            completed.add(created_ns)
    dump = builder.finish(file.is_cut_short)
    # Gloo never marks an entry as completed, so the last entry of each group may still be running.
    operations = dump.operations
    for part in indices_by_key(operations["group"]):
        unsure = part[~np.isin(operations["arrival"][part], list(completed))]
        operations["status"][unsure if completed else unsure[-1:]] = Status.OPEN
    return dump


def join(dumps: list[Dump]) -> Timeline:
    timeline = timeline_of(SOURCE, dumps, has_end_times=False)
    _merge_member_lists(timeline)
    _mark_mismatches(timeline)
    if skewed := _remove_clock_skew(timeline):
        timeline.notes.append(
            f"the clock of {name_ranks(skewed)} differs from the other ranks' clocks and these "
            "dumps have no durations, so a constant delay there cannot be detected"
        )
    for participants, arrivals in _by_group(timeline):
        last_ns = arrivals.max(axis=0)
        for dump, at, columns in participants:
            ends = dump.operations["end"]
            ends[at] = np.where(ends[at] > 0, ends[at], last_ns[columns])
    return timeline


def _text(value: Any) -> str:
    if not isinstance(value, str | int):
        raise TypeError("a name is not text")
    return str(value)


def _ranks(config: dict[str, Any]) -> tuple[int, ...]:
    ranks = config.get("ranks", ())
    return tuple(map(int, re.findall(r"\d+", ranks) if isinstance(ranks, str) else ranks))


def _shape(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    """Describe the first input, for operations whose input must be the same on all ranks."""
    shape = [int(n) for n in [*(entry.get("input_sizes") or ()), ()][0][:_MAX_DIMENSIONS]]
    dtype = _text([*(entry.get("input_dtypes") or ()), ""][0])
    if name not in _SAME_SHAPE_ON_ALL_RANKS:
        return {}
    return {"size": math.prod(shape), "detail": f"{math.prod(shape)} x {dtype}" if dtype else ""}


def _merge_member_lists(timeline: Timeline) -> None:
    """Give each group the same members in all dumps.

    A truncated file has lost its member lists, and a Gloo dump lists only one group.
    """
    known: dict[str, tuple[int, ...]] = {}
    seen: dict[str, set[int]] = defaultdict(set)
    for rank, dump in timeline.dumps.items():
        for group in dump.groups:
            seen[group.name].add(rank)
            known[group.name] = max(known.get(group.name, ()), group.members, key=len)
    members = {name: tuple(sorted({*known[name], *ranks})) for name, ranks in seen.items()}
    for dump in timeline.dumps.values():
        dump.groups = tuple(group._replace(members=members[group.name]) for group in dump.groups)


def _by_group(timeline: Timeline) -> list[tuple[list[tuple[Dump, Array, Array]], Array]]:
    """Return the participants and the arrival times of each group's collectives.

    The arrival times have a row for each participant and a column for each sequence number, with 0
    for a missing record. A participant is a dump, the indices of its records, and their columns.
    """
    found: dict[str, list[tuple[Dump, Array]]] = defaultdict(list)
    for dump in timeline.dumps.values():
        shared = np.flatnonzero(dump.operations["kind"] == Kind.COLLECTIVE)
        for part in indices_by_key(dump.operations["group"][shared]):
            name = dump.groups[dump.operations["group"][shared[part[0]]]].name
            found[name].append((dump, shared[part]))
    groups = []
    for members in found.values():
        sequences = [dump.operations["sequence"][at] for dump, at in members]
        distinct = np.unique(np.concatenate(sequences))
        participants = [
            (*member, np.searchsorted(distinct, own))
            for member, own in zip(members, sequences, strict=True)
        ]
        arrivals = np.zeros((len(members), len(distinct)), np.int64)
        for row, (dump, at, columns) in zip(arrivals, participants, strict=True):
            row[columns] = dump.operations["arrival"][at]
        groups.append((participants, arrivals))
    return groups


def _mark_mismatches(timeline: Timeline) -> None:
    """Mark only the first mismatch in each group, because it causes the later ones."""
    for participants, arrivals in _by_group(timeline):
        numbers: dict[str, int] = {}
        calls = np.zeros(arrivals.shape, np.int64)
        for row, (dump, at, columns) in zip(calls, participants, strict=True):
            number = np.array([numbers.setdefault(name, len(numbers) + 1) for name in dump.names])
            row[columns] = (number[dump.operations["name"][at]] << 32) + number[
                dump.operations["detail"][at]
            ]
        for column in np.flatnonzero(((calls != calls.max(axis=0)) & (calls > 0)).any(axis=0))[:1]:
            for dump, at, columns in participants:
                dump.operations["status"][at[columns == column]] = Status.MISMATCH


def _remove_clock_skew(timeline: Timeline) -> list[int]:
    """Correct the clocks that are clearly wrong, and return their ranks.

    A rank cannot be later than the others by more than the time between two operations, so a larger
    offset must come from its clock.
    """
    skewed = []
    for participants, arrivals in sorted(_by_group(timeline), key=lambda group: -len(group[0]))[:1]:
        if (shared := arrivals[:, arrivals.all(axis=0)]).shape[1] < 4:
            continue
        offsets_ns = np.median(shared - shared[0], axis=1)
        offsets_ns -= np.sort(offsets_ns)[(len(participants) - 1) // 2]
        longest_ns = np.quantile(np.diff(shared[0]), 0.9)
        for (dump, _, _), offset_ns in zip(participants, offsets_ns.astype(np.int64), strict=True):
            if abs(offset_ns) > longest_ns and not dump.operations["end"].any():
                dump.operations["arrival"] -= offset_ns
                skewed.append(dump.process.rank)
    return skewed
