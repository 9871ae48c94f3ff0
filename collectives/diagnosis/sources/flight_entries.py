"""Convert the entries of one rank's Flight Recorder dump to records, and decide which have ended.

- NCCL marks an entry "completed". Gloo only marks it "retired", and does so after a failure too.
- The members of a batch (`batch_isend_irecv`, or coalesced collectives) are never marked. They
  share their sequence numbers with a last entry named "coalesced", which is marked.
- A dump may hold only the unfinished entries. `pg_status` then shows how far each group has come.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from collectives.diagnosis.calls import MAX_CALLS
from collectives.diagnosis.progress import DEFAULT_GROUP, Progress
from collectives.diagnosis.sources.builder import DumpBuilder, kind_of
from collectives.diagnosis.sources.files import File
from hixl.trace.dumps import Dump
from hixl.trace.records import Frame, Kind, Status

_SAME_SHAPE_ON_ALL_RANKS = ("all_reduce", "allreduce", "broadcast", "reduce", "_all_gather_base")
_PEER = re.compile(r"(?:->|<-)(\d{1,7})$")
_MAX_DIMENSIONS, _MAX_FRAMES = 16, 200
_NO_PURPOSE = ("", "undefined", "default_pg")


class Counters(NamedTuple):
    """From `pg_status`. Each is the number of a collective or of a send or receive."""

    enqueued: int
    completed: int


class Recording(NamedTuple):
    dump: Dump  # its peers are still ranks within their groups
    progress: Progress
    counters: dict[str, Counters]  # by group name
    has_messages: dict[str, bool]  # for each group with entries: whether it has sent or received
    is_gloo: bool


class _Operation(NamedTuple):
    entry: dict[str, Any]
    state: dict[str, Any]  # the entry that holds the state and the times
    group: str
    is_finished: bool


def read_entries(file: File) -> Recording:
    document = file.document
    configs = {str(k) or "0": v for k, v in document.get("pg_config", {}).items()}
    members = {name: _ranks(config) for name, config in configs.items()}
    entries = document.get("entries", [])
    lacks_entries = file.is_cut_short and "entries" not in [*document][:-1]
    entries = entries[:-1] if lacks_entries else entries
    size = 1 + max((max(each) for each in members.values() if each), default=-1)
    builder, progress = DumpBuilder(file.rank_in_path(), size), Progress()
    is_gloo = bool(entries) and entries[0]["profiling_name"].startswith("gloo")
    batches = _batches(entries)
    examples = {group: batch[0] for group, batch in batches}
    counters = _counters(document, list(examples.values()))
    operations = list(_operations(batches, counters, is_gloo))
    has_messages, ends_ns, arrivals_ns = {}, dict[str, int](), []
    for entry, state, group, is_finished in operations:
        arrival_ns, end_ns = int(state["time_created_ns"]), 0
        if is_finished and (duration_ms := state.get("duration_ms")):
            # The device starts an operation only after the group's previous one.
            arrival_ns = max(arrival_ns, ends_ns.get(group, 0))
            end_ns = arrival_ns + round(1e6 * duration_ms)
            if state is entry or entry is state["last"]:
                ends_ns[group] = end_ns
        name = entry["profiling_name"].rpartition(":")[2]
        if entry.get("is_p2p"):
            peer = int(match[1]) if (match := _PEER.search(name)) else -1
            name = name.split()[0]
            fields: dict[str, Any] = {"kind": kind_of(name) or Kind.SEND, "peer": peer}
        else:
            sequence = progress.entered[group] = int(entry["collective_seq_id"])
            fields = {"sequence": sequence, **_shape(name, entry)}
            if is_finished:
                progress.finished[group] = sequence
        has_messages[group] = not is_gloo and bool(entry.get("p2p_seq_id") or entry.get("is_p2p"))
        index = builder.group(group, members.get(group, ()))
        status = Status.SUCCEEDED if is_finished else Status.OPEN
        builder.add(name, arrival_ns, end_ns, group=index, status=status, **fields)
        arrivals_ns.append(arrival_ns)
    for name in counters:
        builder.group(name, members.get(name, ()))

    unfinished = [index for index, each in enumerate(operations) if not each.is_finished]
    for index in {*unfinished[:MAX_CALLS], *range(len(operations))[-MAX_CALLS:]}:
        if stack := _stack(operations[index].entry):
            progress.stacks[arrivals_ns[index]] = stack
    if unfinished:
        front = _front(operations, unfinished)
        progress.stands_at_ns = arrivals_ns[front]
        # An operation that follows a skipped receive may be waiting for it.
        if front == unfinished[0] and _is_timed(document, entries):
            progress.has_started = operations[front].state.get("state") == "started"
    purposes = {name: each.get("desc", "") for name, each in configs.items()}
    purposes |= {name: [*each["process_group"], ""][1] for name, each in examples.items()}
    progress.descriptions = {k: _text(v) for k, v in purposes.items() if v not in _NO_PURPOSE}
    if not entries or entries[0].get("record_id") == 0:  # the ring has not wrapped
        progress.entered.setdefault(DEFAULT_GROUP, 0)
    if lacks_entries:
        is_idle = bool(counters) and all(x.enqueued == x.completed for x in counters.values())
        progress.is_whole, progress.entered = is_idle and not unfinished, {}
    return Recording(builder.finish(file.is_cut_short), progress, counters, has_messages, is_gloo)


def _batches(entries: list[dict[str, Any]]) -> list[tuple[str, list[dict[str, Any]]]]:
    """Return each batch with its group's name. Most batches are a single entry."""
    batches, latest = [], dict[str, list[dict[str, Any]]]()
    for entry in entries:
        batch = latest.get(group := _text(entry["process_group"][0]))
        if (
            batch
            and batch[-1]["collective_seq_id"] == entry["collective_seq_id"]
            and batch[-1].get("p2p_seq_id", -1) == entry.get("p2p_seq_id")
            and not _ends_batch(batch[-1])
        ):
            batch.append(entry)
        else:
            latest[group] = [entry]
            batches.append((group, latest[group]))
    return batches


