"""`Publisher`: writes each version in private, and shows it to readers only when complete."""

import math
import os
import threading
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hixl.base.arrays import Array, as_array, as_dtype
from hixl.base.clock import running_part_s, wait_in_steps
from hixl.base.closable import Closable
from hixl.base.locks import new_lock, refuse_reentry, signal_safe
from hixl.base.segment import PAGE, round_up
from hixl.engine.engine import Engine, last_served
from hixl.engine.messages import as_name
from hixl.engine.region import Region
from hixl.errors import UsageError
from hixl.streams.stream import plan_copy
from hixl.weights import holders
from hixl.weights.checkpoint import find_tensors
from hixl.weights.manifest import POINTERS, Manifest, Pointer, Source
from hixl.weights.memory import Draft

PULL_GRACE_S = 10.0  # a replaced version is dropped after no host has read it for this long
SWEEP_S = 0.5


@dataclass
class _Version:
    draft: Draft
    offer: holders.Offer
    region: Region | None = None  # for other hosts
    pointer: Region | None = None
    retired_at: float = math.inf


class Publisher(Closable):
    """Publishes versions of a named set of tensors in shared memory. All methods are thread-safe.

    Args:
        name: What readers pass to `attach`: 1 to 256 printable characters. A name has only one
            publisher on a host.
        listen: A `HOST:PORT` from which other hosts can pull the weights. Port 0 means any free
            port. By default, only this host can attach.
        spare_s: How many seconds the memory of a replaced version is kept for reuse. Refilling
            memory is much faster than filling new memory.

    Attributes:
        name: The name of the weights.
        version: The number of the latest version. At first it is that of the newest version that
            readers still hold from an earlier publisher, or 0.
        address: The `HOST:PORT` for the `source` of `attach`, or None without `listen`.

    Raises:
        UsageError: The name already has a publisher on this host, or `listen` cannot be used.
    """

    def __init__(self, name: str, *, listen: str | None = None, spare_s: float = 10.0) -> None:
        self.name, self._spare_s, self._pid = as_name(name), float(spare_s), os.getpid()
        if (claim := holders.claim(name, "publisher")) is None:
            raise UsageError(f"the weights {name!r} already have a publisher on this host")
        try:
            self.version, self._stamp = _latest_on_this_host(name)
            self._engine = None if listen is None else Engine(listen=listen)
        except BaseException:
            claim.close()
            raise
        self.address = self._engine and self._engine.address
        self._claim = claim
        self._current: _Version | None = None
        self._retired: list[_Version] = []
        self._lock, self._closed = new_lock(), threading.Event()
        threading.Thread(target=self._keep_sweeping, name="hixl-publisher", daemon=True).start()

    def __repr__(self) -> str:
        return f"<hixl.weights.Publisher of {self.name!r}, at version {self.version}>"

    def publish(self, weights: Any, *, version: int | None = None) -> int:
        """Copy tensors into a new version. If this fails, the previous version stays the latest.

        Args:
            weights: A `torch.nn.Module`; a mapping of names to arrays, CPU tensors or device
                buffers; or one or more paths of safetensors files, index files or folders.
            version: The number of the new version. It must be higher than `self.version`, except
                in this publisher's first call. The default is `self.version + 1`.

        Returns:
            The number of the new version.

        Raises:
            UsageError: A tensor, a file or `version` is invalid, or the publisher is closed.
            DeviceMemoryError: The host has too little free memory.
        """
        if os.getpid() != self._pid:
            raise UsageError("this publisher belongs to the parent process")
        refuse_reentry(self._lock, "a publisher")
        sources = _as_sources(weights)
        with self._lock:
            if self._closed.is_set():
                raise UsageError("the publisher is closed")
            version = self._next_version(version)
            stamp = max(time.time_ns(), self._stamp + 1)
            draft = self._write(Manifest.lay_out(self.name, version, stamp, sources), sources)
            previous, self._current = self._current, self._announce(draft)
            self.version, self._stamp = version, stamp
            if previous is not None:
                self._retire(previous)
            self._sweep()
        return version

    @signal_safe
    def close(self) -> None:
        """Stop publishing. Idempotent. A version stays attachable while any reader holds it."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closed.set()
            if self._current is not None:
                self._current.offer.close()
            self._current, self._retired = None, []
        if self._engine is not None:
            self._engine.close()
        self._claim.close()

    def _next_version(self, wanted: int | None) -> int:
        if wanted is None:
            return self.version + 1
        lowest = self.version + 1 if self._current else 0  # a restarted trainer may go back
        if not isinstance(wanted, int | np.integer) or not lowest <= wanted < 2**63:
            raise UsageError(f"version must be an integer of at least {lowest}, not {wanted!r}")
        return int(wanted)

    def _write(self, manifest: Manifest, sources: list[Source]) -> Draft:
        heading = manifest.heading()
        nbytes = round_up(len(heading) + manifest.nbytes, PAGE)
        self._sweep()
        spare = next((old for old in self._retired if self._is_free(old)), None)
        self._retired = [old for old in self._retired if old is not spare]
        draft = spare.draft if spare and spare.draft.bytes.nbytes == nbytes else None
        del spare  # frees a spare of the wrong size before the allocation
        if draft is None:
            draft = Draft(nbytes)
            draft.reserve(0, nbytes)

        draft.bytes[: len(heading)] = np.frombuffer(heading, np.uint8)
        targets = manifest.views(draft.bytes, len(heading))
        for source in {source.identity: source for source in sources}.values():
            source.fill(targets[source.name])
        return draft

    def _announce(self, draft: Draft) -> _Version:
        new = _Version(draft, draft.offer())
        try:
            if self._engine is not None:
                new.region = self._engine.register(draft.bytes, writable=False)
                pointer = Pointer(new.offer.manifest.stamp, new.region.descriptor)
                new.pointer = self._engine.register(POINTERS.encode(pointer), name=self.name)
        except BaseException:
            new.offer.close()
            raise
        return new

    def _retire(self, old: _Version) -> None:
        old.offer.close()
        if old.pointer is not None:
            old.pointer.close()
        old.retired_at = time.monotonic()
        self._retired.append(old)

    def _seconds_since_pull(self, region: Region) -> float:
        assert self._engine is not None
        return running_part_s(time.monotonic() - last_served(self._engine, region))

    def _sweep(self) -> None:
        """Drop replaced versions, unless being pulled or recent. Keep at most one unused spare."""
        now, kept, has_spare = time.monotonic(), [], False
        for old in self._retired:
            if old.region is not None and self._seconds_since_pull(old.region) > PULL_GRACE_S:
                old.region.close()
                old.region = None
            is_free, is_recent = self._is_free(old), now < old.retired_at + self._spare_s
            if old.region is not None or (is_recent and not (is_free and has_spare)):
                kept.append(old)
                has_spare |= is_free
        self._retired = kept

    @staticmethod
    def _is_free(old: _Version) -> bool:
        return old.region is None and old.draft.is_unused()

    def _keep_sweeping(self) -> None:
        while not wait_in_steps(self._closed.wait, SWEEP_S):
            with self._lock:
                self._sweep()


def _latest_on_this_host(name: str) -> tuple[int, int]:
    """The number and the stamp of the newest version that remains from an earlier publisher."""
    key = holders.key_of(name)
    for holder in (each for each in holders.scan() if each.key == key):
        if manifest := holders.describe(holder):
            return manifest.version, manifest.stamp
    return 0, 0


def latest_manifest(publisher: Publisher) -> Manifest:
    """The manifest of the version that `publisher` has published last."""
    current = publisher._current  # noqa: SLF001
    assert current is not None
    return current.offer.manifest


def _as_sources(weights: Any) -> list[Source]:
    if hasattr(weights, "state_dict"):
        weights = getattr(weights, "_orig_mod", weights).state_dict()  # unwraps torch.compile
    elif isinstance(weights, Generator):  # as from named_parameters()
        weights = dict(weights)
    paths = weights if isinstance(weights, list | tuple) else [weights]
    if isinstance(weights, Mapping):
        sources = [_from_array(name, value) for name, value in weights.items()]
    elif all(isinstance(path, str | os.PathLike) for path in paths):
        sources = find_tensors([Path(path) for path in paths])
    else:
        kind = type(weights).__name__
        raise UsageError(f"weights are a module, a mapping of arrays or a path, not {kind}")
    if not sources:
        raise UsageError("there is no tensor to publish")
    for source in sources:
        if not isinstance(source.name, str) or not source.name.isprintable():
            raise UsageError(f"a tensor's name is printable text, unlike {source.name!r}")
    return sources


def _from_array(name: str, value: Any) -> Source:
    try:
        array = as_array(np.asarray(value) if isinstance(value, np.generic) else value)
        if as_dtype(array.dtype).fields:
            raise UsageError("a structured dtype cannot be published")
    except UsageError as error:
        raise UsageError(f"tensor {name!r}: {error}") from None

    def fill(target: Array) -> None:
        plan_copy(target, array)()

    identity = array.ctypes.data, array.dtype, array.shape, array.strides
    return Source(name, array.dtype, array.shape, fill, identity)
