"""Finding this user's running processes on this host, by the rings that they hold open."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from hixl.errors import HixlError, UsageError
from hixl.trace.collector import make_folder
from hixl.trace.dumps import Dump, file_name
from hixl.trace.records import Kind, Status
from hixl.trace.ring import LABEL, RingReader

_TARGET = f"/memfd:hixl-{LABEL} "
_RECENT = 1024  # operations, among which the current one is looked for


class NotRunningError(UsageError):
    """No such job is on this host now, though one may be later."""


class DeviceStatus(NamedTuple):
    pid: int
    command: str
    job: str
    rank: int | None
    server_id: str
    device_id: int
    device_used_bytes: int
    device_capacity_bytes: int
    resident_bytes: int
    cpu_s: float  # since it began, like the next two
    num_operations: int
    traffic_bytes: int
    step: int | None
    for_s: float  # for which the operation has been running, or has been over
    operation: str | None = None  # the one that it is in, or else its last
    group: str | None = None
    sequence: int | None = None
    is_running: bool = False
    waiting_for: int | None = None


def running_dumps(job: str | None = None, folder: Path | None = None) -> list[Dump]:
    """Of the named job, of one that dumps to `folder`, or of the only job that is running.

    With no job at all, of the processes that are in none. They need not answer, so a hung or
    stopped one has its dump too.
    """
    processes = [
        reader.process
        for reader in _readers()
        if folder is None or reader.folder == str(folder.absolute())
    ]
    jobs = sorted({process.job for process in processes} - {""})
    if job is None and len(jobs) > 1:
        raise UsageError(f"several jobs are running: choose one of {', '.join(jobs)} with --job")
    job = job or next(iter(jobs), "")
    pids = {process.pid for process in processes if process.job == job}
    if not (dumps := [reader.snapshot() for reader in _readers(pids)]):
        which = f"job {job!r}" if job else "job"
        raise NotRunningError(f"no {which} is running on this host")
    return dumps


def dump_job(folder: str | os.PathLike[str], job: str | None = None) -> list[Path]:
    """Write the traces of a running job's processes on this host. `devices` names the jobs."""
    paths: list[Path] = []
    for dump in sorted(running_dumps(job), key=lambda dump: dump.process.started_ns):
        is_first = all(path.name != file_name(dump.process) for path in paths)
        paths.append(make_folder(folder) / file_name(dump.process, is_first))
        dump.save(paths[-1])
    return paths


def devices() -> list[DeviceStatus]:
    """Every process of this user on this host that uses hixl."""
    found = []
    for reader in _readers():
        with suppress(psutil.Error):
            found.append(_status(reader))
    return sorted(found, key=lambda each: (each.job, each.rank or 0, each.pid))


def _readers(pids: Iterable[int] | None = None) -> Iterator[RingReader]:
    for pid in psutil.pids() if pids is None else pids:
        if reader := _own_ring(pid):
            with closing(reader):
                yield reader


def _own_ring(pid: int) -> RingReader | None:
    """A launcher holds its ranks' rings too, and a forked child its parent's."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with suppress(OSError, ValueError, HixlError):
                if os.readlink(link).startswith(_TARGET):
                    reader = RingReader(os.open(link, os.O_RDONLY | os.O_NONBLOCK))
                    if reader.process.pid == pid:
                        return reader
                    reader.close()
    return None


def _status(reader: RingReader) -> DeviceStatus:
    process, head, dump = reader.process, reader.head(), reader.snapshot(_RECENT)
    system = psutil.Process(process.pid)
    count, nbytes, _ = head["totals"][: Kind.WAIT].sum(axis=0).tolist()
    return DeviceStatus(
        pid=process.pid,
        command=process.command,
        job=process.job,
        rank=_known(process.rank),
        server_id=process.server_id,
        device_id=process.device_id,
        device_used_bytes=int(head["device_bytes"][0]),
        device_capacity_bytes=int(head["device_bytes"][1]),
        resident_bytes=system.memory_info().rss,
        cpu_s=sum(system.cpu_times()[:2]),
        num_operations=count,
        traffic_bytes=nbytes,
        step=_known(dump.operations["step"].max(initial=-1)),
        **_activity(dump),
    )


def _activity(dump: Dump) -> dict[str, Any]:
    operations = dump.operations[~np.isin(dump.operations["kind"], (Kind.STEP, Kind.WAIT))]
    if not len(operations):
        return {"for_s": (dump.taken_ns - dump.process.started_ns) / 1e9}
    running = operations[operations["status"] == Status.OPEN]
    latest = running[-1] if len(running) else operations[operations["end"].argmax()]
    return {
        "operation": dump.names[latest["name"]],
        "group": dump.groups[latest["group"]].name if latest["group"] >= 0 else None,
        "sequence": _known(latest["sequence"]),
        "is_running": len(running) > 0,
        "for_s": max(0, dump.taken_ns - int(latest["arrival" if len(running) else "end"])) / 1e9,
        "waiting_for": _known(latest["peer"]) if len(running) else None,
    }


def _known(number: int) -> int | None:
    return None if number < 0 else int(number)
