"""`Buffer`: an array in the device memory of this process or of another."""

import os
import weakref
from typing import Any

import numpy as np

from hixl import _native
from hixl.base.arrays import Array, DType, RawMemory, Viewable, portable_name, to_dlpack
from hixl.base.closable import Closable
from hixl.base.segment import Segment
from hixl.errors import UsageError
from hixl.memory.exporter import Exporter, Grant
from hixl.memory.protocol import CODEC, Handle

_DLPACK_CPU = 1


class Block(RawMemory):
    """A range of a mapping. Every view refers to the block, so it lives while any view does.

    `segment` is set only for this process's own memory. Only such a block can be exported.
    """

    def __init__(
        self,
        mapping: _native.Mapping,
        offset: int,
        nbytes: int,
        writable: bool,
        segment: Segment | None = None,
    ) -> None:
        self.mapping, self.offset, self.nbytes, self.segment = mapping, offset, nbytes, segment
        super().__init__(mapping.address + offset, nbytes, writable, owner=mapping)

    def grant(self, writable: bool) -> Grant:
        """Describe the block for the exporter. A process that opens it keeps it alive."""
        assert self.segment is not None
        return Grant(self.segment, writable, self.offset, self.nbytes, self)


class Buffer(Viewable, Closable):
    """An array in device memory. NumPy and PyTorch view it without a copy.

    Get one from a `Device` or from `open_buffer`. Its memory is reused when the buffer is closed or
    unreferenced, no view of it remains, and every process that opened it has closed it or died.

    Attributes:
        shape: The length of each axis.
        dtype: The NumPy dtype of the elements.
        nbytes: The size, in bytes.
        writable: False if the buffer was opened from a read-only handle.
    """

    def __init__(
        self, block: Block, shape: tuple[int, ...], dtype: DType, exporter: Exporter | None = None
    ) -> None:
        self.shape, self.dtype = shape, dtype
        array: Array = np.ndarray(shape, dtype, np.asarray(block))
        self.nbytes: int = array.nbytes
        self.writable: bool = array.flags.writeable
        self._block: Block | None = block
        self._array: Array | None = array  # native/collectives/operand.cpp reads this too
        self._exporter, self._pid = exporter, os.getpid()
        self._exports: dict[bool, tuple[bytes, weakref.finalize[..., Any]]] = {}

    def __repr__(self) -> str:
        state = "closed" if self._array is None else "writable" if self.writable else "read-only"
        return f"<hixl.Buffer {self.dtype}{list(self.shape)}, {state}>"

    def numpy(self) -> Array:
        """View the buffer as a NumPy array, without a copy.

        Returns:
            A view that keeps the memory alive, even after `close`.

        Raises:
            UsageError: The buffer is closed, or was inherited through `fork`.
        """
        return self._contents()[1].view()

    def export(self, *, writable: bool = False) -> bytes:
        """Let other processes of this user on this host map the buffer.

        Args:
            writable: Whether they may write it.

        Returns:
            A handle for `open_buffer`. It can be opened any number of times, until this buffer is
            closed or unreferenced.

        Raises:
            UsageError: The buffer is closed, belongs to another process, or has a structured dtype.
        """
        block, _ = self._contents()
        if self._exporter is None or block.segment is None:
            raise UsageError("only its owner can export a buffer; pass on the handle instead")
        if self.dtype.fields:
            raise UsageError("a structured dtype cannot be exported; allocate it as uint8")
        if writable not in self._exports:
            address = self._exporter.address()
            token = self._exporter.grant(block.grant(writable))
            handle = CODEC.encode_with_checksum(
                Handle(address, token, portable_name(self.dtype), self.shape)
            )
            self._exports[writable] = handle, weakref.finalize(self, self._exporter.revoke, token)
        return self._exports[writable][0]

    def close(self) -> None:
        """Release the memory and invalidate the handles. Idempotent. `free` is an alias."""
        for _, revoke in self._exports.values():
            revoke()
        self._block = self._array = None

    free = close

    def __reduce__(self) -> Any:
        raise UsageError("a buffer cannot be pickled; send its export() and call open_buffer")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return to_dlpack(self.numpy(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    def _contents(self) -> tuple[Block, Array]:
        block, array = self._block, self._array
        if block is None or array is None:
            raise UsageError("the buffer is closed")
        if os.getpid() != self._pid:  # the parent could free the memory at any moment
            raise UsageError("a forked process must open the buffer: use export() and open_buffer")
        return block, array


def block_of(buffer: Buffer) -> Block:
    """The memory behind an open buffer."""
    return buffer._contents()[0]  # noqa: SLF001
