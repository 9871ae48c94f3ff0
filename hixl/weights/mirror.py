"""Fetches a version from another host. One process pulls it and shares it with its host."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from hixl.base.units import KiB, MiB, format_bytes
from hixl.engine.engine import Engine
from hixl.engine.peer import RemoteRegion
from hixl.errors import HixlError, PeerLostError, StaleHandleError, WaitTimeoutError
from hixl.weights import holders
from hixl.weights.manifest import POINTERS, Pointer
from hixl.weights.memory import Draft

OnProgress: TypeAlias = Callable[[int, int], object]  # gets the bytes done and the total bytes

_PIECE_BYTES = 32 * MiB
_PIECE_S = 5.0  # the shortest timeout for one piece, so that a slow pull can finish


class Mirror:
    def __init__(self, name: str, source: str, on_progress: OnProgress | None) -> None:
        self._name, self._source = name, source
        self._on_progress = on_progress or self._show_progress
        self.obstacle = ""  # why the latest `find` returned None
        # The publisher keeps an old version while it is being pulled, but sees only ZeroMQ reads.
        self._engine = Engine(transport="zmq")

    def find(self, known_stamp: int, timeout_s: float) -> holders.Offer | None:
        """Fetch the source's version. Returns None if it is the known one, or is unavailable."""
        try:
            peer = self._engine.connect(self._source, timeout_s=timeout_s)
            try:
                remote = peer.open(self._name, timeout_s=timeout_s)
            except StaleHandleError:
                raise StaleHandleError(f"{self._source} publishes no such weights") from None
            with remote:
                text = bytearray(min(remote.nbytes, KiB))
                self._engine.read(text, 0, remote, 0, len(text), timeout_s=timeout_s).wait()
            pointer: Pointer = POINTERS.decode(bytes(text))
            self.obstacle = f"{self._source} has published nothing newer"
            return None if pointer.stamp == known_stamp else self._obtain(pointer, timeout_s)
        except (PeerLostError, StaleHandleError, WaitTimeoutError) as error:
            self.obstacle = str(error)
            return None

    def close(self) -> None:
        self._engine.close()

    def _obtain(self, pointer: Pointer, timeout_s: float) -> holders.Offer | None:
        claim = holders.claim(self._name, f"pulling-{pointer.stamp}")
        try:  # claim first, so that no process finishes its pull between the search and ours
            with suppress(TimeoutError):
                fd = holders.obtain(self._name, range(pointer.stamp, pointer.stamp + 1))
                if fd is not None:
                    return holders.Offer(fd)
            if claim is None:
                self.obstacle = "another process of this host is still pulling them"
                return None
            with self._engine.open(pointer.descriptor, timeout_s=timeout_s) as remote:
                return self._pull(remote, pointer.stamp, timeout_s)
        finally:
            if claim is not None:
                claim.close()

    def _pull(self, remote: RemoteRegion, stamp: int, timeout_s: float) -> holders.Offer:
        """Allocate piece by piece, since the publisher drops a version that is unread for long."""
        self._engine.read(bytearray(1), 0, remote, 0, 1, timeout_s=timeout_s).wait()
        draft = Draft(remote.nbytes)
        self._on_progress(0, remote.nbytes)
        timeout_s = max(timeout_s, _PIECE_S)
        for offset in range(0, remote.nbytes, _PIECE_BYTES):
            nbytes = min(_PIECE_BYTES, remote.nbytes - offset)
            draft.reserve(offset, nbytes)
            self._engine.read(
                draft.bytes, offset, remote, offset, nbytes, timeout_s=timeout_s
            ).wait()
            self._on_progress(offset + nbytes, remote.nbytes)
        offer = draft.offer()
        if (offer.manifest.name, offer.manifest.stamp) != (self._name, stamp):
            offer.close()
            raise HixlError(f"{self._source} sent other weights than those it announced")
        return offer

    def _show_progress(self, done: int, total: int) -> None:
        if sys.stderr is not None and sys.stderr.isatty():
            line = f"hixl: pulling {self._name!r}: {done / total:4.0%} of {format_bytes(total)}"
            print(f"\r{line}", end="\n" if done == total else "", file=sys.stderr, flush=True)
