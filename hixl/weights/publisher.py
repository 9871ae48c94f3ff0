"""`Publisher`: writes each version in private, and shows it to readers only when complete."""

import os
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from hixl.base.closable import Closable
from hixl.base.locks import new_lock, refuse_reentry, signal_safe
from hixl.engine.messages import as_name
from hixl.errors import UsageError
from hixl.weights.acknowledgements import Readers
from hixl.weights.manifest import Manifest
from hixl.weights.ranks import Ranks
from hixl.weights.sources import as_sources
from hixl.weights.writer import Writer


class Publisher(Closable):
    """Publishes versions of a named set of tensors in shared memory. All methods are thread-safe.

    Args:
        name: What readers pass to `attach`: 1 to 256 printable characters. A name has only one
            publisher on a host.
        listen: A `HOST:PORT` from which other hosts can pull the weights. Port 0 means any free
            port. By default, only this host can attach. In a group, only rank 0's value counts,
            and it is required if the ranks are on several hosts.
        spare_s: How many seconds the memory of a replaced version is kept for reuse. Refilling
            memory is much faster than filling new memory.
        group: For a sharded model, a PyTorch process group of any backend, or a communicator.
            Each of its ranks must create the publisher, and make the same calls of `publish`.
        pool: A client of the KV pool that the readers use. Values whose `version` is that of
            replaced weights are removed from it by `wait_for_readers`.

    Attributes:
        name: The name of the weights.
        version: The number of the latest version. At first it is that of the newest version that
            readers still hold from an earlier publisher, or 0.
        address: The `HOST:PORT` for the `source` of `attach`, or None without `listen`.

    Raises:
        UsageError: The name already has a publisher on this host, or `listen` cannot be used.
        PeerLostError: A rank of the group has closed its publisher or died. All later calls of
            `publish` fail too.
        WaitTimeoutError: A rank of the group did not make the same call within `HIXL_TIMEOUT`.
            All later calls of `publish` fail too.
    """

    def __init__(
        self,
        name: str,
        *,
        listen: str | None = None,
        spare_s: float = 10.0,
        group: Any = None,
        pool: Any = None,
    ) -> None:
        self.name, self._pid = as_name(name), os.getpid()
        if pool is not None and not hasattr(pool, "invalidate"):
            raise UsageError(f"pool must be a client of a KV pool, not {type(pool).__name__}")
        with ExitStack() as stack:
            ranks = Ranks(self.name, group, listen)
            stack.callback(ranks.close)
            self._writer = Writer(self.name, ranks, listen, float(spare_s))
            stack.callback(self._writer.close)
            self._resources = stack.pop_all()
        self.version, self.address = self._writer.latest.version, self._writer.address or None
        self._readers: Readers | None = Readers(self.name, self.address, pool, self.version)
        self._lock = new_lock()

    def __repr__(self) -> str:
        return f"<hixl.weights.Publisher of {self.name!r}, at version {self.version}>"

    def publish(self, weights: Any, *, version: int | None = None, dtype: Any = None) -> int:
        """Copy tensors into a new version. If this fails, the previous version stays the latest.

        In a group, each rank passes its own shards. The version appears when all have written
        theirs, and an error on one rank is raised on all.

        Args:
            weights: A `torch.nn.Module`; a mapping of names to arrays, CPU tensors, DTensors,
                `Slice`s or device buffers; or one or more paths of safetensors files, index files
                or folders.
            version: The number of the new version. It must be higher than `self.version`, except
                in this publisher's first call. The default is `self.version + 1`.
            dtype: Floating-point tensors of 16 bits or more are published in this dtype. By
                default each keeps its own.

        Returns:
            The number of the new version.

        Raises:
            UsageError: A tensor, a file or `version` is invalid, a part of a tensor is on no rank,
                or the publisher is closed.
            MismatchError: The ranks disagree about `version`, or about a tensor.
            DeviceMemoryError: The host has too little free memory.
        """
        self._open_readers()  # also before the lock, which a forked child may inherit locked
        refuse_reentry(self._lock, "a publisher")
        with self._lock:
            readers = self._open_readers()
            self._writer.write(lambda: as_sources(weights, dtype), version, readers.clear_version)
            readers.add_version(self._writer.latest)
            self.version = self._writer.latest.version
            return self.version

    def readers(self) -> dict[str, int]:
        """List the readers that have called `Weights.acknowledge`, including any that ended since.

        Returns:
            The version that each reader has acknowledged last, by the reader's name.

        Raises:
            UsageError: The publisher is closed.
        """
        return self._open_readers().versions()

    def wait_for_readers(
        self,
        readers: Collection[str] | int,
        *,
        version: int | None = None,
        timeout_s: float | None = None,
    ) -> None:
        """Wait until readers run on a version, and then remove older versions' KV from the `pool`.

        In a group, any rank may call this by itself.

        Args:
            readers: The names that the readers pass to `Weights.acknowledge`, or how many readers
                to wait for.
            version: A version of this publisher. A later one counts too. The default is the latest.
                For a number below this publisher's first, the call returns at once.
            timeout_s: The longest time to wait, in seconds. The default is `HIXL_TIMEOUT`.

        Raises:
            WaitTimeoutError: Some readers lag. The message gives their names and versions.
            MismatchError: A reader that lags has called `Weights.refuse`. The message says why.
            UsageError: An argument is invalid, or the publisher is closed.
        """
        self._open_readers().wait(readers, self.version if version is None else version, timeout_s)

    @signal_safe
    def close(self) -> None:
        """Stop publishing. Idempotent. A version stays attachable while any reader holds it."""
        if os.getpid() == self._pid:
            with self._lock:
                self._readers, resources = None, self._resources.pop_all()
            resources.close()  # under a lock, an endpoint would close in the background

    def _open_readers(self) -> Readers:
        if os.getpid() != self._pid:
            raise UsageError("this publisher belongs to the parent process")
        if (readers := self._readers) is None:
            raise UsageError("the publisher is closed")
        return readers


def latest_manifest(publisher: Publisher) -> Manifest:
    """The manifest of the version that `publisher` has published last."""
    return publisher._writer.latest_manifest()  # noqa: SLF001
