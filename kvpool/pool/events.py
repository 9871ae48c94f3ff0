"""Publishes which blocks a pool stores and evicts, as vLLM publishes its KV events.

A message is a topic, a sequence number of 8 bytes, and a batch in MessagePack. The topic is the
tenant. The tiers only note which keys have changed; a thread compares those with what it has
published, so a value that comes and goes within a moment causes no event.
"""

import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zmq

from hixl.errors import UsageError
from hixl.rpc.zeromq_socket import explain
from hixl.transport.addresses import LOOPBACK, Address
from hixl.transport.headroom import check_spare_fds, start_threads
from hixl.transport.network import Socket, disown_sockets, end_context, new_context
from kvpool.pool.hold import Hold
from kvpool.pool.messages import Describe
from kvpool.pool.tiers import Tiers

_PERIOD_MS = 20
_MAX_CHANGES = 512  # for one batch
_MAX_QUEUED = 100_000  # messages for one subscriber, as in vLLM
_MAX_KEPT_BYTES = 64 << 20  # of the latest messages, for replay
_END_OF_REPLAY = [b"", b"\xff" * 8, b""]


class _Block(NamedTuple):
    tenant: str
    hash: bytes | int
    parent_hash: bytes | int | None = None
    token_ids: bytes = b""
    lora_name: str | None = None


class Events:
    """`where` and `replay` are a port or a `HOST:PORT`. They have no authentication."""

    def __init__(self, tiers: Tiers, where: int | str, replay: int | str | None) -> None:
        self._indexes = {"CPU": tiers.store.index}  # by vLLM's name of the medium
        if tiers.disk is not None:
            self._indexes["STORAGE"] = tiers.disk.index
        self._published: dict[str, dict[bytes, _Block]] = {each: {} for each in self._indexes}
        self._incoming: set[bytes] = set()  # the keys of the puts that are being committed
        self._unsent: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)  # by tenant
        self._changes: deque[bytes | Callable[[], object]] = deque(tiers.keys())
        self._serials, self._kept_bytes = itertools.count(), 0
        self._kept: deque[list[bytes]] = deque()
        self._closed, self._listening = threading.Event(), list[Address]()
        with ExitStack() as stack:
            self._context = new_context()
            stack.callback(end_context, self._context)
            self._publisher = stack.enter_context(self._listen(zmq.PUB, where))
            self._replayer = None
            if replay is not None:
                self._replayer = stack.enter_context(self._listen(zmq.ROUTER, replay))
            thread = threading.Thread(target=self._run, name="hixl-events", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._closed.set)
            self.close = stack.pop_all().close
        self.urls = [f"tcp://{address}" for address in self._listening]
        tiers.on_changed.append(self._changes.extend)

    @contextmanager
    def describing(self, hold: Hold) -> Iterator[None]:
        """While a put commits, its blocks are published with what its client has said of them."""
        parents = [None, *hold.keys]
        blocks = {
            key: _as_block(hold.tenant, key, parent, hold.descriptions.get(key))
            for key, parent in zip(hold.keys, parents, strict=False)
        }
        self._changes.append(partial(self._incoming.update, blocks))
        try:
            yield
        finally:
            self._changes.append(partial(self._finish_put, blocks))

    def disown(self) -> None:
        disown_sockets(self._listening)

    def _listen(self, kind: int, where: int | str) -> Socket:
        text = str(where).removeprefix("tcp://")
        address = Address.resolve(text if ":" in text else f"{LOOPBACK}:{text}")
        start_threads(self._context)
        check_spare_fds(4)
        socket = self._context.socket(kind)
        socket.sndhwm, socket.maxmsgsize, socket.linger = _MAX_QUEUED, 1024, 1000
        socket.ipv6 = address.is_ipv6
        try:
            socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise UsageError(f"cannot publish events at {address}: {explain(error)}") from None
        port = socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        self._listening.append(Address(address.ip, int(port)))
        return socket

    def _run(self) -> None:
        while not self._closed.is_set():
            if self._replayer is None:
                self._closed.wait(_PERIOD_MS / 1000)
            elif self._replayer.poll(_PERIOD_MS):
                self._replay(self._replayer)
            self._publish_changes()
        self._indexes.pop("CPU")  # the memory ends with the pool
        self._changes.extend(self._published["CPU"])
        self._publish_changes()

    def _publish_changes(self) -> None:
        while self._changes:
            for _ in range(min(len(self._changes), _MAX_CHANGES)):
                change = self._changes.popleft()
                if callable(change):
                    change()
                elif change not in self._incoming:
                    self._compare(change, None)
            while self._unsent:
                self._send(*self._unsent.popitem())

    def _finish_put(self, blocks: dict[bytes, _Block]) -> None:
        """The tiers store a chain from its end, but a router needs each block's parent first."""
        self._incoming.difference_update(blocks)
        for key, block in blocks.items():
            self._compare(key, block)

    def _compare(self, key: bytes, block: _Block | None) -> None:
        for published in self._published.values():
            block = published.get(key, block)
        for medium, published in self._published.items():
            index = self._indexes.get(medium)
            entry = index and index.entries.get(key)
            if entry and key not in published:
                block = published[key] = block or _Block(entry.tenant, key)
                self._unsent[block.tenant].append(_stored_event(block, medium))
            elif not entry and (gone := published.pop(key, None)):
                event = {"type": "BlockRemoved", "block_hashes": [gone.hash], "medium": medium}
                self._unsent[gone.tenant].append(event)

    def _send(self, tenant: str, events: list[dict[str, Any]]) -> None:
        payload = msgspec.msgpack.encode([time.time(), events, 0])
        message = [tenant.encode(), next(self._serials).to_bytes(8), payload]
        self._publisher.send_multipart(message)
        if self._replayer is not None:
            self._kept.append(message)
            self._kept_bytes += len(payload)
            while self._kept_bytes > _MAX_KEPT_BYTES or len(self._kept) >= _MAX_QUEUED:
                self._kept_bytes -= len(self._kept.popleft()[-1])

    def _replay(self, replayer: Socket) -> None:
        """A request has the first sequence number that the subscriber lacks."""
        if len(request := replayer.recv_multipart()) == 3:
            route, _, first = request
            for message in self._kept:
                if int.from_bytes(message[1]) >= int.from_bytes(first):
                    replayer.send_multipart([route, b"", *message])
            replayer.send_multipart([route, b"", *_END_OF_REPLAY])


def _as_block(tenant: str, key: bytes, parent: bytes | None, it: Describe | None) -> _Block:
    if it is None:
        return _Block(tenant, key, parent)
    return _Block(tenant, it.hash, it.parent_hash, it.token_ids, it.lora_name)


def _stored_event(block: _Block, medium: str) -> dict[str, Any]:
    token_ids = np.frombuffer(block.token_ids, "<i4").tolist()
    return {
        "type": "BlockStored",
        "block_hashes": [block.hash],
        "parent_block_hash": block.parent_hash,
        "token_ids": token_ids,
        "block_size": len(token_ids),
        "lora_id": None,
        "medium": medium,
        "lora_name": block.lora_name,
    }
