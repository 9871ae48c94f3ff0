"""The entries of `Operations.batch`."""

from typing import Any, NamedTuple


class Send(NamedTuple):
    """One send in a `batch`.

    Attributes:
        array: The data to send.
        peer: The rank that receives it.
        tag: Only a receive with the same tag matches.
    """

    array: Any
    peer: int
    tag: int = 0


class Recv(NamedTuple):
    """One receive in a `batch`.

    Attributes:
        array: Receives the message, which must have the same element count and dtype.
        peer: The rank that sends it.
        tag: Only a send with the same tag matches.
    """

    array: Any
    peer: int
    tag: int = 0
