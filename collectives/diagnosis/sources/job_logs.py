"""Join the timeouts in a job's logs into a timeline, with one record for each timeout.

A log names no group's members, and says nothing about most ranks that did not time out.
"""

from collections import Counter, defaultdict
from typing import Any

from collectives.diagnosis.progress import DEFAULT_GROUP, UNNAMED, Progress
from collectives.diagnosis.sources import log_lines
from collectives.diagnosis.sources.builder import DumpBuilder, kind_of, timeline_of
from collectives.diagnosis.sources.collective_tables import mark_mismatches
from collectives.diagnosis.sources.files import File
from collectives.diagnosis.sources.log_lines import Log, Timeout
from collectives.diagnosis.timeline import Timeline
from hixl.base.phrases import count, plain
from hixl.trace.dumps import Dump
from hixl.trace.records import MAX_RANKS, Kind, Status

SOURCE = "job log"

_USUAL_TIMEOUT_S = 600
_YEAR_NS = 366 * 86_400 * 10**9  # added to all times, so that none is negative
_MAX_HEARTBEATS = 5


def recognises(file: File) -> bool:
    is_binary = file.is_pickle or "\0" in file.start[:20]
    return not is_binary and any(mark in file.text for mark in log_lines.TIMEOUT_MARKS)


def may_belong(file: File) -> bool:
    """Check for a log that has no timeout, but may be of a job that has one."""
    return not file.is_structured and log_lines.mentions_ranks(file.text)


def read(file: File) -> Log:
    return log_lines.parse(file.lines())


def join(logs: list[Log]) -> Timeline | str:
    """Return the timeline, or why there is none."""
    notes: list[str] = []
    timeouts = _with_ranks(logs, notes)
    since_s = _start_of_last_hang(timeouts, notes)
    by_group: dict[str, dict[int, Timeout]] = defaultdict(dict)
    named = {_signature(each): each for each in timeouts if each.group is not None}
    for each in sorted(timeouts, key=lambda each: each.sequence is None):
        if each.rank is not None and (each.time_s is None or each.time_s >= since_s):
            # The line that names the group may be lost, so use that of another rank in the call.
            twin = each if each.group is not None else named.get(_signature(each), each)
            by_group[_group_name(twin)].setdefault(each.rank, each)
    counters = {
        rank: (enqueued, completed)
        for log in logs
        for rank, (time_s, enqueued, completed) in log.counters.items()
        if time_s is None or time_s >= since_s
    }
    if not by_group and all(enqueued <= completed for enqueued, completed in counters.values()):
        return "no line says which rank timed out in which operation"

    known = {*counters, *(rank for each in by_group.values() for rank in each)}
    exceptions = {k: v for log in logs for k, v in log.exceptions.items()}
    members = {name: _members(each) for name, each in by_group.items()}
    size = 1 + max(known.union(*members.values(), *(log.ranks for log in logs)))
    members[DEFAULT_GROUP] = tuple(range(size))
    unlisted = frozenset(
        name
        for name, each in by_group.items()
        if name != DEFAULT_GROUP and len(members[name]) != max(x.group_size for x in each.values())
    )
    own: dict[int, dict[str, Timeout]] = {rank: {} for rank in sorted(known | exceptions.keys())}
    for name, reports in by_group.items():
        is_numbered = all(each.sequence is not None for each in reports.values())
        for rank, each in reports.items():
            own[rank][name] = each
            if not is_numbered:  # so assume that all are in the same operation
                each.sequence, each.detail = 0, ""
    dumps, progress = [], {}
    for rank in own:
        state = progress[rank] = Progress(is_whole=False, unlisted=unlisted)
        dump = _dump(DumpBuilder(rank, size), own[rank], counters.get(rank), members, state)
        if rank in exceptions and not own[rank]:
            dump.exit_reason, state.is_whole = f"raised {exceptions[rank]}", True
        dumps.append(dump)
    timeline = timeline_of(SOURCE, dumps, is_from_logs=True)
    timeline.progress, timeline.notes = progress, notes
    for report in sorted({x for log in logs for x in log.heartbeats})[:_MAX_HEARTBEATS]:
        notes.append(f"HCCL's heartbeat reports {plain(report)}; look at that device first")
    mark_mismatches(timeline)
    return timeline