def _ends_batch(entry: dict[str, Any]) -> bool:
    return bool(entry["profiling_name"].endswith("coalesced"))


def _operations(
    batches: list[tuple[str, list[dict[str, Any]]]], counters: dict[str, Counters], is_gloo: bool
) -> Iterator[_Operation]:
    last_finished: dict[str, int] = {}  # a group finishes its collectives in order
    batched = set()  # the groups whose sends and receives are never marked
    for group, batch in batches:
        last = batch[-1]
        if not batch[0].get("is_p2p"):
            if last.get("state") == "completed":
                last_finished[group] = last["collective_seq_id"]
        elif len(batch) > 1 or (
            not _is_marked(last)
            and group in counters
            and counters[group].completed == last.get("p2p_seq_id")
        ):
            batched.add(group)
    for group, batch in batches:
        last = batch[-1]
        is_finished = _is_marked(last) or (is_gloo and "retired" not in last)
        if not batch[0].get("is_p2p"):
            is_finished |= last["collective_seq_id"] <= last_finished.get(group, -1)
            yield _Operation(last, last, group, is_finished)
            continue
        if group in batched and group in counters and not _ends_batch(last):
            is_finished |= last["p2p_seq_id"] <= counters[group].completed
        if len(batch) == 1:
            yield _Operation(last, last, group, is_finished)
        else:
            messages = batch[:-1] if _ends_batch(last) else batch
            state = {**last, "last": messages[-1]}
            yield from (_Operation(each, state, group, is_finished) for each in messages)


def _is_marked(entry: dict[str, Any]) -> bool:
    return entry.get("state") == "completed" or bool(entry.get("retired"))


def _is_timed(document: dict[str, Any], entries: list[dict[str, Any]]) -> bool:
    """Starts are recorded only with `TORCH_NCCL_ENABLE_TIMING=1`."""
    statuses = document.get("pg_status", {}).values()
    has_counted = any(int(each.get("last_started_collective", -1)) > 0 for each in statuses)
    return has_counted or any(each.get("time_discovered_started_ns") for each in entries)


def _front(operations: list[_Operation], unfinished: list[int]) -> int:
    """Return the earliest unfinished operation, but skip sends and receives that the rank passed.

    Those ran in the background. In a dump of unfinished entries, the ids then have a gap.
    """
    passed = 0
    for index in range(unfinished[0] + 1, len(operations)):
        before, this = operations[index - 1], operations[index]
        gap = this.entry.get("record_id", 0) - before.state.get("record_id", 0)
        if this.is_finished or gap > 1:
            passed = index
    blocking = (x for x in unfinished if x >= passed or not operations[x].entry.get("is_p2p"))
    return next(blocking, unfinished[0])


def _counters(document: dict[str, Any], entries: list[dict[str, Any]]) -> dict[str, Counters]:
    """Name the groups in `pg_status`, whose keys are the rank's own numbers for its groups.

    Entries hold both the number and the name. Otherwise use that both count up as groups are made.
    """
    statuses = {int(key): each for key, each in document.get("pg_status", {}).items()}
    names = {int(x["pg_id"]): _text(x["process_group"][0]) for x in entries if "pg_id" in x}
    listed = [str(name) for name in document.get("pg_config", {})]
    if len(listed) == len(statuses) and all(map(str.isdecimal, listed)):
        in_order = dict(zip(sorted(statuses), sorted(listed, key=int), strict=True))
        names = in_order if names.items() <= in_order.items() else names
    keys = "last_enqueued_collective", "last_completed_collective"
    return {
        names[number]: Counters(*(int(status[key]) for key in keys))
        for number, status in statuses.items()
        if number in names and status.keys() >= set(keys)
    }


def _stack(entry: dict[str, Any]) -> tuple[Frame, ...]:
    return tuple(
        Frame(_text(frame["name"]), _text(frame["filename"]), int(frame["line"]))
        for frame in entry.get("frames", ())[:_MAX_FRAMES]
    )


def _text(value: Any) -> str:
    if type(value) not in (str, int):
        raise TypeError("a name is not text")
    return str(value)


def _ranks(config: dict[str, Any]) -> tuple[int, ...]:
    ranks = config.get("ranks", ())
    return tuple(map(int, re.findall(r"\d+", ranks) if isinstance(ranks, str) else ranks))


def _shape(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    """Describe the first input, for operations whose input must be the same on all ranks."""
    if name not in _SAME_SHAPE_ON_ALL_RANKS:
        return {}
    size = math.prod(map(int, (entry.get("input_sizes") or [()])[0][:_MAX_DIMENSIONS]))
    dtype = _text((entry.get("input_dtypes") or [""])[0])
    return {"size": size, "detail": f"{size} x {dtype}" if dtype else ""}
