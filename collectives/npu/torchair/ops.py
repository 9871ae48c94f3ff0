"""The stand-in for `torchair.ops`: orders the streams of a graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from collectives.npu.coverage import missing_names

__getattr__ = missing_names("torchair.ops")

_tags: set[str] = set()


class _TaggedEvent(NamedTuple):
    tag: str


def record() -> Tensor:
    """Mark the current end of the current stream, for `wait`."""
    return torch.ops.air.record(device=torch.device("npu"))


def wait(tensors: list[Tensor]) -> None:
    """The current stream continues only when the tensors have been computed or recorded."""
    torch.ops.air.wait(tensors)


def npu_create_tagged_event(tag: str) -> _TaggedEvent:
    if tag in _tags:
        raise ValueError(f"an event with the tag {tag!r} exists already")
    _tags.add(tag)
    return _TaggedEvent(tag)


def npu_tagged_event_record(event: _TaggedEvent) -> None:
    torch.ops.air.tagged_event_record(event.tag)


def npu_tagged_event_wait(event: _TaggedEvent) -> None:
    torch.ops.air.tagged_event_wait(event.tag)


def npu_record_tagged_stream(input: Tensor, tagged_stream: str) -> None:
    """Nothing is left to do: a graph never reuses memory that another stream still needs."""