def _with_ranks(logs: list[Log], notes: list[str]) -> list[Timeout]:
    """Return the timeouts, each with a global rank. Old logs have only the rank in the group."""
    anywhere: dict[int, set[int]] = defaultdict(set)  # hosts can use the same pid
    for log in logs:
        for pid, (_, rank) in log.processes.items():
            anywhere[pid].add(rank)
    for log in logs:
        for each in log.timeouts:
            if each.rank is None and each.pid in log.processes:
                each.rank = log.processes[each.pid][1]
            elif each.rank is None and each.pid in anywhere and len(anywhere[each.pid]) == 1:
                each.rank = min(anywhere[each.pid])
            elif each.rank is None and each.group == DEFAULT_GROUP:
                each.rank = each.rank_in_group
    every = [each for log in logs for each in log.timeouts]
    found = [each for each in every if each.rank is not None]
    if not found and (local := [each for each in every if each.rank_in_group is not None]):
        group = Counter(each.group for each in local).most_common(1)[0][0]
        for each in (found := [each for each in local if each.group == group]):
            each.rank = each.rank_in_group
        notes.append(
            "the logs give no global ranks, so these are the ranks within the group that timed out"
        )
    if unplaced := len(every) - len(found):
        notes.append(f"ignored {count(unplaced, 'timeout')} whose global rank is not in the logs")
    return found


def _start_of_last_hang(timeouts: list[Timeout], notes: list[str]) -> float:
    """A restarted job needs a whole timeout to fail again, so older lines are of another run."""
    times_s = [each.time_s for each in timeouts if each.time_s is not None]
    longest_s = max((each.waited_s for each in timeouts), default=0) or _USUAL_TIMEOUT_S
    since_s = max(times_s, default=0) - longest_s - 1
    if earlier := sum(time_s < since_s for time_s in times_s):
        notes.append(f"ignored {count(earlier, 'timeout')} of an earlier attempt")
    return since_s


def _signature(timeout: Timeout) -> tuple[object, ...]:
    return timeout.name, timeout.sequence, _first_rank(timeout)


def _first_rank(timeout: Timeout) -> int:
    """The lowest rank of the group, if its ranks are consecutive."""
    return (timeout.rank or 0) - (timeout.rank_in_group or 0)


def _group_name(timeout: Timeout) -> str:
    """Older versions log no name that is unique. Tell such groups apart by their ranks."""
    if timeout.group is not None and timeout.is_group_unique:
        return timeout.group
    first = _first_rank(timeout)
    return (timeout.group or "unnamed") + (f" +{first}" if first else "")


def _members(reports: dict[int, Timeout]) -> tuple[int, ...]:
    """If the known members are evenly spaced, as they usually are, add those that are between."""
    places = sorted((x.rank_in_group, k) for k, x in reports.items() if x.rank_in_group is not None)
    if not places:
        return tuple(sorted(reports))
    (low, low_rank), (high, high_rank) = places[0], places[-1]
    stride = (high_rank - low_rank) // (high - low) if high > low else int(low == low_rank > 0)
    size = max(high + 1, *(each.group_size for each in reports.values()))
    first = low_rank - stride * low
    is_even = stride > 0 and all(rank == first + stride * at for at, rank in places)
    if not is_even or first < 0 or first + stride * (size - 1) >= MAX_RANKS:
        return tuple(sorted(reports))
    return tuple(sorted({*reports, *range(first, first + stride * size, stride)}))


def _dump(
    builder: DumpBuilder,
    timeouts: dict[str, Timeout],
    counters: tuple[int, int] | None,
    members: dict[str, tuple[int, ...]],
    progress: Progress,
) -> Dump:
    """Add a rank's records, and fill in its `progress`."""
    for name, each in timeouts.items():
        end_ns = _YEAR_NS + round(1e9 * (each.time_s or 0))
        arrival_ns = max(1, end_ns - round(1e9 * each.waited_s))
        # COALESCED is usually a batch of sends and receives, which each rank numbers by itself.
        kind = Kind.SEND if each.name == "COALESCED" else kind_of(each.name)
        fields: dict[str, Any] = {"kind": kind, "sequence": each.sequence, "detail": each.detail}
        group = builder.group(name, members[name])
        builder.add(each.name, arrival_ns, end_ns, group=group, status=Status.TIMED_OUT, **fields)
        if kind is Kind.COLLECTIVE:
            progress.finished[name] = (each.sequence or 0) - 1
        progress.descriptions[name], progress.stacks[arrival_ns] = each.purpose, tuple(each.stack)
    if counters is not None and DEFAULT_GROUP not in timeouts:
        enqueued, completed = (max(each, 0) for each in counters)
        progress.entered[DEFAULT_GROUP], progress.finished[DEFAULT_GROUP] = enqueued, completed
        if enqueued > completed:
            group = builder.group(DEFAULT_GROUP, members[DEFAULT_GROUP])
            at_ns = 2 * _YEAR_NS  # after the rank's own timeouts
            builder.add(UNNAMED, at_ns, 0, group=group, sequence=completed + 1, status=Status.OPEN)
    dump = builder.finish(is_cut_short=False)
    progress.stands_at_ns = int(dump.operations["arrival"][:1].sum())
    return dump
