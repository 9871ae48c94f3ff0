"""Read dumps of PyTorch's Flight Recorder: one JSON or pickle file for each rank.

Entries have a duration only with `TORCH_NCCL_ENABLE_TIMING=1`. Otherwise an operation is assumed to
end when the last rank enters it, which requires that the hosts' clocks agree.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from collectives.diagnosis.progress import DEFAULT_GROUP, UNNAMED
from collectives.diagnosis.sources.builder import timeline_of
from collectives.diagnosis.sources.collective_tables import by_group, mark_mismatches
from collectives.diagnosis.sources.files import File
from collectives.diagnosis.sources.flight_entries import Recording, read_entries
from collectives.diagnosis.timeline import Timeline
from hixl.base.phrases import name_ranks
from hixl.trace.records import OPERATION, Kind, Status

SOURCE = "Flight Recorder dump"


def recognises(document: Any) -> bool:
    keys = {"entries", "pg_status", "pg_config"}
    return isinstance(document, dict) and bool(keys & document.keys())


def read(file: File) -> Recording:
    return read_entries(file)


def join(recordings: list[Recording]) -> Timeline:
    is_timed = any(each.dump.operations["end"].any() for each in recordings)
    timeline = timeline_of(SOURCE, [each.dump for each in recordings], has_end_times=is_timed)
    recordings = [x for x in recordings if timeline.dumps[x.dump.process.rank] is x.dump]
    timeline.progress = {each.dump.process.rank: each.progress for each in recordings}
    _merge_member_lists(timeline, recordings)
    if any(each.is_gloo for each in recordings):
        _reopen_failed(timeline)
    else:
        _apply_counters(recordings)
    mark_mismatches(timeline)
    if skewed := _remove_clock_skew(timeline):
        timeline.notes.append(
            f"the clock of {name_ranks(skewed)} differs from the other ranks' clocks and these "
            "dumps have no durations, so a constant delay there cannot be detected"
        )
    for participants, arrivals in [] if is_timed else by_group(timeline):
        last_ns = arrivals.max(axis=0)
        for dump, at, columns in participants:
            dump.operations["end"][at] = last_ns[columns]
    return timeline


def _merge_member_lists(timeline: Timeline, recordings: list[Recording]) -> None:
    """Give each group the same members in all dumps, and make the peers global ranks.

    A truncated file may have lost its member lists, and a Gloo dump lists at most one group.
    """
    listed: dict[str, tuple[int, ...]] = {}
    seen: dict[str, set[int]] = defaultdict(set)
    for rank, dump in timeline.dumps.items():
        for group in dump.groups:
            seen[group.name].add(rank)
            listed[group.name] = max(listed.get(group.name, ()), group.members, key=len)
    if DEFAULT_GROUP in seen:
        seen[DEFAULT_GROUP].update(range(timeline.size))
    members = {name: tuple(sorted({*listed[name], *ranks})) for name, ranks in seen.items()}
    unlisted = frozenset(name for name in seen if not listed[name])
    for dump, progress, *_ in recordings:
        dump.groups = tuple(group._replace(members=members[group.name]) for group in dump.groups)
        progress.unlisted = unlisted
        operations = dump.operations
        for index in np.unique(operations["group"][operations["peer"] >= 0]):
            ranks = np.array([*listed[dump.groups[index].name], -1])
            at = (operations["group"] == index) & (operations["peer"] >= 0)
            operations["peer"][at] = ranks[np.minimum(operations["peer"][at], len(ranks) - 1)]


def _apply_counters(recordings: list[Recording]) -> None:
    """Use `pg_status` for the groups in which it counts only collectives."""
    usable = {name for each in recordings for name in each.has_messages}
    usable -= {name for each in recordings for name, has in each.has_messages.items() if has}
    for dump, progress, counters, *_ in recordings:
        every, overwritten = dump.operations, []
        is_open = every["status"] == Status.OPEN
        for index, group in enumerate(dump.groups):
            if group.name not in usable or group.name not in counters:
                continue
            enqueued, completed = counters[group.name]
            finished = max(completed, progress.finished.get(group.name, 0))
            progress.finished[group.name] = finished
            is_own = is_open & (every["group"] == index)
            every["status"][is_own & (every["sequence"] <= finished)] = Status.SUCCEEDED
            if not progress.is_whole:
                continue
            progress.entered[group.name] = max(enqueued, progress.entered.get(group.name, -1))
            oldest = every["sequence"][is_own & (every["sequence"] > finished)]
            if finished + 1 < oldest.min(initial=min(enqueued, 1 << 62) + 1):
                overwritten.append((index, finished + 1))
        if overwritten:  # the rank enqueued more operations ahead than its ring holds
            added = np.zeros(len(overwritten), OPERATION)
            added["group"], added["sequence"] = zip(*overwritten, strict=True)
            progress.stands_at_ns = int(every["arrival"][:1].sum()) - 1
            added["arrival"], added["name"] = progress.stands_at_ns, len(dump.names)
            added["step"] = added["peer"] = -1
            dump.operations, dump.names = np.append(added, every), (*dump.names, UNNAMED)
            progress.has_started = None


def _reopen_failed(timeline: Timeline) -> None:
    """Find Gloo's collectives that were retired because they failed.

    A collective cannot have succeeded if a member never entered it. Once the job is known to have
    failed, the same is assumed of a rank's last collective if a member's dump is missing.
    """
    progress, doubtful = timeline.progress, []
    lowest: dict[str, int] = {}
    for rank, dump in timeline.dumps.items():
        every = dump.operations
        for index, (name, members, *_) in enumerate(dump.groups):
            if name not in lowest:
                known = (progress[x] for x in members if x in progress and progress[x].is_whole)
                # A ring that has wrapped may hold no entry of the group.
                lowest[name] = min((each.entered.get(name, 1 << 62) for each in known), default=0)
            at = np.flatnonzero((every["group"] == index) & (every["kind"] == Kind.COLLECTIVE))
            if not (progress[rank].is_whole and len(at)):
                continue
            if len(failed := at[every["sequence"][at] > lowest[name]]):
                _reopen(timeline, rank, int(failed[0]))
            elif at[-1] == len(every) - 1 and (len(members) == 1 or {*members} - progress.keys()):
                doubtful.append((rank, int(at[-1])))
    if any((dump.operations["status"] == Status.OPEN).any() for dump in timeline.dumps.values()):
        for rank, index in doubtful:
            _reopen(timeline, rank, index)


def _reopen(timeline: Timeline, rank: int, index: int) -> None:
    dump, progress = timeline.dumps[rank], timeline.progress[rank]
    every, record = dump.operations, dump.operations[index]
    record["status"] = Status.OPEN
    progress.finished[dump.groups[record["group"]].name] = int(record["sequence"]) - 1
    progress.stands_at_ns = int(every["arrival"][every["status"] == Status.OPEN][0])


def _remove_clock_skew(timeline: Timeline) -> list[int]:
    """Correct the clocks that are clearly wrong, and return their ranks.

    A rank cannot be later than the others by more than the time between two operations, so a larger
    offset must come from its clock.
    """
    skewed = []
    for participants, arrivals in sorted(by_group(timeline), key=lambda group: -len(group[0]))[:1]:
        if (shared := arrivals[:, arrivals.all(axis=0)]).shape[1] < 4:
            continue
        offsets_ns = np.median(shared - shared[0], axis=1)
        offsets_ns -= np.sort(offsets_ns)[(len(participants) - 1) // 2]
        longest_ns = np.quantile(np.diff(shared[0]), 0.9)
        for (dump, _, _), offset_ns in zip(participants, offsets_ns.astype(np.int64), strict=True):
            if abs(offset_ns) > longest_ns and not dump.operations["end"].any():
                dump.operations["arrival"] -= offset_ns
                progress = timeline.progress[dump.process.rank]
                progress.stands_at_ns -= int(offset_ns)
                progress.stacks = {k - int(offset_ns): v for k, v in progress.stacks.items()}
                skewed.append(dump.process.rank)
    return skewed
