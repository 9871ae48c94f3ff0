"""The devices that `ASCEND_RT_VISIBLE_DEVICES` lets a process see."""

import re

from hixl.base.settings import Settings
from hixl.errors import UsageError

_DEVICES_PER_SERVER = 8
MAX_DEVICES = 127  # PyTorch's limit


def visible_ids() -> list[int]:
    """The physical id of each device."""
    settings = Settings.from_environment()
    if (listed := settings.visible_devices) is None:
        count = max(_DEVICES_PER_SERVER, settings.world_size, settings.device_id + 1)
        return list(range(min(count, MAX_DEVICES)))
    if not re.fullmatch(r"(\d{1,9}(,\d{1,9})*,?|-1)?", listed, re.ASCII):
        raise UsageError(f"ASCEND_RT_VISIBLE_DEVICES: {listed!r:.60} is not a list such as 0,1,4")
    ids = [] if listed == "-1" else [int(each) for each in listed.split(",") if each]
    if ids != sorted(set(ids)):  # Ascend's runtime finds no device then
        raise UsageError(f"ASCEND_RT_VISIBLE_DEVICES: {listed!r:.60} is not in ascending order")
    return ids[:MAX_DEVICES]
