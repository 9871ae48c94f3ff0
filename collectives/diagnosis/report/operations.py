"""Pack a job's records for the report's timeline. `report.js` unpacks and draws them.

The records of all ranks are concatenated, and each field is one column of integers. Times are
counted in ticks of about a thousandth of the usual time between two operations, which keeps a
record at about three bytes after compression.
"""

import base64
import gzip
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from collectives.diagnosis.clocks import clock_offsets_ns
from collectives.diagnosis.findings import Finding, blamed_ranks
from collectives.diagnosis.report.figures import escape
from collectives.diagnosis.timeline import Timeline, group_key
from hixl.base.arrays import Array
from hixl.base.phrases import name_ranks, plain
from hixl.trace.records import Group, Kind, Status

MAX_RECORDS = 2_500_000  # past this, each rank keeps its latest
_MAX_FIRST_RANKS = 16  # that the timeline shows when the page opens; a smaller job shows all
_FIRST_OPERATIONS = 12  # of one rank, before and after the moment of interest
_MAX_TICKS = 2.0**48  # so that sums are exact in JavaScript
_STYLES = ("call", "background", "span", "unfinished", "late", "queued")


class _Records(NamedTuple):
    """The bars of one rank, in the order in which they start."""

    start_s: Array
    duration_s: Array  # NaN if the operation was still running, and its length is not known
    style: Array  # indexes `_STYLES`
    fields: Array  # the record itself


def compress(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, 4, mtime=0)).decode()


def pack_timeline(timeline: Timeline, findings: Sequence[Finding]) -> dict[str, Any] | None:
    """Return what `report.js` needs to draw the timeline, or None if there are no records."""
    blamed = [rank for rank in blamed_ranks(findings) if rank < timeline.size]
    late = set(blamed_ranks([each for each in findings if each.src is None and each.delay_s]))
    offsets_ns, most = clock_offsets_ns(timeline), MAX_RECORDS // len(timeline.dumps)
    by_rank = {
        rank: _records(timeline, rank, offset_ns, rank in late, most)
        for rank, offset_ns in sorted(offsets_ns.items())
    }
    if not (by_rank := {rank: each for rank, each in by_rank.items() if len(each.style)}):
        return None
    start_s, duration_s, style, fields = map(np.concatenate, zip(*by_rank.values(), strict=True))
    zero_s, tick_s = start_s.min(), _choose_tick(list(by_rank.values()))
    end_s = np.fmax(start_s, start_s + duration_s).max()
    focus_s = _focus(by_rank, blamed)
    end_s = max(end_s, focus_s[1]) if np.isnan(duration_s).any() else end_s
    duration_s = np.where(np.isnan(duration_s), end_s - start_s, duration_s)
    starts, ends = (
        np.rint(np.minimum((each - zero_s) / tick_s, _MAX_TICKS)).astype(np.int64)
        for each in (start_s, start_s + duration_s)
    )
    counts = [len(each.style) for each in by_rank.values()]
    gaps, firsts = np.diff(starts, prepend=0), np.cumsum(counts) - counts
    gaps[firsts] = starts[firsts]

    names, name_numbers, groups, group_numbers = _number_names_and_groups(timeline, by_rank)
    purposes = {k: v for each in timeline.progress.values() for k, v in each.descriptions.items()}
    columns = {"gap": gaps, "duration": ends - starts, "style": style, "name": name_numbers}
    columns |= {"group": group_numbers, "status": fields["status"]}
    columns |= {name: fields[name] + 1 for name in ("sequence", "step", "peer")}
    return {
        "ranks": list(by_rank),
        "counts": counts,
        "columns": {name: _pack(values) for name, values in columns.items()},
        "tick": tick_s,
        "end": float(min(max(end_s - zero_s, tick_s), _MAX_TICKS * tick_s)),
        "styles": _STYLES,
        "statuses": [each.name.lower().replace("_", " ") for each in Status],
        "names": [escape(name or "wait") for name in names],
        "groups": [_describe(group, purposes.get(group.name, "")) for group in groups],
        "blamed": blamed,
        "firstRanks": _first_ranks(timeline, blamed),
        "firstRange": [float(each - zero_s) for each in focus_s],
        "isCut": any(len(dump.operations) > most for dump in timeline.dumps.values()),
    }


