"""A service with one handler of each kind. Tests run it in their own process or in another."""

import os
import secrets
import threading
from typing import Any

from hixl import rpc
from hixl.base.work import Promise
from hixl.errors import QueueFullError
from hixl.transport import unix
from hixl.transport.addresses import LOOPBACK, Address


class Echo(rpc.Request[bytes]):
    data: bytes


class Note(rpc.Message):
    number: int


class Append(rpc.Request[list[int]]):
    number: int


class Slow(rpc.Request[str]):
    """Runs on a thread until the service's `release` is set."""


class Later(rpc.Request[int]):
    """Is answered when the test completes the promise."""


class Fail(rpc.Request[Any]):
    how: str


class Pipe(rpc.Request[rpc.WithFds]):
    """The reply has a pipe that holds b"!"."""


class Service:
    def __init__(self, ip=LOOPBACK):
        self.notes, self.promises, self.peers, self.lost = [], [], [], []
        self.began, self.release = threading.Event(), threading.Event()
        handlers = {
            Echo: self.echo,
            Note: lambda _, note: self.notes.append(note.number),
            Append: lambda _, append: self.notes.append(append.number) or self.notes,
            Slow: lambda *_: rpc.Blocking(self.slow),
            Later: lambda *_: self.promises.append(Promise()) or self.promises[-1],
            Fail: self.fail,
            Pipe: self.pipe,
        }
        self.endpoint = rpc.Endpoint("test", handlers, self.on_disconnect)
        unix_address = f"\0hixl-test-{secrets.token_hex(8)}"
        self.endpoint.listen_unix(unix.bind(unix_address))
        self.endpoint.listen_tcp(Address(ip, 0))
        self.at = {
            "unix": unix_address,
            "descriptor": self.endpoint.descriptor,
            "address": str(self.endpoint.address),
        }

    def close(self):
        self.release.set()
        self.endpoint.close()

    def echo(self, peer, echo):
        self.peers.append(peer)
        return echo.data

    def slow(self):
        self.began.set()
        assert self.release.wait(60)
        return "slow"

    def fail(self, peer, fail):
        if fail.how == "on a thread":
            return rpc.Blocking(lambda: 1 / 0)
        if fail.how == "ours":
            raise QueueFullError("the cause")
        return {"exit": lambda: exit(3), "unencodable": object, "bug": lambda: [][0]}[fail.how]()

    def pipe(self, peer, request):
        reading, writing = os.pipe()
        os.write(writing, b"!"), os.close(writing)
        return rpc.WithFds([reading])

    def on_disconnect(self, peer):
        self.lost.append((peer.failure, list(self.notes)))
