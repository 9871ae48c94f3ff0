"""The requests that readers and ranks send to a publisher, and hosts to each other."""

from typing import NamedTuple

from hixl import rpc
from hixl.weights.chunks import Encoded

SERVICE = "weights"
MAX_CHUNKS = 16  # in one reply
MAX_LOCATED_CHUNKS = 256
MAX_REASON_LENGTH = 1000


class InUse(NamedTuple):
    version: int
    stamp: int


class GetLatest(rpc.Request[bytes]):
    """Asks for the heading of the latest version. It is empty if that is the known one.

    If `version` is an older one that the publisher still has, the reply is that one's heading.
    """

    name: str
    known: InUse  # both are 0 if the reader has none
    version: int | None


class WaitForNewer(rpc.Request[None]):
    """It is answered when the latest version has a higher stamp."""

    stamp: int


class Locate(rpc.Request[list[str]]):
    """Asks rank 0 which reader serves each chunk. An empty address stands for the publisher."""

    stamp: int
    base_stamp: int  # 0 without a base
    start: int
    stop: int
    address: str  # where the sender will serve these chunks to others


class GetChunks(rpc.Request[list[Encoded]]):
    stamp: int
    base_stamp: int  # 0 for whole chunks
    start: int
    stop: int


class EndPull(rpc.Message):
    """The sender has what it needs of this version."""

    stamp: int


class GetDraft(rpc.Request[rpc.WithFds]):
    """A rank asks the first rank of its host for the memory of the version that they write."""

    stamp: int


class Acknowledge(rpc.Request[None]):
    name: str
    reader: str
    version: InUse
    refusal: str | None  # why the reader does not use the version


class ReaderState(NamedTuple):
    in_use: InUse | None = None
    refused: InUse | None = None  # since the last acknowledgement
    reason: str = ""


class Changes(NamedTuple):
    readers: dict[str, ReaderState]
    serial: int  # the `after` of the next request
    has_more: bool
    earlier_versions: list[int]  # the numbers of an earlier publisher's versions that readers had


class ListReaders(rpc.Request[Changes]):
    """Asks for the readers that have changed. Each change has a serial number, counted from 1."""

    after: int


class WaitForChange(rpc.Request[None]):
    """It is answered when `ListReaders` has a change with a higher serial number."""

    after: int
