"""Each device's random generator. It gives the numbers that the CPU's gives for the same seed."""

from collections.abc import Iterable

import torch

from collectives.npu.coverage import missing_names
from collectives.npu.torch_npu.npu.devices import DeviceLike, device_count, index_of
from collectives.npu.torch_npu.runtime import native
from collectives.npu.visibility import MAX_DEVICES

__getattr__ = missing_names("torch.npu.random")

# All are seeded, since the program may still change which devices are visible.
default_generators = tuple(native.default_generator(index) for index in range(MAX_DEVICES))


def manual_seed(seed: int) -> None:
    default_generators[index_of(None)].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.manual_seed(int(seed))


def seed() -> None:
    default_generators[index_of(None)].seed()


def seed_all() -> None:
    manual_seed_all(default_generators[0].seed())


def initial_seed() -> int:
    return int(default_generators[index_of(None)].initial_seed())


def get_rng_state(device: DeviceLike = "npu") -> torch.Tensor:
    return default_generators[index_of(device)].get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "npu") -> None:
    default_generators[index_of(device)].set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
