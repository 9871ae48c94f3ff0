"""The HTTP server of a cluster, and how it ends."""

import asyncio
import math
import socket
from types import FrameType
from typing import Any

import uvicorn

from hixl.base.clock import running_s
from hixl.errors import HixlError
from kvpool.serving.cluster import Cluster

_POLL_S = 0.05
_FLUSH_S = 3.0  # for clients to read their last events


class Server(uvicorn.Server):
    """After SIGTERM or SIGINT it accepts no connection, and lets running requests finish.

    After `drain_s`, or a second signal, those that are left end with an error.

    Attributes:
        failure: Why it has ended by itself, if it has.
    """

    def __init__(self, app: Any, cluster: Cluster, drain_s: float) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", lifespan="off"))
        self._cluster, self._drain_s, self._ends_at = cluster, drain_s, math.inf
        self.failure: HixlError | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._ends_at = 0 if self.should_exit else running_s() + self._drain_s
        self.should_exit = False  # or uvicorn would drop all connections at a second Ctrl-C
        super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        if failure := self._cluster.failure:
            self.failure, self._ends_at, self.should_exit = failure, 0, True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        while not draining.done() and running_s() < self._ends_at:
            await asyncio.wait([draining], timeout=_POLL_S)
        if not draining.done():
            await asyncio.to_thread(self._cluster.router.close)
            await asyncio.wait([draining], timeout=_FLUSH_S)
            for connection in list(self.server_state.connections):  # these clients do not read
                connection.transport.abort()
        await draining
