"""Adds hixl's operations to the dumps of PyTorch's Flight Recorder.

PyTorch exports no function with which a backend could add an entry. So the entries are kept here,
in its format, and merged into what its two dump functions return.
"""

import itertools
import json
import pickle
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from collectives.api.communicator import Communicator
from hixl.base.settings import Settings

_PREFIX = "hccl"  # torchfrtrace refuses a backend that it does not know
_FIRST_GROUP_ID = 1000  # PyTorch numbers its own groups from 0

_groups: list["GroupLog"] = []
_record_ids = itertools.count()


class GroupLog:
    def __init__(self, comm: Communicator, name: str) -> None:
        self._comm, self._name = comm, name
        self.id = _FIRST_GROUP_ID + len(_groups)
        self.config = {"name": name, "desc": "default_pg" if name == "0" else "undefined"}
        self.config["ranks"] = str(list(comm.world_ranks))
        self._num_collectives = self._num_messages = 0
        self._last_completed = -1

    def record(
        self, operation: str, inputs: Sequence[Any], outputs: Sequence[Any], peer: int
    ) -> Callable[[bool], None]:
        """Begin an entry. The result ends it, given whether the operation has succeeded."""
        if is_message := operation.startswith(("send", "recv")):
            self._num_messages += 1
            form = "send {}->{}" if operation == "send" else "recv {}<-{}"
            operation = form.format(self._comm.rank, peer)
        else:
            self._num_collectives += 1
        thread, now_ns = threading.current_thread(), time.time_ns()
        entry = {
            "record_id": next(_record_ids),
            "pg_id": self.id,
            "process_group": (self._name, self.config["desc"]),
            "thread_name": thread.name,
            "thread_id": str(thread.ident),
            "collective_seq_id": self._num_collectives,
            "p2p_seq_id": self._num_messages,
            "op_id": self._num_collectives + self._num_messages,
            "profiling_name": f"{_PREFIX}:{operation.removeprefix('sparse_')}",
            **_describe("input", inputs),
            **_describe("output", outputs),
            "state": "started",
            "time_created_ns": now_ns,
            "time_discovered_started_ns": now_ns,
            "time_discovered_completed_ns": None,
            "retired": False,
            "timeout_ms": int(1000 * self._comm.timeout_s),
            "is_p2p": is_message,
            "frames": _caller_frames(),
        }
        _entries().append(entry)
        sequence = self._num_collectives

        def end(has_succeeded: bool) -> None:
            entry["retired"] = True
            if has_succeeded:
                entry.update(state="completed", time_discovered_completed_ns=time.time_ns())
                if not is_message:
                    self._last_completed = max(self._last_completed, sequence)

        return end

    def status(self) -> dict[str, int]:
        return {
            "last_enqueued_collective": self._num_collectives,
            "last_started_collective": self._num_collectives,
            "last_completed_collective": self._last_completed,
        }


def log_for(comm: Communicator, name: str) -> GroupLog | None:
    """None unless the program has asked for the recorder, which puts Python on each call's path."""
    if not _entries().maxlen:
        return None
    _groups.append(GroupLog(comm, name))
    return _groups[-1]


# The arguments of these two have PyTorch's names.


def dump(
    original: Callable[..., bytes],
    includeCollectives: bool | None = None,
    includeStackTraces: bool | None = None,
    onlyActive: bool | None = None,
) -> bytes:
    merged = pickle.loads(original(includeCollectives, includeStackTraces, onlyActive))
    _merge(merged, includeStackTraces is not False, bool(onlyActive), int)
    return pickle.dumps(merged, 2)


def dump_json(
    original: Callable[..., bytes],
    includeCollectives: bool | None = None,
    onlyActive: bool | None = None,
) -> bytes:
    merged = json.loads(original(includeCollectives, onlyActive))
    merged.update({key: merged.get(key) or {} for key in ("pg_config", "pg_status")})
    if includeCollectives is not False:
        merged.setdefault("entries", [])
    _merge(merged, False, bool(onlyActive), str)
    for entry in merged.get("entries", ()):
        entry["time_discovered_completed_ns"] = entry["time_discovered_completed_ns"] or 0
    return json.dumps(merged).encode()


def _merge(merged: dict[str, Any], has_frames: bool, only_active: bool, number: type) -> None:
    for group in _groups:
        merged["pg_config"][group.config["name"]] = group.config
        status = {key: number(value) for key, value in group.status().items()}
        merged["pg_status"][str(group.id)] = status
    if "entries" in merged:
        merged["entries"] += [
            {key: value for key, value in entry.items() if has_frames or key != "frames"}
            for entry in _entries().copy()
            if not (only_active and entry["state"] == "completed")
        ]
        merged["entries"].sort(key=lambda entry: entry["time_created_ns"])


@cache
def _entries() -> deque[dict[str, Any]]:
    size = Settings.from_environment().flight_recorder_size.strip()
    return deque(maxlen=min(int(size), sys.maxsize) if size.isdecimal() else 0)


def _describe(side: str, tensors: Sequence[Any]) -> dict[str, Any]:
    """A list counts as one flat tensor, which is what torchfrtrace compares."""
    sizes = [list(tensor.shape) for tensor in tensors]
    if len(tensors) > 1:
        sizes = [[sum(tensor.numel() for tensor in tensors)]]
    dtypes = [tensor.type().rpartition(".")[2].removesuffix("Tensor") for tensor in tensors[:1]]
    return {f"{side}_sizes": sizes, f"{side}_dtypes": dtypes}


def _caller_frames() -> list[dict[str, Any]]:
    """Innermost first, and without those of this package."""
    return [
        {"name": frame.f_code.co_name, "filename": frame.f_code.co_filename, "line": line}
        for frame, line in traceback.walk_stack(sys._getframe())  # noqa: SLF001  (it is public)
        if frame.f_globals.get("__package__") != __package__
    ]
