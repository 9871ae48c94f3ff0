"""Finds this user's running processes on this host, by the trace rings that they have open."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from hixl.base.shortage import unless_short
from hixl.errors import HixlError, UsageError
from hixl.trace.collector import make_folder
from hixl.trace.dumps import Dump, file_name
from hixl.trace.records import Kind, Status
from hixl.trace.ring import LABEL, RingReader

_TARGET = f"/memfd:hixl-{LABEL} "
_RECENT = 1024  # how many of the latest operations are searched for the current one


class NotRunningError(UsageError):
    """The job is not running on this host now. It may start later."""


class DeviceStatus(NamedTuple):
    """The state of one running process, as `hixl smi` shows it.

    Attributes:
        pid: The process id.
        command: The file name of the program.
        job: The name of its job, or empty if it is in none.
        rank: Its world rank, or None if it is in no job.
        server_id: The id of its server, or empty.
        device_id: The number of its device.
        device_used_bytes: The device memory in use.
        device_capacity_bytes: The size of the device, or 0 if it has not been created yet.
        resident_bytes: The resident memory of the process.
        cpu_s: The CPU seconds that it has used since it started.
        num_operations: The collectives, sends, receives and transfers that it has finished.
        traffic_bytes: The total size of the successful ones.
        step: The latest number given to `step`, or None.
        for_s: How many seconds `operation` has been running, or since it ended. With no
            operation, the seconds since the process started to trace.
        operation: The name of the running operation, or else of the latest one, or None.
        group: The name of that operation's communicator, or None.
        sequence: That operation's sequence number, or None.
        is_running: Whether that operation is still running.
        waiting_for: The world rank that the running operation waits for, or None.
    """

    pid: int
    command: str
    job: str
    rank: int | None
    server_id: str
    device_id: int
    device_used_bytes: int
    device_capacity_bytes: int
    resident_bytes: int
    cpu_s: float
    num_operations: int
    traffic_bytes: int
    step: int | None
    for_s: float
    operation: str | None = None
    group: str | None = None
    sequence: int | None = None
    is_running: bool = False
    waiting_for: int | None = None


def running_dumps(job: str | None = None, folder: Path | None = None) -> list[Dump]:
    """Snapshot the named job, or the job that dumps to `folder`, or the only running job.

    If no job is running, this takes the processes that are in no job. It reads their shared
    memory directly, so it also works for a hung or stopped process.

    Returns:
        One dump for each process on this host.

    Raises:
        NotRunningError: No such process is running.
        UsageError: Several jobs are running, and none was named.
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
    """Write the traces of a running job's processes on this host, even if they hang.

    Args:
        folder: Gets one file for each process. It is created if necessary.
        job: The job's name, as `devices` lists it. The default is the only running job, or if there
            is none, all processes that are in no job.

    Returns:
        The paths of the files.

    Raises:
        UsageError: The job is not running, several jobs are running and none was named, or a file
            cannot be written.
    """
    paths: list[Path] = []
    for dump in sorted(running_dumps(job), key=lambda dump: dump.process.started_ns):
        is_first = all(path.name != file_name(dump.process) for path in paths)
        paths.append(make_folder(folder) / file_name(dump.process, is_first))
        dump.save(paths[-1])
    return paths


def devices() -> list[DeviceStatus]:
    """List this user's processes on this host that use hixl, even those that hang.

    Returns:
        The state of each process, sorted by job, rank and process id.
    """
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
    """Skips other processes' rings: a launcher has its ranks', and a forked child its parent's."""
    with unless_short(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with unless_short(OSError, ValueError, HixlError):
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
