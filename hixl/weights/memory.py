"""The writable side of a version's memory."""

import fcntl
import os

from hixl.base import host
from hixl.base.segment import Segment
from hixl.base.units import format_bytes
from hixl.errors import DeviceMemoryError
from hixl.weights.holders import Offer


class Draft:
    """Memory to write a version into. Several processes share it, so no device counts it."""

    def __init__(self, nbytes: int) -> None:
        if nbytes > (free := host.available_bytes()):
            message = f"the weights need {format_bytes(nbytes)}; the host has {format_bytes(free)}"
            raise DeviceMemoryError(message, nbytes, free)
        self._segment = Segment.create(nbytes, "weights")
        self.bytes = self._segment.view(nbytes)

    def reserve(self, offset: int, nbytes: int) -> None:
        """Before writing there. The offset must begin a page."""
        self._segment.reserve(offset, nbytes)
        self._segment.mapping.populate(offset, nbytes)

    def offer(self) -> Offer:
        """From here on, the contents must stay as they are until `is_unused`."""
        fd = self._segment.reopen(writable=False)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH)
        except OSError:
            os.close(fd)
            raise
        return Offer(fd)

    def is_unused(self) -> bool:
        """Once no process has the offered descriptor or a mapping of it, none can get one."""
        try:
            fcntl.flock(self._segment.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._segment.fd, fcntl.LOCK_UN)
        return True
