"""Read the logs of NCCL's Inspector plugin: one file of JSON objects for each process.

An object holds an operation's duration on the device, and its rank within its communicator. It has
no global rank. Its only time is that of the write, unless `NCCL_INSPECTOR_DUMP_VERBOSE` is 1.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from collectives.diagnosis.sources.builder import DumpBuilder, kind_of, timeline_of
from collectives.diagnosis.sources.files import File, IrrelevantFileError
from collectives.diagnosis.timeline import Timeline
from hixl.errors import UsageError
from hixl.trace.records import MAX_RANKS, Kind

SOURCE = "NCCL Inspector log"

_SPACE = re.compile(r"\s*")
_SAME_WRITE_US = 100  # objects that are closer than this were written together


class _Operation(NamedTuple):
    ended_by_us: int
    duration_us: int
    communicator: str  # empty for a send or receive
    name: str
    number: int  # NCCL counts each kind of collective by itself
    nbytes: int


class _Log(NamedTuple):
    process: tuple[str, int]  # the host and the pid
    world: tuple[int, str, int]  # the size and id of the largest communicator, and the rank in it
    operations: list[_Operation]
    is_cut_short: bool


def recognises(file: File) -> bool:
    return '"inspector_output_format_version"' in file.start


def read(file: File) -> _Log:
    operations, communicators = [], dict[tuple[int, str], int]()
    for each in _objects(file):
        header, about = each["header"], each["metadata"]
        communicators[int(header["n_ranks"]), str(header["id"])] = int(header["rank"])
        for kind in {"coll", "p2p"} & {key.removesuffix("_perf") for key in each}:
            fields = each[f"{kind}_perf"]
            kernels = fields.get("event_trace_ts", {}).get("kernel_events", ())
            end_us = max((int(kernel["kernel_stop_ts"]) for kernel in kernels), default=0)
            operation = _Operation(
                end_us or int(about["dump_timestamp_us"]),
                round(float(fields[f"{kind}_exec_time_us"])),
                str(header["id"]) if kind == "coll" else "",
                str(fields[kind]),
                int(fields[f"{kind}_sn"]),
                int(fields[f"{kind}_msg_size_bytes"]),
            )
            if not (0 <= operation.duration_us < 1 << 36 and 0 <= operation.ended_by_us < 1 << 51):
                raise OverflowError
            operations.append(operation)
    if not operations:
        raise IrrelevantFileError("this NCCL Inspector log contains no operation")
    size, name = min(communicators, key=lambda each: (-each[0], each[1]))
    if not 0 <= communicators[size, name] < size <= MAX_RANKS:
        raise OverflowError
    operations.sort(key=lambda each: each.ended_by_us)
    process = str(about["hostname"]), int(about["pid"])
    return _Log(process, (size, name, communicators[size, name]), operations, file.is_cut_short)


def join(logs: list[_Log]) -> Timeline:
    size = max(log.world[0] for log in logs)
    has_world = all(log.world[0] == size for log in logs) and (
        len({log.world[1] for log in logs}) == 1 or len({log.world[2] for log in logs}) == len(logs)
    )
    logs.sort(key=lambda log: log.process)
    sequences, dumps = _sequences(logs), []
    for index, log in enumerate(logs):
        builder = DumpBuilder(log.world[2], size) if has_world else DumpBuilder(index)
        for each, start_us in zip(log.operations, _starts_us(log.operations), strict=True):
            builder.add(
                *(each.name, 1000 * start_us, 1000 * (start_us + each.duration_us)),
                kind=Kind.COLLECTIVE if each.communicator else kind_of(each.name) or Kind.SEND,
                group=builder.group(each.communicator) if each.communicator else -1,
                sequence=sequences[each.communicator].get((each.name, each.number), -1),
                size=each.nbytes,
            )
        dumps.append(dump := builder.finish(log.is_cut_short))
        dump.process = dump.process._replace(server_id=log.process[0])
    timeline = timeline_of(SOURCE, dumps, can_show_hangs=False)
    if not has_world:
        timeline.notes.append(
            "no communicator in the NCCL Inspector logs has all processes, so the ranks are "
            "numbered by host name and then by pid"
        )
    return timeline


def _objects(file: File) -> Iterator[Any]:
    text, decoder, at = file.text.rstrip(), json.JSONDecoder(), 0
    while at < len(text):
        try:
            value, at = decoder.raw_decode(text, _SPACE.match(text, at).end())  # type: ignore[union-attr]
        except RecursionError:
            raise UsageError("the file nests too deeply") from None
        except json.JSONDecodeError as error:
            if text.find("\n", error.pos) >= 0:
                raise UsageError(f"the file is not valid JSON: {error}") from None
            file.is_cut_short = True  # the process is still writing, or was killed
            return
        yield value


def _sequences(logs: list[_Log]) -> dict[str, dict[tuple[str, int], int]]:
    """Number all collectives of each communicator, in the order of its fullest log."""
    found: dict[str, dict[tuple[str, int], int]] = defaultdict(dict)
    for log in logs:
        own: dict[str, dict[tuple[str, int], int]] = defaultdict(dict)
        for each in log.operations:
            if each.communicator:
                numbers = own[each.communicator]
                numbers.setdefault((each.name, each.number), len(numbers) + 1)
        found |= {name: max(found[name], each, key=len) for name, each in own.items()}
    return found


def _starts_us(operations: list[_Operation]) -> Iterator[int]:
    """Estimate the starts. Operations that were written together share the idle time equally."""
    writes = [[operations[0]]]
    for each in operations[1:]:
        gap_us = each.ended_by_us - writes[-1][-1].ended_by_us
        if gap_us < max(_SAME_WRITE_US, each.duration_us):
            writes[-1].append(each)
        else:
            writes.append([each])
    now_us = None
    for write in writes:
        latest_us = write[-1].ended_by_us - sum(each.duration_us for each in write)
        now_us = max(latest_us, 0) if now_us is None else now_us
        idle_us = max(latest_us - now_us, 0) // len(write)
        for each in write:
            yield now_us + idle_us
            now_us += idle_us + each.duration_us
