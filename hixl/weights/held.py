"""A reader's hold on a version: its mappings, and the chunks that it has needed."""

import mmap
import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hixl.base.arrays import Array, memory_at
from hixl.base.settings import Settings
from hixl.weights import holders
from hixl.weights.blocks import Tensor, chunks_of, published_tensors
from hixl.weights.link import Link, link_to
from hixl.weights.memory import Copy, Drafts
from hixl.weights.pull import OnProgress, pull
from hixl.weights.server import Served


class Options(NamedTuple):
    """The arguments of `attach`, which also apply to newer versions."""

    name: str
    source: str  # empty to search only this host
    on_progress: OnProgress | None
    is_lazy: bool
    drafts: Drafts | None = None  # None unless memory is reused


class Hold:
    """Keeps a version in memory while this object or any of its mappings is referenced."""

    def __init__(self, copy: Copy, options: Options) -> None:
        self.manifest, self._copy, self._options = copy.manifest, copy, options
        self.needed: set[range] = set()
        self._link: Link | None = None
        self._served: Served | None = None
        if options.source:  # keeps the connection for the next version
            self.link()

    def offer(self) -> None:
        """Let other processes of this host attach the version."""
        weakref.finalize(self, holders.Offer(self._copy).withdraw).atexit = False

    def link(self) -> Link:
        if self._link is None or self._link.is_closed:
            source = self._options.source or self.manifest.hosts[0].address
            self._link = link_to(self.manifest.name, source)
        return self._link

    def fetch(self, chunks: Iterable[range], timeout_s: float | None = None) -> None:
        """Get those of the chunks that are not on this host yet."""
        self.needed.update(chunks := list(chunks))
        if not (self._copy.has(self._copy.chunks) or all(map(self._copy.has, chunks))):
            link = self.link()
            self._served = link.server.serve(self._copy)
            timeout_s = timeout_s or Settings.from_environment().timeout_s
            pull(link, self._served, chunks, self._options.on_progress, timeout_s)

    def view(self) -> Array:
        """View the version's tensors, as read-only bytes."""
        tensors = self._copy.tensors()
        return memory_at(tensors.ctypes.data, tensors.size, writable=False, owner=self)

    def map(self, access: int) -> Array:
        """Map the version's tensors again, as bytes. Unlike `view`, this gets no huge pages."""
        memory = _Memory(self._copy.fd, 0, access=access)
        memory.hold = self
        return np.frombuffer(memory, np.uint8)[self._copy.start :]

    def fetch_tensor(self, name: str) -> None:
        if self._options.is_lazy:
            self.fetch(chunks_of(self._tensors[name].blocks, self.manifest.num_chunks))

    def fetch_all(self, timeout_s: float | None = None) -> None:
        self.fetch([self._copy.chunks], timeout_s)

    def join_pieces(self, name: str, data: Array) -> Array:
        """Copy a tensor that is stored in pieces into one array."""
        tensor = self._tensors[name]
        array = np.empty(tensor.shape, tensor.blocks[0].dtype)
        tensor.copy_to(array, data)
        return array

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return published_tensors(self.manifest)


class _Memory(mmap.mmap):
    hold: Hold
