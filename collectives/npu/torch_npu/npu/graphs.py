"""`NPUGraph`: a graph that the program captures and replays by hand."""

import itertools
from contextlib import ExitStack
from typing import Any

import torch

from collectives.npu.coverage import missing_names, not_covered
from collectives.npu.graphs.capture import Capture
from collectives.npu.graphs.state import CaptureError, capture_state
from collectives.npu.torch_npu.npu import streams

__getattr__ = missing_names("torch.npu.graphs")

_pool_ids = itertools.count(1)


def is_current_stream_capturing() -> bool:
    return capture_state.is_active


def graph_pool_handle() -> tuple[int, int]:
    """An identifier for a memory pool. Graphs accept one, but each keeps its own memory."""
    return 0, next(_pool_ids)


class NPUGraph:
    def __init__(self) -> None:
        self._capture: Capture | None = None
        self._pool = graph_pool_handle()

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        if self._capture is not None:
            raise CaptureError(
                "this graph has been captured already; call reset(), or use a new one"
            )
        if streams.current_stream() == streams.default_stream():
            raise CaptureError("a graph cannot be captured on the default stream")
        self._capture, self._pool = Capture().__enter__(), pool or self._pool

    def capture_end(self) -> None:
        self.end_capture(None, None, None)

    def end_capture(self, *exception: Any) -> None:
        """With an exception, the capture ends without a graph."""
        if self._capture is None or not capture_state.is_active:
            raise CaptureError("capture_end needs a capture_begin")
        self._capture.__exit__(*exception)

    def replay(self) -> None:
        if capture_state.is_active:
            capture_state.refuse("replay()", "starts another graph")
        if self._capture is None or self._capture.replay is None:
            raise CaptureError("replay needs a capture that has ended without an error")
        held = self._capture.memory.hold_borrowed()
        self._capture.replay()
        del held

    def reset(self) -> None:
        """Free the graph and its memory."""
        self._capture = None

    def pool(self) -> tuple[int, int]:
        return self._pool

    def __getattr__(self, name: str) -> Any:
        missing_names("torch.npu.NPUGraph")(name)


class graph:  # torch_npu's name
    """A context in which the operators on NPU tensors go to `npu_graph`, and do not run."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Any = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        if auto_dispatch_capture:
            raise not_covered("torch.npu.graph with auto_dispatch_capture=True")
        self._graph, self._pool = npu_graph, pool
        self._on_stream = streams.stream(stream or streams.Stream())

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._on_stream)
            self._graph.capture_begin(self._pool)
            stack.push(self._graph.end_capture)
            self._exits = stack.pop_all()

    def __exit__(self, *exception: Any) -> None:
        self._exits.__exit__(*exception)
