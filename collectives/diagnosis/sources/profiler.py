"""Read traces of PyTorch's profiler. NCCL times come from kernels, Gloo's from annotations."""

import re
from bisect import bisect
from collections import defaultdict
from typing import Any

import numpy as np

from collectives.diagnosis.sources import kineto_text
from collectives.diagnosis.sources.builder import DumpBuilder, kind_of, timeline_of
from collectives.diagnosis.sources.files import File
from collectives.diagnosis.timeline import Timeline, indices_by_key
from hixl.base.arrays import Array
from hixl.errors import UsageError
from hixl.trace.dumps import Dump
from hixl.trace.records import Kind

SOURCE = "profiler trace"

_KERNEL = re.compile(r"[nr]ccl\w*?Kernel_([A-Za-z]+)")
_ANNOTATION = re.compile(r"(?:gloo|hccl|mpi|ucc|xccl|hixl):(\w+)")
_STEP = re.compile(r"ProfilerStep#(\d{1,9})$")
_USEFUL = re.compile("|".join(each.pattern for each in (_KERNEL, _ANNOTATION, _STEP)))


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and "traceEvents" in document


def mend(file: File) -> None:
    """If the file is a trace but is not valid JSON, give it a document of its useful events."""
    if file.is_pickle or '"traceEvents"' not in file.start:
        return
    try:
        file.document  # noqa: B018
    except UsageError:
        document, is_whole = kineto_text.recover(file.text, _USEFUL)
        if not document["traceEvents"]:
            raise
        file.document = document
        file.is_cut_short |= not is_whole


def read(file: File) -> Dump:
    document, about = file.document, file.document.get("distributedInfo", {})
    base_ns = int(document.get("baseTimeNanoseconds", 0))
    spans = [
        e
        for e in document["traceEvents"]
        if e.get("ph") == "X" and {"name", "ts", "dur"} <= e.keys()
    ]
    steps = sorted(
        (float(span["ts"]), int(match[1]))
        for span in spans
        if (match := _STEP.match(span["name"])) and span.get("cat") != "gpu_user_annotation"
    )
    kernels = [(span, match) for span in spans if (match := _KERNEL.match(span["name"]))]
    found = kernels or [
        (span, match)
        for span in spans
        if (match := _ANNOTATION.match(span["name"])) and span.get("cat") != "gpu_user_annotation"
    ]
    if not found:
        raise UsageError("this profiler trace contains no collective")
    builder = DumpBuilder(
        about["rank"] if "rank" in about else file.rank_in_path(), about.get("world_size", 0)
    )
    for span, match in found:
        args, start_us = span.get("args", {}), float(span["ts"])
        name = str(args.get("Collective name", match[1]))
        # Old traces have no group names, but each group has its own stream. They record all_to_all
        # as SendRecv.
        kind = Kind.COLLECTIVE if name == "SendRecv" else kind_of(name)
        group = args.get("Process Group Name", f"stream {span.get('tid')}" if kernels else "world")
        arrival_ns, at = base_ns + round(1e3 * start_us), bisect(steps, (start_us, 1 << 31))
        builder.add(
            *(name, arrival_ns, arrival_ns + round(1e3 * float(span["dur"]))),
            kind=kind,
            group=builder.group(str(group)) if kind is Kind.COLLECTIVE else -1,
            step=steps[at - 1][1] if at else -1,
            size=hash(str(args.get("In msg nelems", args.get("Input Dims")))),
        )
    return builder.finish(file.is_cut_short)


def join(dumps: list[Dump]) -> Timeline:
    """Join the traces, and number each group's operations in order.

    If a rank has fewer operations than the others, match them by the nearest end time.
    """
    timeline = timeline_of(SOURCE, dumps, can_show_hangs=False)
    groups: dict[str, list[tuple[Array, Array]]] = defaultdict(list)
    for dump in timeline.dumps.values():
        for at in indices_by_key(dump.operations["group"]):
            if (group := dump.operations["group"][at[0]]) >= 0:
                groups[dump.groups[group].name].append((dump.operations, at))
    for members in groups.values():
        fullest = max((operations["end"][at] for operations, at in members), key=len)
        for operations, at in members:
            is_whole = len(at) == len(fullest)
            numbers = np.arange(len(at)) if is_whole else _nearest(fullest, operations["end"][at])
            operations["sequence"][at] = numbers
    return timeline


def _nearest(times: Array, wanted: Array) -> Array:
    order = np.argsort(times)
    midpoints = times[order][:-1] + np.diff(times[order]) // 2
    return order[np.searchsorted(midpoints, wanted)]
