"""The devices that a process sees. All of them allocate from its one hixl device."""

import operator
import os
import uuid
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from collectives.npu.torch_npu.runtime import host, native
from collectives.npu.visibility import visible_ids

DeviceLike: TypeAlias = int | str | torch.device | None

_NAME = "Ascend910B (simulated)"

device_types = {"npu"}  # `transfer_to_npu` adds "cuda"
_fixed_ids: list[int] | None = None  # from the first use on, the environment no longer counts
_owner_pid = 0


def _visible_ids() -> list[int]:
    """The physical id of each device."""
    return _fixed_ids or visible_ids()


def init() -> None:
    """Fix the set of devices. PyTorch calls this, as `_lazy_init`, before it first uses one."""
    global _fixed_ids, _owner_pid
    if _fixed_ids is None:
        if not (ids := _visible_ids()):
            raise RuntimeError("no NPU is visible: ASCEND_RT_VISIBLE_DEVICES lists none")
        native.set_device_count(len(ids))
        _fixed_ids, _owner_pid = ids, os.getpid()


def is_initialized() -> bool:
    return _fixed_ids is not None and not is_in_bad_fork()


def is_in_bad_fork() -> bool:
    return _fixed_ids is not None and _owner_pid != os.getpid()


def device_count() -> int:
    return len(_visible_ids())


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    init()
    index: int = torch.accelerator.current_device_index()
    return index


def index_of(device: DeviceLike, optional: bool = True) -> int:
    """The index of a valid device. None and `"npu"` stand for the current one."""
    index: Any = device
    if isinstance(device, str | torch.device):
        if (named := torch.device(device)).type not in device_types:
            raise ValueError(f"Expected a npu device, but got: {device}")
        index = named.index
    if index is None:
        return current_device()
    if not 0 <= index < (count := device_count()):
        raise RuntimeError(
            f"invalid device npu:{index}: this process sees {count} NPUs "
            "(ASCEND_RT_VISIBLE_DEVICES sets that)"
        )
    return operator.index(index)


def set_device(device: DeviceLike) -> None:
    """Choose the calling thread's current device. A negative number changes nothing."""
    if not (isinstance(device, int) and device < 0):
        init()
        torch.accelerator.set_device_index(index_of(device))


class device:
    """A context in which another device is the current one."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = device if isinstance(device, int) else index_of(device)

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *_: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    """A context in which the device of a tensor or a storage is current, if that is an NPU."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def synchronize(device: DeviceLike = None) -> None:
    """Wait for the non-blocking collectives. Everything else has finished already."""
    index_of(device)
    host.synchronize()


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    uuid: uuid.UUID


def get_device_properties(device_name: DeviceLike = None) -> DeviceProperties:
    physical_id = _visible_ids()[index_of(device_name)]
    return DeviceProperties(_NAME, host.memory_info()[1], uuid.UUID(int=physical_id))


def get_device_name(device_name: DeviceLike = None) -> str:
    return get_device_properties(device_name).name


def can_device_access_peer(device_id: DeviceLike, peer_device_id: DeviceLike) -> bool:
    return index_of(device_id) != index_of(peer_device_id)
