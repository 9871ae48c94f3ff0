"""The memory that a graph uses: its own tensors, and the addresses of the program's tensors."""

import weakref
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from collectives.npu.graphs.state import CaptureError


class _Borrowed(NamedTuple):
    storage: Any  # a weak reference
    description: str


class GraphMemory:
    """Keeps all that is allocated during a capture, and reuses what the program has dropped."""

    def __init__(self) -> None:
        # Each stream reuses only its own storages, or it would have to wait for another stream.
        self._reusable: dict[tuple[str, Any, int], list[Any]] = defaultdict(list)
        # A resize gives a storage another block. The steps before it still use the old one.
        self._blocks: dict[int, Tensor] = {}  # by address
        self.own: dict[Any, Tensor] = {}  # each storage, with the block at which it was last seen
        self._borrowed: dict[int, _Borrowed] = {}

    def allocate(self, model: Tensor, device: Any, stream: str) -> Tensor:
        """A tensor with the layout of `model`. Until the first replay, floats in it are NaN."""
        layout = model.shape, model.stride()
        extent = 1 + sum((size - 1) * step for size, step in zip(*layout, strict=True))
        count = extent if model.numel() else 0
        nbytes = count * model.itemsize
        storages = self._reusable[stream, device, nbytes]
        free = (
            each
            for each in reversed(storages)
            if torch._C._storage_Use_Count(each._cdata) == 1 and each.nbytes() == nbytes
        )
        if count and (storage := next(free, None)) is not None:
            tensor = torch.empty(0, dtype=model.dtype, device=device).set_(storage, 0, *layout)
        else:
            tensor = torch.empty_strided(*layout, dtype=model.dtype, device=device)
            storages.append(tensor.untyped_storage())
            self.keep(storages[-1])
        tensor.as_strided([count], [1]).fill_(torch.nan if tensor.is_floating_point() else 0)
        return tensor

    def keep(self, storage: Any) -> Tensor:
        """Keep the storage and its present block. Returns the block's bytes."""
        block = self.own[storage] = self._blocks[storage.data_ptr()] = torch.npu.bytes_of(storage)
        return block

    def address_of(self, tensor: Tensor, op: Any) -> int:
        """Identify the storage that `op` uses, and remember it if it is the program's."""
        storage = tensor.untyped_storage()
        address: int = storage.data_ptr()
        if storage.nbytes() and address not in self._blocks and address not in self._borrowed:
            description = f"the {tensor.dtype} tensor of shape {list(tensor.shape)} that {op} uses"
            self._borrowed[address] = _Borrowed(weakref.ref(storage), description)
        return address

    def hold_borrowed(self) -> list[Any]:
        """Return the program's storages, each of which must still be at its captured address."""
        storages = []
        for address, (reference, description) in self._borrowed.items():
            if (storage := reference()) is None or storage.data_ptr() != address:
                raise CaptureError(
                    f"a graph is replayed on the captured addresses, but {description} has been "
                    "freed or resized. Keep each input, and give it new values with `copy_`"
                )
            storages.append(storage)
        return storages
