"""The versions that a publisher keeps on one host. The first rank of each host has them."""

import math
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass

from hixl import rpc
from hixl.base.clock import wait_in_steps
from hixl.base.locks import new_lock
from hixl.base.segment import Segment
from hixl.errors import StaleHandleError, UsageError
from hixl.transport.addresses import Address
from hixl.weights import holders
from hixl.weights.directory import Directory
from hixl.weights.manifest import Manifest
from hixl.weights.memory import Draft
from hixl.weights.messages import SERVICE, GetDraft
from hixl.weights.server import ChunkServer, Served

PULL_GRACE_S = 10.0  # a replaced version is dropped after an unfinished pull is idle for this long
SWEEP_S = 0.5


@dataclass
class _Version:
    draft: Draft
    stamp: int
    served: Served | None  # None once other hosts can no longer pull it
    offer: holders.Offer | None = None
    retired_at: float = math.inf


class Versions:
    """A version is started, written by the host's ranks, and then committed or abandoned."""

    def __init__(self, name: str, listen: Address | None, spare_s: float) -> None:
        if (claim := holders.claim(name, "publisher")) is None:
            raise UsageError(f"the weights {name!r} already have a publisher on this host")
        self._spare_s, self._server = spare_s, ChunkServer()
        self._directory = Directory(name, self._server)
        self._next: _Version | None = None
        self._current: _Version | None = None
        self._retired: list[_Version] = []
        self._lock, self._closed = new_lock(), threading.Event()
        with ExitStack() as stack:
            stack.callback(claim.close)
            local = rpc.Endpoint(SERVICE, {**self._directory.handlers, GetDraft: self._get_draft})
            stack.enter_context(local).listen_unix(claim)
            self.address = ""
            if listen is not None:
                handlers = {**self._directory.handlers, **self._server.handlers}
                remote = rpc.Endpoint(SERVICE, handlers)
                stack.enter_context(remote).listen_tcp(listen)
                self.address = str(remote.address)
            threading.Thread(target=self._keep_sweeping, name="hixl-publisher", daemon=True).start()
            self._endpoints = stack.pop_all()

    def start(self, manifest: Manifest, host: int) -> None:
        """Find memory for the next version."""
        form = manifest.heading(), manifest.num_chunks, manifest.chunks_of(host)
        with self._lock:
            self._sweep(keeps_base=False)
            spare = next((old for old in self._retired if _is_free(old)), None)
            self._retired = [old for old in self._retired if old is not spare]
        if spare and spare.draft.fits(*form):
            (draft := spare.draft).reset(form[0])
        else:
            del spare  # frees a spare of the wrong size before the allocation
            draft = Draft(*form)
        # Served at once, since a reader may ask as soon as rank 0 commits. None knows it earlier.
        self._next = _Version(draft, manifest.stamp, self._server.serve(draft.share()))

    def memory(self, stamp: int) -> Segment:
        """The memory of the version that has been started."""
        if (new := self._next) is None or new.stamp != stamp:
            raise StaleHandleError("the version has been abandoned")
        return new.draft.segment

    def commit(self) -> None:
        """Make the next version the latest."""
        new = self._next
        assert new is not None and new.served is not None
        new.offer = holders.Offer(new.served.copy)
        self._directory.announce(new.served)
        with self._lock:
            old, self._current, self._next = self._current, new, None
            if old is not None and old.offer is not None:
                old.offer.close()
                old.offer, old.retired_at = None, time.monotonic()
                self._retired.append(old)
            self._sweep()

    def latest_manifest(self) -> Manifest:
        assert self._current is not None and self._current.served is not None
        return self._current.served.copy.manifest

    def abandon(self) -> None:
        """Drop an unfinished version. A late rank may still write to it, so it is never reused."""
        self._next = None

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._current is not None and self._current.offer is not None:
                self._current.offer.close()
            self._current, self._retired = None, []
        self._directory.announce(None)
        self._endpoints.close()

    def _get_draft(self, rank: rpc.Connection, request: GetDraft) -> rpc.WithFds:
        memory = self.memory(request.stamp)
        return rpc.WithFds([memory.reopen(writable=True)])

    def _sweep(self, keeps_base: bool = True) -> None:
        """Drop replaced versions, unless they are recent or needed. Keep at most one unused spare.

        If a host has pulled the previous version, it is the base for the changes of the latest.
        """
        now, kept, has_spare = time.monotonic(), [], False
        for old in self._retired:
            if old.served is not None and not old.served.is_pulled(PULL_GRACE_S):
                is_base = keeps_base and old is self._retired[-1] and old.served.was_pulled
                old.served = old.served if is_base else None
            is_free, is_recent = _is_free(old), now < old.retired_at + self._spare_s
            is_spare = is_recent or not keeps_base
            if old.served is not None or (is_spare and not (is_free and has_spare)):
                kept.append(old)
                has_spare |= is_free
        self._retired = kept

    def _keep_sweeping(self) -> None:
        while not wait_in_steps(self._closed.wait, SWEEP_S):
            with self._lock:
                self._sweep()


def _is_free(old: _Version) -> bool:
    return old.served is None and old.draft.is_unused()
