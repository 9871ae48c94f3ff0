"""Whether this process is capturing a graph, and the errors of a capture."""

from typing import NoReturn

from hixl.errors import HixlError


class CaptureError(HixlError, RuntimeError):
    """The program does something with a graph that a card would refuse, or get wrong."""


class CaptureState:
    def __init__(self) -> None:
        self.is_active = False
        self.error: CaptureError | None = None  # the first one, which makes the capture invalid

    def refuse(self, what: str, why: str = "makes the host wait for the device") -> NoReturn:
        error = CaptureError(f"{what} {why}, which is not allowed while a graph is being captured")
        self.error = self.error or error
        raise error

    def check_synchronization(self, what: str) -> None:
        if self.is_active:
            self.refuse(what)


capture_state = CaptureState()
