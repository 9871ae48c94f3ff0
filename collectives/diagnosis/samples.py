"""Read the samples in hixl's dumps: where a rank's threads were, and what they were doing."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from collectives.diagnosis.recorded_stacks import describe_site, describe_stack, program_frames
from hixl.base.arrays import Array
from hixl.base.phrases import count
from hixl.trace.dumps import Dump
from hixl.trace.records import Frame, State

_MAX_THREADS = 4  # distinct stacks that are shown
_MIN_SHARE_BUSY = 1 / 3  # of the main thread's waits, during which another thread runs
_DATA_LOADER = re.compile(r"/(torch/utils/data|torchdata|webdataset)/")
_WAITS_FOR_THREAD = re.compile(r"/(threading|queue)\.py$")
_BY_STATE = {
    State.RUNNING: ("computing", "computing"),
    State.WAITING: ("waiting", "waiting"),
    State.IN_IO: ("io_wait", "waiting for I/O"),
    State.COLLECTING: ("garbage_collection", "collecting garbage"),
}


class Activity(NamedTuple):
    """What a thread was doing."""

    cause: str  # as in `Finding`
    doing: str  # such as "waiting for I/O"
    stack: tuple[Frame, ...]

    def __str__(self) -> str:
        return f"{self.doing} in {site}" if (site := describe_site(self.stack)) else self.doing


def main_samples(dump: Dump) -> Array:
    return dump.samples[dump.samples["is_main"] != 0]


def stack_of(dump: Dump, numbers: Array) -> tuple[Frame, ...]:
    """Look up a sample's `stack`."""
    return tuple(
        Frame(dump.symbols[function], dump.symbols[file], line)
        for function, file, line in dump.frames[numbers[numbers > 0] - 1].tolist()
    )


def count_activities(dump: Dump, samples: Array) -> Counter[Activity]:
    found: Counter[Activity] = Counter()
    rows = np.column_stack([samples["state"], samples["stack"]])
    for row, number in zip(*np.unique(rows, axis=0, return_counts=True), strict=True):
        (cause, doing), stack = _BY_STATE[row[0]], stack_of(dump, row[1:])
        if row[0] != State.COLLECTING and any(_DATA_LOADER.search(each.file) for each in stack):
            cause = "data_loader"
        found[Activity(cause, doing, stack)] += int(number)
    return found


def function_of(activity: Activity) -> list[tuple[str, str]]:
    """Return the name and file of the program's innermost function, if the stack has one."""
    return [frame[:2] for frame in program_frames(activity.stack)[:1]]


def most_common(activities: Counter[Activity]) -> Activity:
    """Choose a cause, then a function of the program, and then a stack in that function."""
    for key in (lambda x: x.cause, function_of):
        totals: Counter[str] = Counter()
        for each, number in activities.items():
            totals[str(key(each))] += number
        best = totals.most_common(1)[0][0]
        activities = Counter({x: n for x, n in activities.items() if str(key(x)) == best})
    return activities.most_common(1)[0][0]


def behind_the_gil(dump: Dump, samples: Array, activity: Activity) -> Activity:
    """If the main thread waits while another thread runs, return what that thread does."""
    if activity.cause != "waiting" or any(
        _WAITS_FOR_THREAD.search(frame.file) for frame in activity.stack[:1]
    ):
        return activity
    waits = samples[samples["state"] == State.WAITING]
    others = _other_samples(dump, waits)
    others = others[others["state"] == State.RUNNING]
    busy = Counter(
        {x: n for x, n in count_activities(dump, others).items() if program_frames(x.stack)}
    )
    if not busy or busy.total() < _MIN_SHARE_BUSY * len(waits):
        return activity
    return Activity("other_thread", "waiting while another thread runs", most_common(busy).stack)


def describe_other_threads(dump: Dump, samples: Array) -> list[str]:
    """Give the latest stack of each thread that was sampled together with these samples."""
    latest = {each["thread"]: each["stack"] for each in _other_samples(dump, samples)}
    stacks = (stack_of(dump, each) for each in latest.values())
    texts = Counter(describe_stack(each) for each in stacks if program_frames(each))
    return [
        f"{count(number, 'other thread')} of rank {dump.process.rank}: {text}"
        for text, number in list(texts.items())[:_MAX_THREADS]
    ]


def _other_samples(dump: Dump, samples: Array) -> Array:
    every = dump.samples
    return every[(every["is_main"] == 0) & np.isin(every["time"], samples["time"])]
