"""`Dump`: a snapshot of one process's trace, and its file format. See docs/traces.md."""

import json
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from hixl.base.arrays import Array
from hixl.errors import UsageError
from hixl.trace.records import (
    FRAME,
    MAX_RANKS,
    OPERATION,
    PATHS,
    SAMPLE,
    WAIT,
    ExpertLoad,
    Group,
    Kind,
    NonFinite,
    Process,
    Raised,
    State,
    Status,
)

VERSION = 2
MAGIC = b'{"format": "hixl-trace"'

_DURATIONS = ("seconds", "cpu_s", "queued_s", "throttled_s", "gc_s")
_Part = TypeVar("_Part", bound=NamedTuple)


class _Summary(NamedTuple):
    taken_ns: int
    clock_offset_ns: int
    fate: str
    num_dropped: int
    num_operations: int
    num_waits: int
    names: tuple[str, ...]


class _AddedInVersion2(NamedTuple):
    num_frames: int = 0
    num_samples: int = 0
    symbols: tuple[str, ...] = ()


@dataclass
class Dump:
    """Times are Unix nanoseconds by the process's own clock."""

    process: Process
    operations: Array = field(default_factory=lambda: np.empty(0, OPERATION))  # in start order
    waits: Array = field(default_factory=lambda: np.empty(0, WAIT))
    names: tuple[str, ...] = ("",)
    groups: tuple[Group, ...] = ()
    expert_loads: tuple[ExpertLoad, ...] = ()
    non_finite: NonFinite | None = None
    taken_ns: int = 0
    clock_offset_ns: int = 0  # add it to get the time on the coordinator's host
    exit_reason: str = ""  # how the process ended, or empty. The file calls it `fate`
    num_dropped: int = 0  # older operations, which the ring no longer holds
    is_cut_short: bool = False  # the file was truncated, so the latest records are missing
    samples: Array = field(default_factory=lambda: np.empty(0, SAMPLE))  # in order of time
    frames: Array = field(default_factory=lambda: np.empty(0, FRAME))
    symbols: tuple[str, ...] = ()  # the names of the frames' functions and files
    exception: Raised | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file atomically."""
        draft = Path(path).with_name(f".{secrets.token_hex(8)}.draft")
        try:
            with draft.open("wb") as file:
                file.write(json.dumps(self._header()).encode() + b"\n")
                parts = self.operations, self.waits, self.frames, self.samples
                file.writelines(np.ascontiguousarray(each).data for each in parts)
            draft.replace(path)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
        finally:
            if os.path.exists(draft):
                draft.unlink()

    def _header(self) -> dict[str, Any]:
        summary = _Summary(
            self.taken_ns,
            self.clock_offset_ns,
            self.exit_reason,
            self.num_dropped,
            len(self.operations),
            len(self.waits),
            self.names,
        )
        added = _AddedInVersion2(len(self.frames), len(self.samples), self.symbols)
        return {
            "format": "hixl-trace",
            "version": VERSION,
            "process": self.process._asdict(),
            **summary._asdict(),
            "groups": [group._asdict() for group in self.groups],
            "expert_loads": [load._asdict() for load in self.expert_loads],
            "non_finite": self.non_finite and self.non_finite._asdict(),
            **added._asdict(),
            "exception": self.exception and self.exception._asdict(),
        }


def file_name(process: Process, is_first_of_rank: bool = True) -> str:
    if process.rank < 0:
        return f"pid{process.pid}.trace"
    attempt = f".attempt{process.attempt}" if process.attempt > 0 else ""
    pid = "" if is_first_of_rank else f".pid{process.pid}"
    return f"rank{process.rank}{attempt}{pid}.trace"


def decode(data: bytes) -> Dump:
    """Parse a dump file. A file that is truncated after its header gives its complete records."""
    if not data.startswith(MAGIC):
        raise UsageError("it is not a hixl trace dump")
    if (start := data.find(b"\n") + 1) == 0:
        raise UsageError("it ends within its header")
    try:
        header = json.loads(data[:start])
        if (version := header["version"]) not in range(1, VERSION + 1):
            raise UsageError(
                f"it is of format version {version!r}, and this hixl reads 1 to {VERSION}"
            )
        summary = _checked(_Summary, header)
        added = _checked(_AddedInVersion2, header) if version > 1 else _AddedInVersion2()
        parts = []
        for dtype, count in zip(
            (OPERATION, WAIT, FRAME, SAMPLE),
            (summary.num_operations, summary.num_waits, added.num_frames, added.num_samples),
            strict=True,
        ):
            parts.append(_records(data, start, dtype, count))
            start += count * dtype.itemsize
        operations, waits, frames, samples = parts
        dump = Dump(
            _checked(Process, header["process"]),
            operations,
            waits,
            summary.names,
            tuple(_checked(Group, each) for each in header["groups"]),
            tuple(_checked(ExpertLoad, each) for each in header["expert_loads"]),
            _checked(NonFinite, header["non_finite"]) if header["non_finite"] else None,
            *summary[:4],
            is_cut_short=start > len(data),
            samples=samples,
            frames=frames,
            symbols=added.symbols,
            exception=_checked(Raised, header["exception"]) if header.get("exception") else None,
        )
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"its header is damaged ({type(error).__name__}: {error})") from None
    check_references(dump)
    return dump


def _records(data: bytes, start: int, dtype: np.dtype[Any], count: int) -> Array:
    if count < 0:
        raise ValueError("a count is negative")
    body = memoryview(data)[start:]
    return np.frombuffer(body, dtype, min(count, len(body) // dtype.itemsize))


def _checked(cls: type[_Part], values: dict[str, Any]) -> _Part:
    fields = {}
    for name, annotation in cls.__annotations__.items():
        try:
            value = fields[name] = msgspec.convert(values[name], annotation)
        except msgspec.ValidationError:
            raise TypeError(f"{name} is of the wrong type") from None
        items = value if type(value) is tuple else (value,)
        if items and type(items[0]) is int and max(map(abs, items)) >= 1 << 63:
            raise ValueError(f"{name} does not fit 64 bits")
    return cls._make(fields.values())


def check_references(dump: Dump) -> None:
    """Check the range of every number that a reader of the dump may use as an index."""
    operations, waits, num_groups = dump.operations, dump.waits, len(dump.groups)
    loads, process, samples = dump.expert_loads, dump.process, dump.samples
    ranks = [
        np.array(each, float)
        for group in dump.groups
        for each in (group.members, group.neighbours, group.sharers)
    ]
    limits: list[tuple[str, Any, int, float]] = [
        ("a name", operations["name"], 0, len(dump.names)),
        ("a detail", operations["detail"], 0, len(dump.names)),
        ("a group", operations["group"], -1, num_groups),
        ("a group", [load.group for load in loads], -1, num_groups),
        ("a group", [dump.non_finite.group] if dump.non_finite else [], -1, num_groups),
        ("a kind", operations["kind"], 0, len(Kind)),
        ("a path", operations["path"], 0, len(PATHS)),
        ("a status", operations["status"], 0, len(Status)),
        ("a time", operations["arrival"], 0, 1 << 62),
        ("a time", operations["end"], 0, 1 << 62),
        ("a peer", operations["peer"], -1, MAX_RANKS),
        ("a peer", waits["peer"], 0, MAX_RANKS),
        ("a wait", waits["operation"], 0, len(operations)),
        *(("a wait", waits[name], 0, np.inf) for name in ("waited_s", "transit_s", "nbytes")),
        *(("a symbol", dump.frames[name], 0, len(dump.symbols)) for name in ("function", "file")),
        ("a frame", samples["stack"], 0, len(dump.frames) + 1),
        ("a state", samples["state"], 0, len(State)),
        ("a time", samples["time"], 0, 1 << 62),
        *(("a sample", samples[name], 0, np.inf) for name in _DURATIONS),
        ("a rank", [process.rank, process.world_size - 1], -1, MAX_RANKS),
        *(("a rank", each, 0, MAX_RANKS) for each in ranks),
        ("a load", [len(load.experts) - len(load.rows) for load in loads], 0, 1),
        *(("a load", [*load.experts, *load.rows], 0, 1 << 62) for load in loads),
    ]
    for what, values, low, high in limits:
        if len(values) and not (low <= np.min(values) and np.max(values) < high):
            raise UsageError(f"it is damaged: {what} is out of range, {low} to {high - 1:,}")
