"""Views a caller's tensors as planes, and finds the spans (contiguous ranges) that hold them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hixl.base.arrays import Array, as_array, as_dtype, forbid_resizing, memory_at
from hixl.errors import UsageError
from kvpool.paged.spec import CacheSpec


def axis_lengths(spec: CacheSpec, num_blocks: int) -> dict[str, int]:
    lengths = spec.num_layers, 2, num_blocks, spec.block_size, len(spec.heads), spec.head_size
    return dict(zip("LKBTHD", lengths, strict=True))


def find_planes(spec: CacheSpec, tensors: Any) -> list[Array]:
    """Return the planes by layer, keys before values. Leading axes L and K may be lists."""
    found = dict(_planes(spec, tensors, spec.axes, {"L": 0, "K": 0}))
    planes = [found[key] for key in sorted(found)]
    forms = {
        (p.shape, tuple(s for s, n in zip(p.strides, p.shape, strict=True) if n > 1))
        for p in planes
    }
    if len(forms) > 1:
        raise UsageError("the tensors differ in their number of blocks, or in their strides")
    if min(planes[0].strides) < 0 or (
        spec.head_size > 1 and planes[0].strides[-1] != planes[0].itemsize
    ):
        raise UsageError(f"strides must be positive, and the last axis dense: {planes[0].strides}")
    return planes


def _planes(
    spec: CacheSpec, value: Any, axes: str, chosen: dict[str, int]
) -> Iterator[tuple[tuple[int, int], Array]]:
    if isinstance(value, list | tuple):
        if axes[0] not in "LK" or len(value) != axis_lengths(spec, 0)[axes[0]]:
            raise UsageError(f"a list of {len(value)} does not fit axis {axes[0]} of {spec}")
        for index, item in enumerate(value):
            yield from _planes(spec, item, axes[1:], {**chosen, axes[0]: index})
        return

    array = as_array(value)
    forbid_resizing(value)
    lengths = axis_lengths(spec, array.shape[axes.index("B")] if array.ndim == len(axes) else -1)
    shape = [lengths[axis] for axis in axes]
    if list(array.shape) != shape or array.dtype != as_dtype(spec.dtype) or not array.size:
        expected = str(shape).replace("-1", "blocks")
        raise UsageError(
            f"axes {axes} of this cache are {spec.dtype}{expected}, "
            f"not {array.dtype}{list(array.shape)}"
        )
    if not array.flags.writeable:
        raise UsageError("a cache's tensors must be writable")
    absent = [axis for axis in "LKBTHD" if axis not in axes]
    whole = array[(None,) * len(absent)].transpose([[*absent, *axes].index(a) for a in "LKBTHD"])
    for layer, part in np.ndindex(whole.shape[:2]):
        yield (chosen["L"] + layer, chosen["K"] + part), whole[layer, part]


def find_spans(planes: list[Array]) -> tuple[list[Array], Array, Array]:
    """Return the fewest spans that hold the planes, each plane's span, and its offset there."""
    bounds: list[list[int]] = []
    for start, stop in sorted(map(byte_bounds, planes)):
        if bounds and start <= bounds[-1][1]:
            bounds[-1][1] = max(stop, bounds[-1][1])
        else:
            bounds.append([start, stop])
    starts, addresses = np.array(bounds)[:, 0], np.array([plane.ctypes.data for plane in planes])
    spans = np.searchsorted(starts, addresses, side="right") - 1
    return (
        [memory_at(start, stop - start, owner=planes) for start, stop in bounds],
        spans,
        addresses - starts[spans],
    )
