"""Requests and replies between processes, over Unix or ZeroMQ sockets. See `docs/rpc.md`.

This is internal to hixl: it is not part of the public interface.
"""

from hixl.rpc.blocking import BlockingConnection
from hixl.rpc.connection import Blocking, Connection, Handlers, SilenceError
from hixl.rpc.endpoint import Endpoint, InUseError
from hixl.rpc.messages import Message, Request, WithFds
from hixl.rpc.reactor import Timer, current_reactor

__all__ = [
    "Blocking",
    "BlockingConnection",
    "Connection",
    "Endpoint",
    "Handlers",
    "InUseError",
    "Message",
    "Request",
    "SilenceError",
    "Timer",
    "WithFds",
    "current_reactor",
]
