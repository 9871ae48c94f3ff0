"""Describe Python stacks: those of PyTorch's Flight Recorder, and those that hixl samples."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath

from collectives.diagnosis.calls import Call, some_ranks
from collectives.diagnosis.findings import Finding
from collectives.diagnosis.timeline import Timeline
from hixl.base.phrases import count, plain
from hixl.trace.records import Frame

_MAX_STACKS, _MAX_FRAMES = 6, 4  # that are shown
_NOT_THE_PROGRAM = re.compile(
    r"(^|/)(torch|torch_npu|numpy|zmq)/|/python3[.\d]*t?/(?!(site|dist)-packages/)|^<frozen "
    r"|\.(c|cc|cpp|h|so)$|^\?*$"
)


def call_site(call: Call) -> str:
    """Such as "`step` (train.py:40)". Empty if no stack was recorded."""
    return describe_site(call.stack)


def group_stacks(stacks: Mapping[int, tuple[Frame, ...]]) -> list[str]:
    """Return a line for each distinct stack, with its ranks. The rarest stack comes first."""
    ranks: dict[tuple[Frame, ...], list[int]] = defaultdict(list)
    for rank, stack in stacks.items():
        if stack:
            ranks[tuple(program_frames(stack)) or stack].append(rank)
    ordered = sorted(ranks, key=lambda stack: (len(ranks[stack]), min(ranks[stack])))
    lines = [
        f"the stack of {some_ranks(ranks[stack])}: {describe_stack(stack)}"
        for stack in ordered[:_MAX_STACKS]
    ]
    if (more := len(ordered) - _MAX_STACKS) > 0:
        lines.append(f"the other ranks have {count(more, 'other stack')}")
    return lines


def with_call_site(finding: Finding, timeline: Timeline) -> Finding:
    """For a late rank, add where it makes the call that it is latest for."""
    if finding.rank is None or not (progress := timeline.progress.get(finding.rank)):
        return finding
    trace = timeline.traces[finding.rank]
    latest = range(len(trace.operations))[::-1][: len(progress.stacks)]
    for index in sorted(latest, key=lambda each: -trace.lateness_s[each]):
        call = Call(trace.dump, trace.operations[index], progress)
        if trace.lateness_s[index] > 0 and (site := call_site(call)):
            return replace(finding, summary=f"{finding.summary} The late call is made in {site}.")
    return finding


def program_frames(stack: tuple[Frame, ...]) -> list[Frame]:
    """Leave out the frames of Python itself, of native code, and of libraries such as PyTorch."""
    return [frame for frame in stack if not _NOT_THE_PROGRAM.search(frame.file)]


def describe_site(stack: tuple[Frame, ...]) -> str:
    return describe_stack(stack, 1)


def describe_stack(stack: tuple[Frame, ...], most: int = _MAX_FRAMES) -> str:
    """Name the program's innermost frames or, if there are none, the other frames."""
    return ", called from ".join(
        f"`{plain(frame.function, 80)}` ({plain(PurePath(frame.file).name, 80)}:{frame.line})"
        for frame in (program_frames(stack) or stack)[:most]
    )
