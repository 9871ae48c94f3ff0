"""Keeps an NPU storage's memory allocated for the processes that it is sent to."""

import threading
import weakref
from typing import Any

import torch

from collectives.npu.torch_npu.runtime import host
from collectives.npu.torch_npu.views import as_cpu
from hixl.errors import UsageError
from hixl.memory.buffer import block_of
from hixl.memory.device import current_exporter
from hixl.memory.exporter import Grant
from hixl.memory.protocol import CODEC, Handle

_of_storage: weakref.WeakKeyDictionary[Any, "_Export"] = weakref.WeakKeyDictionary()
_unopened: set["_Export"] = set()
_lock = threading.RLock()


def export(storage: torch.UntypedStorage) -> bytes:
    """A writable handle for `hixl.open_buffer`, of the storage's bytes.

    The memory stays allocated while the storage exists, while another process has it open, and
    until the handle has been opened once for each call of this function.
    """
    known = _of_storage.get(storage)
    if known is None or known.extent != (storage.data_ptr(), storage.nbytes()):  # or it was resized
        known = _of_storage[storage] = _Export(storage)
    return known.give_handle()


class _Export:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.extent = address, nbytes = storage.data_ptr(), storage.nbytes()
        if (found := host.find_chunk(address)) is None:
            raise UsageError(
                "only the process that allocated an NPU tensor can send it; send a clone instead"
            )
        chunk, offset = found
        whole = block_of(chunk).grant(writable=True)
        self._grant = Grant(whole.segment, True, whole.offset + offset, nbytes)
        tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._memory = as_cpu(tensor)  # it holds the memory, and not the storage
        self._num_unopened = 0

        exporter, open_once = current_exporter(), weakref.WeakMethod(self._open)
        token = exporter.grant(lambda: (method := open_once()) and method())
        weakref.finalize(self, exporter.revoke, token).atexit = False
        self._handle = CODEC.encode_with_checksum(
            Handle(exporter.address(), token, "uint8", (nbytes,))
        )

    def give_handle(self) -> bytes:
        with _lock:
            self._num_unopened += 1
            _unopened.add(self)
        return self._handle

    def _open(self) -> Grant:
        """Runs on the exporter's thread. The importer's pin keeps this object alive."""
        with _lock:
            self._num_unopened = max(0, self._num_unopened - 1)
            if not self._num_unopened:
                _unopened.discard(self)
        return self._grant._replace(pin=self)
