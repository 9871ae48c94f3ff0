"""Keeps an NPU storage's memory allocated for the processes that it is sent to."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from collectives.npu.torch_npu.runtime import host
from collectives.npu.torch_npu.views import bytes_of
from hixl.errors import UsageError
from hixl.memory.buffer import block_of
from hixl.memory.device import current_exporter
from hixl.memory.exporter import Grant
from hixl.memory.protocol import CODEC, Handle

_of_storage: weakref.WeakKeyDictionary[Any, "_Export"] = weakref.WeakKeyDictionary()


def export(storage: torch.UntypedStorage) -> tuple[bytes, bytes]:
    """Two writable handles for `hixl.open_buffer`, of the storage's bytes.

    The first is valid while the storage has that memory, or another process has it open. The second
    can be opened only once, and keeps the memory allocated until then.
    """
    known = _of_storage.get(storage)
    if known is None or known.extent != _extent(storage):  # or it was resized
        known = _of_storage[storage] = _Export(storage)
    exporter, grant = current_exporter(), known.grant()

    def open_once() -> Grant | None:
        exporter.revoke(token)
        return grant

    token = exporter.grant(open_once)
    return known.handle(known.token), known.handle(token)


@dataclass
class _Pin:
    """Keeps the memory allocated, and its lasting handle valid."""

    export: "_Export"
    memory: torch.Tensor


class _Export:
    """A storage at one address and size. Only its grants keep the memory allocated."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self.extent = weakref.ref(storage), _extent(storage)
        self._pin: Callable[[], _Pin | None] = lambda: None
        exporter, reopen = current_exporter(), weakref.WeakMethod(self.grant)
        self.token = exporter.grant(lambda: (method := reopen()) and method())
        weakref.finalize(self, exporter.revoke, self.token).atexit = False

    def handle(self, token: int) -> bytes:
        address = current_exporter().address()
        return CODEC.encode_with_checksum(Handle(address, token, "uint8", (self.extent[1],)))

    def grant(self) -> Grant | None:
        """Returns None if the memory has been freed. It also runs on the exporter's thread."""
        if (pin := self._pin()) is None:
            if (storage := self._storage()) is None:
                return None
            pin = _Pin(self, bytes_of(storage))
            if _extent(pin.memory.untyped_storage()) != self.extent:
                return None
            self._pin = weakref.ref(pin)
        address, nbytes = self.extent
        if (found := host.find_chunk(address)) is None:
            raise UsageError(
                "only the process that allocated an NPU tensor can send it; send a clone instead"
            )
        chunk, offset = found
        whole = block_of(chunk).grant(writable=True)
        return Grant(whole.segment, True, whole.offset + offset, nbytes, pin)


def _extent(storage: torch.UntypedStorage) -> tuple[int, int]:
    return storage.data_ptr(), storage.nbytes()
