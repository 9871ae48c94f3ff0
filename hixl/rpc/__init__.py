"""Requests and replies between processes, over Unix or ZeroMQ sockets. See `docs/rpc.md`.

This package is internal, so it has no list of public names.
"""

from hixl.rpc.blocking import BlockingConnection
from hixl.rpc.connection import Blocking, Connection, Handler, Handlers, SilenceError
from hixl.rpc.endpoint import Endpoint, InUseError
from hixl.rpc.messages import Message, Request, WithFds
from hixl.rpc.reactor import Timer, current_reactor
