"""Traces of PyTorch's profiler. With NCCL the time is in kernels; with Gloo, in annotations."""

import re
from bisect import bisect
from collections import defaultdict
from typing import Any

import numpy as np

from collectives.diagnosis.sources.files import File
from collectives.diagnosis.sources.foreign import Scribe, kind_of, timeline_of
from collectives.diagnosis.timeline import Timeline, runs
from hixl.base.arrays import Array
from hixl.errors import UsageError
from hixl.trace.dumps import Dump
from hixl.trace.records import Kind

SOURCE = "profiler trace"

_KERNEL = re.compile(r"[nr]ccl\w*?Kernel_([A-Za-z]+)")
_ANNOTATION = re.compile(r"(?:gloo|hccl|mpi|ucc|xccl|hixl):(\w+)")
_STEP = re.compile(r"ProfilerStep#(\d{1,9})$")


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and "traceEvents" in document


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
        raise UsageError("it is a profiler's trace, but holds no collective")
    scribe = Scribe(
        about["rank"] if "rank" in about else file.rank_in_path(), about.get("world_size", 0)
    )
    for span, match in found:
        args, start_us = span.get("args", {}), float(span["ts"])
        name = str(args.get("Collective name", match[1]))
        # Old traces name no group, but each has its stream, and all_to_all is a SendRecv there.
        kind = Kind.COLLECTIVE if name == "SendRecv" else kind_of(name)
        group = args.get("Process Group Name", f"stream {span.get('tid')}" if kernels else "world")
        arrival_ns, at = base_ns + round(1e3 * start_us), bisect(steps, (start_us, 1 << 31))
        scribe.add(
            *(name, arrival_ns, arrival_ns + round(1e3 * float(span["dur"]))),
            kind=kind,
            group=scribe.group(str(group)) if kind is Kind.COLLECTIVE else -1,
            step=steps[at - 1][1] if at else -1,
            size=hash(str(args.get("In msg nelems", args.get("Input Dims")))),
        )
    return scribe.finish(file.is_cut_short)


def join(dumps: list[Dump]) -> Timeline:
    """Operations are numbered in their order. Where a rank lacks some, by when they end."""
    timeline = timeline_of(SOURCE, dumps, shows_stalls=False)
    groups: dict[str, list[tuple[Array, Array]]] = defaultdict(list)
    for dump in timeline.dumps.values():
        for at in runs(dump.operations["group"]):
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
