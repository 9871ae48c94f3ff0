"""The figures of the caching allocator, for each device, in bytes."""

from typing import Any

import torch

from collectives.npu.coverage import missing_names
from collectives.npu.torch_npu.npu.devices import DeviceLike, index_of, init
from collectives.npu.torch_npu.runtime import host
from hixl.base.units import format_bytes

__getattr__ = missing_names("torch.npu.memory")


def memory_stats(device: DeviceLike = None) -> dict[str, Any]:
    init()
    return dict(torch.accelerator.memory_stats(index_of(device)))


def memory_allocated(device: DeviceLike = None) -> int:
    return int(memory_stats(device)["allocated_bytes.all.current"])


def max_memory_allocated(device: DeviceLike = None) -> int:
    return int(memory_stats(device)["allocated_bytes.all.peak"])


def memory_reserved(device: DeviceLike = None) -> int:
    return int(memory_stats(device)["reserved_bytes.all.current"])


def max_memory_reserved(device: DeviceLike = None) -> int:
    return int(memory_stats(device)["reserved_bytes.all.peak"])


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    stats = memory_stats(device)
    lines = [f"{f'npu:{index_of(device)}':<10}{'now':>12}{'peak':>12}"]
    for name in "allocated", "requested", "reserved":
        now, peak = (format_bytes(stats[f"{name}_bytes.all.{x}"]) for x in ("current", "peak"))
        lines.append(f"{name:<10}{now:>12}{peak:>12}")
    return "\n".join(lines)


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    init()
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    init()
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The free and the total memory of the process's hixl device."""
    index_of(device)
    return host.memory_info()


def empty_cache() -> None:
    torch.accelerator.empty_cache()


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    index_of(device)
    if not 0 <= fraction <= 1:
        raise ValueError(f"the memory fraction must be from 0 to 1, not {fraction}")
    host.memory_fraction = fraction


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    index_of(device)
    return host.memory_fraction


# The older names.
memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
