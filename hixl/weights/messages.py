"""The requests that readers and ranks send to a publisher, and hosts to each other."""

from typing import NamedTuple

from hixl import rpc
from hixl.weights.chunks import Encoded

SERVICE = "weights"
MAX_CHUNKS = 16  # in one reply
MAX_LOCATED_CHUNKS = 256


class GetLatest(rpc.Request[bytes]):
    """Asks for the heading of the latest version. It is empty if that is the known one."""

    name: str
    known_stamp: int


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


class InUse(NamedTuple):
    version: int
    stamp: int


class Acknowledge(rpc.Request[None]):
    name: str
    reader: str
    in_use: InUse


class ListReaders(rpc.Request[dict[str, InUse]]):
    pass