def _records(timeline: Timeline, rank: int, offset_ns: int, is_late: bool, most: int) -> _Records:
    every = timeline.dumps[rank].operations
    fields = every[every["kind"] != Kind.STEP][-most:]
    start_s = (fields["arrival"] + offset_ns) * 1e-9
    duration_s = np.maximum(fields["end"] - fields["arrival"], 0) * 1e-9
    is_unfinished = fields["status"] != Status.SUCCEEDED
    duration_s[is_unfinished & ((duration_s == 0) | (not timeline.has_end_times))] = np.nan
    is_span, is_background = fields["kind"] >= Kind.HANDOVER, fields["is_background"] != 0
    style = np.select([is_span, is_unfinished, is_background], [2, 3, 1], 0).astype(np.uint8)
    if (progress := timeline.progress.get(rank)) and progress.stands_at_ns:
        is_queued = is_unfinished & (fields["arrival"] > progress.stands_at_ns)
        style[is_queued], duration_s[is_queued] = _STYLES.index("queued"), 0
    parts = [(start_s, duration_s, style, fields)]
    if is_late and len(fields):  # add a bar before each operation for which the others waited
        trace = timeline.traces[rank]
        late_s = np.minimum(trace.lateness_s, trace.own_s)
        arrival_s = (trace.operations["arrival"] + offset_ns) * 1e-9
        at = np.flatnonzero((late_s > 0) & (arrival_s > start_s.min()))
        style = np.full(len(at), _STYLES.index("late"), np.uint8)
        parts.append((arrival_s[at] - late_s[at], late_s[at], style, trace.operations[at]))
    joined = [np.concatenate(each) for each in zip(*parts, strict=True)]
    order = np.argsort(joined[0], kind="stable")
    return _Records(*(each[order] for each in joined))


def _choose_tick(records: list[_Records]) -> float:
    gaps_s = np.concatenate([np.diff(each.start_s) for each in records[:: 1 + len(records) // 8]])
    usual_s = float(np.median(gaps_s)) if len(gaps_s) else 0
    return 10.0 ** math.floor(math.log10(max(usual_s / 1000, 1e-8)))


def _focus(by_rank: dict[int, _Records], blamed: list[int]) -> tuple[float, float]:
    """Choose the first view: where a hang began, a typical delay, or else the middle of the job."""
    records = by_rank[next((rank for rank in blamed if rank in by_rank), min(by_rank))]
    start_s, late_s = records.start_s, records.duration_s * (records.style == _STYLES.index("late"))
    stuck_s = [
        each.start_s[at[0]]
        for each in by_rank.values()
        if len(at := np.flatnonzero(each.style == _STYLES.index("unfinished")))
    ]
    if stuck_s and blamed and not np.nansum(late_s):
        before = start_s[start_s <= min(stuck_s)][-_FIRST_OPERATIONS:]
        first_s, last_s = min([*before, *stuck_s]), max(stuck_s)
        return first_s, last_s + max((last_s - first_s) / 2, 1e-3)
    total_s = np.nancumsum(late_s)
    middle = int(np.searchsorted(total_s, total_s[-1] / 2)) if total_s[-1] else len(start_s) // 2
    shown = slice(max(0, middle - _FIRST_OPERATIONS), middle + _FIRST_OPERATIONS)
    first_s, last_s = start_s[shown][0], (start_s + np.nan_to_num(records.duration_s))[shown].max()
    return first_s, max(last_s, first_s + 1e-6)


def _first_ranks(timeline: Timeline, blamed: list[int]) -> list[int]:
    """Choose some blamed ranks, a few peers from each of their groups, and a sample of the rest."""
    if len(timeline.dumps) <= 2 * _MAX_FIRST_RANKS:
        return []
    chosen, known = blamed[: _MAX_FIRST_RANKS // 2], sorted(timeline.dumps)
    for rank in [rank for rank in chosen if rank in timeline.dumps]:
        for group in sorted(timeline.dumps[rank].groups, key=lambda each: len(each.members)):
            chosen += sorted(group.members, key=lambda peer: abs(peer - rank))[:4]
    chosen += known[:: len(known) // _MAX_FIRST_RANKS]
    return sorted(list(dict.fromkeys(chosen))[:_MAX_FIRST_RANKS])


def _number_names_and_groups(
    timeline: Timeline, by_rank: dict[int, _Records]
) -> tuple[list[str], Array, list[Group], Array]:
    """Replace each dump's own numbers by numbers for the whole job. No group is 0."""
    names: dict[str, int] = {}
    groups: dict[object, tuple[int, Group]] = {}
    name_numbers, group_numbers = [], []
    for rank, records in by_rank.items():
        dump = timeline.dumps[rank]
        own = [names.setdefault(name, len(names)) for name in dump.names]
        name_numbers.append(np.array(own, np.int32)[records.fields["name"]])
        own = [groups.setdefault(group_key(x), (len(groups) + 1, x))[0] for x in dump.groups]
        group_numbers.append(np.array([*own, 0], np.int32)[records.fields["group"]])
    distinct = [group for _, group in groups.values()]
    return list(names), np.concatenate(name_numbers), distinct, np.concatenate(group_numbers)


def _describe(group: Group, purpose: str) -> dict[str, str]:
    name = purpose or group.name  # PyTorch's names are only numbers
    members = plain(name_ranks(group.members), 40) if group.members else ""
    return {"name": plain(name, 60), "escaped": escape(name), "members": members}


def _pack(values: Array) -> str:
    """Store the lowest byte of every value, then the next byte, and so on, as that zips better."""
    values = np.clip(values.astype("<i8"), 0, int(_MAX_TICKS))
    width = -(-int(values.max()).bit_length() // 8)
    return compress(values.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes())
