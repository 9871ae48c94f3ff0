"""The base classes of messages, and the frames that carry them.

A frame is the MessagePack array `[kind, serial, body]`. For a message, `kind` is the name of its
class. The lower-case kinds below belong to the RPC layer itself. A request has a serial number,
which its reply repeats; a notification has serial 0.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Generic, TypeVar, get_args

import msgspec

from hixl.base import codec
from hixl.errors import HixlError

Reply = TypeVar("Reply")
Frame = tuple[str, int, msgspec.Raw]

REPLY = "reply"  # the body is the handler's result
ERROR = "error"  # the body is an error's class name and text
CANCEL = "cancel"  # the caller no longer wants the reply
PING, PONG = "ping", "pong"
HELLO = "hello"  # the first frame over ZeroMQ; the body is the format version and a token
CLOSE = "close"  # the last frame over ZeroMQ; the body is like that of ERROR

_MAX_ERROR_LENGTH = 10_000


class Message(msgspec.Struct, array_like=True):
    """A message with typed fields, which are checked on arrival. This base gets no reply."""


class Request(Message, Generic[Reply]):
    """A message that gets a reply. `class Count(Request[int])` is answered with an `int`."""


class WithFds(Message):
    """A message or reply that carries file descriptors. Only Unix sockets can send it.

    Sending it closes the sender's descriptors. The receiver owns new ones, and must close them.
    """

    fds: Sequence[int]


@cache
def reply_type(request_type: type) -> Any:
    bases = request_type.__orig_bases__  # type: ignore[attr-defined]
    return next(get_args(base)[0] for base in bases if get_args(base))


def fds_of(body: object) -> Sequence[int]:
    return body.fds if isinstance(body, WithFds) else ()


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


def decode_body(body: msgspec.Raw, kind: Any, fds: Sequence[int]) -> Any:
    """Return the value, with the received `fds` if it is a `WithFds`. Any others are closed."""
    try:
        value = codec.decode(body, kind)
        if isinstance(value, WithFds):
            if len(fds) != len(value.fds):  # the kernel drops those that a process has no room for
                raise HixlError("this process has too many open files")
            value, fds = msgspec.structs.replace(value, fds=fds), ()
        return value
    finally:
        close_all(fds)


def encode_error(error: BaseException) -> tuple[str, str]:
    is_ours = isinstance(error, HixlError)
    text = str(error) if is_ours else f"the request failed: {type(error).__name__}: {error}"
    printable = text[:_MAX_ERROR_LENGTH].encode(errors="replace").decode()
    return type(error).__name__ if is_ours else HixlError.__name__, printable


def decode_error(body: msgspec.Raw) -> HixlError:
    """Return the error with its own class if this process has loaded that, else a `HixlError`."""
    name, text = codec.decode(body, tuple[str, str])
    for kind in _with_subclasses(HixlError):
        if kind.__name__ == name:
            with suppress(TypeError):  # its constructor takes more than a text
                return kind(text)
    return HixlError(text)


def _with_subclasses(base: type[HixlError]) -> Iterator[type[HixlError]]:
    yield base
    for subclass in base.__subclasses__():
        yield from _with_subclasses(subclass)
