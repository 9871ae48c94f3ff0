"""Orders a graph's steps, and replays them on their streams.

A step names the *resources* that it reads and writes: storages, events, communication and the
generator. It waits for the steps of other streams with which it has a conflict. So the result is
always that of running the steps one after another.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

import hixl
from collectives.torch.extension import load_extension
from hixl.base.fork import after_fork

DEFAULT_STREAM = "default"


class _Step(NamedTuple):
    stream: str
    function: Callable[[], object] | None
    calls: range  # the indexes of its native calls, if it has no function
    after: set[int]  # steps of other streams


class Schedule:
    def __init__(self) -> None:
        sources = sorted(Path(__file__).parent.glob("*.?pp"))
        self.native_calls = load_extension("hixl_graph_calls", sources).Calls()
        self._steps: list[_Step] = []
        self._writer: dict[Hashable, int] = {}
        self._readers: dict[Hashable, dict[str, int]] = defaultdict(dict)  # the last of each stream

    def add(
        self,
        stream: str,
        work: int | Callable[[], object],
        reads: Collection[Hashable],
        writes: Collection[Hashable],
    ) -> None:
        """`work` is a function, or the index of one of `native_calls`."""
        index = len(self._steps)
        conflicts = {self._writer[each] for each in (*reads, *writes) if each in self._writer}
        for resource in reads:
            self._readers[resource][stream] = index
        for resource in writes:
            conflicts.update(self._readers.pop(resource, {}).values())
            self._writer[resource] = index
        after = {each for each in conflicts - {index} if self._steps[each].stream != stream}
        if callable(work):
            function = partial(_run_plainly, work, torch.npu.current_device())
            self._steps.append(_Step(stream, function, range(0), after))
        else:
            self._steps.append(_Step(stream, None, range(work, work + 1), after))

    def finish(self) -> Callable[[], object]:
        """Return the function that replays the steps, and has finished them when it returns."""
        awaited = {index for step in self._steps for index in step.after}
        merged: dict[int, _Step] = {}  # by the index of the last step in each
        for index, step in enumerate(self._steps):
            if index and index - 1 not in awaited and _continues(merged[index - 1], step):
                first = merged.pop(index - 1)
                step = first._replace(calls=range(first.calls.start, step.calls.stop))
            merged[index] = step
        functions = {index: self._as_function(step) for index, step in merged.items()}
        if len({step.stream for step in merged.values()}) <= 1:
            return partial(_run_in_order, list(functions.values()))

        streams = {step.stream: _stream_named(step.stream) for step in merged.values()}
        events = {index: hixl.Event() for index in awaited}

        def replay() -> None:
            for index, step in merged.items():
                stream = streams[step.stream]
                for earlier in step.after:
                    stream.wait(events[earlier])
                stream.call(functions[index])
                if index in events:
                    stream.record(events[index])
            _synchronize(streams.values())

        return replay

    def _as_function(self, step: _Step) -> Callable[[], object]:
        if step.function is None:
            return partial(self.native_calls.run, step.calls.start, step.calls.stop)
        return step.function


def _continues(first: _Step, second: _Step) -> bool:
    are_native = first.function is None and second.function is None
    return are_native and first.stream == second.stream and not second.after


def _run_in_order(functions: list[Callable[[], object]]) -> None:
    for function in functions:
        function()


def _run_plainly(function: Callable[[], object], device: int) -> None:
    """Each thread has its own current device, so this sets the one of the capture."""
    with torch.inference_mode(), torch._C._DisableAutocast(), torch.npu.device(device):
        function()


def _synchronize(streams: Collection[hixl.Stream]) -> None:
    """Wait for all streams. Those that waited for a failed one fail too, so raise the cause."""
    errors: list[Exception] = []
    for stream in streams:
        try:
            stream.synchronize()
        except Exception as error:
            errors.append(error)
    if errors:
        raise min(errors, key=lambda error: isinstance(error, hixl.AbortedError))


@cache
def _stream_named(_: str) -> hixl.Stream:
    return hixl.Stream()


after_fork(_stream_named.cache_clear)
