"""`Region`: memory of this process that peers may read and write until it is closed."""

import os
from collections.abc import Callable
from typing import Any

from hixl.base.closable import Closable
from hixl.base.settings import parse_seconds
from hixl.engine.messages import Descriptor
from hixl.engine.registration import Registration
from hixl.errors import UsageError


class Region(Closable):
    """Registered memory. Get one from `Engine.register`.

    Attributes:
        descriptor: Bytes that a peer passes to `Engine.open`. Whoever has them can read the
            region, and can write it if it is `writable`.
        nbytes: The size of the region, in bytes.
        writable: Whether peers may write the region.
    """

    def __init__(
        self,
        registration: Registration,
        engine: Descriptor,
        timeout_s: float,
        on_closed: Callable[["Region"], None],
    ) -> None:
        self.nbytes = registration.description.nbytes
        self.writable = registration.description.writable
        self.descriptor = engine._replace(token=registration.token).encode()
        self._registration = registration
        self._local_window = registration.window  # native/engine/bind_transfer.cpp reads this
        self._timeout_s, self._on_closed, self._pid = timeout_s, on_closed, os.getpid()

    def __repr__(self) -> str:
        access = "writable" if self.writable else "read-only"
        state = access if self._registration.gate.is_open() else "closed"
        return f"<hixl.Region of {self.nbytes} bytes, {state}>"

    def close(self, timeout_s: float | None = None) -> None:
        """Deregister the memory. After this returns, no transfer writes to it. Idempotent.

        Args:
            timeout_s: How long to wait for peers that are in the middle of a write, in seconds.
                The default is the engine's timeout.

        Raises:
            WaitTimeoutError: A peer is stalled in a write. New transfers are refused, but the
                memory is not safe to reuse until another call of `close` succeeds.
        """
        timeout_s = self._timeout_s if timeout_s is None else parse_seconds(timeout_s)
        if os.getpid() != self._pid:
            return
        self._registration.stop_access()
        self._registration.wait_for_writers(timeout_s)
        self._local_window = None
        self._on_closed(self)

    def __reduce__(self) -> Any:
        raise UsageError("a region cannot be pickled; send its descriptor, and call Engine.open")


def registration_of(region: Region) -> Registration:
    """Get the region's internal state."""
    return region._registration  # noqa: SLF001


def stop_access(region: Region) -> None:
    """Refuse new transfers, without waiting for running ones. `close` must still be called."""
    registration_of(region).stop_access()
