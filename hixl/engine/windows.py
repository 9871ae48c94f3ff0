"""Windows and gates, through which every transfer reaches memory.

A *window* is a range of memory together with its gate. A *gate* is one word with an "open" bit and
a count of the writers that are inside. `native/engine/transfer.hpp` defines both.
"""

import time
from collections.abc import Callable
from typing import Any

from hixl._native import Gate, Window
from hixl.base.arrays import Array, as_array
from hixl.base.clock import running_s
from hixl.errors import UsageError

DEREGISTERED = "the region is stale: it has been deregistered"
LOCAL_CLOSED = "the local region has been closed"
REMOTE_CLOSED = "the remote region has been closed"


def as_memory(value: Any) -> Array:
    """View `value` as an array that byte offsets can address."""
    array = as_array(value)
    if array.dtype.hasobject:
        raise UsageError("the array holds Python objects, which cannot leave their process")
    if not array.flags.c_contiguous:
        raise UsageError(
            f"offsets need a contiguous array, but this has shape {array.shape} and strides "
            f"{array.strides}; use the array that it is a view of"
        )
    return array


def open_gate() -> Gate:
    """Create an open gate that only this process uses."""
    gate = Gate(bytearray(4))
    gate.open()
    return gate


def window_on(array: Array) -> Window:
    return Window(array.ctypes.data, array.nbytes, array.flags.writeable, open_gate(), array)


def wait_until(is_idle: Callable[[], bool], timeout_s: float) -> bool:
    """Poll until the writers have left a gate. Returns False after the timeout.

    The wait is short: a writer that is inside finishes only its current batch, unless it stalls.
    """
    deadline, pause_s = running_s() + timeout_s, 1e-5
    while not is_idle():
        if running_s() > deadline:
            return False
        pause_s = min(2 * pause_s, 0.02)
        time.sleep(pause_s)
    return True
