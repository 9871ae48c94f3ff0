"""Export dumps as a timeline in Chrome's trace format, which Perfetto opens."""

import gzip
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from collectives.diagnosis.sources import load
from collectives.diagnosis.timeline import Timeline, indices_by_key
from hixl.errors import UsageError
from hixl.trace.dumps import Dump
from hixl.trace.records import PATHS, Kind, Status

_TRACKS = {
    Kind.STEP: "steps",
    Kind.SPAN: "spans",
    Kind.WAIT: "waits",
    Kind.COLLECTIVE: "collectives",
    Kind.SEND: "messages",
    Kind.RECV: "messages",
    Kind.READ: "transfers",
    Kind.WRITE: "transfers",
    Kind.HANDOVER: "hand-overs",
}
_MAX_ROWS = 64  # of one track, for operations that overlap


def export_timeline(*paths: str | os.PathLike[str], output: str | os.PathLike[str]) -> list[str]:
    """Write the operations of all ranks as one timeline for Perfetto.

    Args:
        *paths: Files or folders, of any kind that `diagnose` reads. Wait matrices are ignored,
            because they have no timestamps.
        output: The JSON file to write. It is gzipped if its name ends in `.gz`. An existing file
            is replaced.

    Returns:
        Notes about input that was skipped or ignored.

    Raises:
        UsageError: A named file cannot be read, no file has timestamps, or `output` cannot be
            written.
    """
    inputs, notes = load([Path(path) for path in paths])
    timelines = [each for each in inputs if isinstance(each, Timeline)]
    if not timelines:
        raise UsageError("a wait matrix has no timestamps, so it cannot be exported as a timeline")
    dumps = [dump for each in timelines for dump in (*each.dumps.values(), *each.other_processes)]
    starts = [
        int(d.operations["arrival"].min()) + d.clock_offset_ns for d in dumps if len(d.operations)
    ]
    zero_ns = min(starts, default=0)
    try:
        with (gzip.open if str(output).endswith(".gz") else open)(output, "wt") as file:
            file.write('{"displayTimeUnit": "ms", "traceEvents": [')
            events = (e for pid, dump in enumerate(dumps, 1) for e in _events(dump, pid, zero_ns))
            for index, event in enumerate(events):
                file.write((",\n" if index else "\n") + json.dumps(event))
            file.write("\n]}\n")
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    return notes + [note for each in timelines for note in each.notes]


def _events(dump: Dump, pid: int, zero_ns: int) -> Iterator[dict[str, Any]]:
    process, operations = dump.process, dump.operations
    title = f"rank {process.rank}"
    if process.pid > 0:
        title += f" ({process.command}, pid {process.pid})"
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
    yield {
        "ph": "M",
        "name": "process_sort_index",
        "pid": pid,
        "args": {"sort_index": process.rank},
    }

    ends_ns = np.maximum(operations["end"], operations["arrival"])
    steps = np.flatnonzero(operations["kind"] == Kind.STEP)  # a step lasts until the next step
    ends_ns[steps] = np.append(operations["arrival"][steps], ends_ns.max(initial=0))[1:]
    waits = {
        int(dump.waits["operation"][part[0]]): part
        for part in indices_by_key(dump.waits["operation"])
    }
    open_until: dict[tuple[str, int], list[int]] = {}
    tids: dict[tuple[str, int], int] = {}
    for index in np.argsort(operations["arrival"], kind="stable").tolist():
        record, end_ns = operations[index], int(ends_ns[index])
        kind, arrival_ns = Kind(record["kind"]), int(record["arrival"])
        if (row := _free_row(open_until, kind, arrival_ns, end_ns)) not in tids:
            tid = tids[row] = 1000 * pid + len(tids)
            yield {
                "ph": "M",
                "name": "thread_name",
                "pid": pid,
                "tid": tid,
                "args": {"name": row[0]},
            }
        yield {
            "ph": "X",
            "name": f"step {record['step']}" if kind is Kind.STEP else dump.names[record["name"]],
            "cat": kind.name.lower(),
            "pid": pid,
            "tid": tids[row],
            "ts": (arrival_ns + dump.clock_offset_ns - zero_ns) / 1e3,
            "dur": (end_ns - arrival_ns) / 1e3,
            "args": _arguments(dump, record, dump.waits[waits.get(index, slice(0))]),
        }


def _free_row(
    open_until: dict[tuple[str, int], list[int]], kind: Kind, arrival_ns: int, end_ns: int
) -> tuple[str, int]:
    """Find a row in which the slice overlaps no other. A span may lie fully inside another."""
    for number in range(_MAX_ROWS):
        stack = open_until.setdefault(row := (_TRACKS[kind], number), [])
        while stack and stack[-1] <= arrival_ns:
            stack.pop()
        if not stack or (kind is Kind.SPAN and end_ns <= stack[-1]):
            stack.append(end_ns)
            break
    return row


def _arguments(dump: Dump, record: Any, waits: Any) -> dict[str, Any]:
    arguments: dict[str, Any] = {"status": Status(record["status"]).name.lower()}
    arguments |= {
        name: int(record[name]) for name in ("sequence", "step", "peer") if record[name] >= 0
    }
    if dump.process.pid:  # other tools' sizes are not in bytes
        arguments |= {"bytes": int(record["nbytes"]), "amount": int(record["amount"])}
    arguments["group"] = dump.groups[record["group"]].name if record["group"] >= 0 else ""
    arguments |= {"path": PATHS[record["path"]], "detail": dump.names[record["detail"]]}
    for _, peer, waited_s, transit_s, _ in waits.tolist():
        arguments[f"waited for rank {peer}, us"] = round(waited_s * 1e6)
        arguments[f"in transit from rank {peer}, us"] = round(transit_s * 1e6)
    return {name: value for name, value in arguments.items() if value != ""}
