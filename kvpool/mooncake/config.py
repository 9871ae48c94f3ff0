"""The options that Mooncake's callers pass to a put."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from hixl.errors import UsageError
from kvpool.pool.pins import PinKind

_SOFT_PIN_MS, _MAX_SOFT_PIN_MS = 30 * 60_000, 24 * 3_600_000


class ObjectDataType(IntEnum):
    """What a value holds. It is only a label."""

    UNKNOWN = 0
    KVCACHE = 1
    TENSOR = 2
    WEIGHT = 3
    SAMPLE = 4
    ACTIVATION = 5
    GRADIENT = 6
    OPTIMIZER_STATE = 7
    METADATA = 8
    GENERAL = 9


class SoftPinAction(IntEnum):
    """Whether a put gives its values a soft pin. Only `ENABLE` does."""

    PRESERVE = 0
    ENABLE = 1
    DISABLE = 2


@dataclass
class ReplicateConfig:
    """Mooncake's options for a put. They apply only to keys that are new.

    Attributes:
        replica_num: In how many segments to store each value, as far as there are so many.
        soft_pin_action: With `SoftPinAction.ENABLE`, the values are evicted only after all others.
        soft_pin_ttl_ms: How long a soft pin lasts, in milliseconds, up to a day. By default 30 min.
        with_soft_pin: The earlier name for `SoftPinAction.ENABLE`.
        with_hard_pin: Whether never to evict the values.
        preferred_segment: The segment to try first, as its client's `get_hostname` names it.
        preferred_segments: The segments to try next.
        prefer_alloc_in_same_node: Ignored. A batch stays in one segment anyway, if it fits.
        group_ids: Ignored. The later keys of a batch are evicted before the earlier ones.
        data_type: Ignored.
    """

    replica_num: int = 1
    soft_pin_action: Any = None
    soft_pin_ttl_ms: int | None = None
    with_soft_pin: bool = False
    with_hard_pin: bool = False
    preferred_segment: str = ""
    preferred_segments: list[str] = field(default_factory=list)
    prefer_alloc_in_same_node: bool = False
    group_ids: list[str] | None = None
    data_type: ObjectDataType = ObjectDataType.UNKNOWN


def pin_of(config: ReplicateConfig) -> tuple[PinKind | None, float]:
    """Return the pin that a put's values get, and for how many seconds."""
    if config.with_hard_pin:
        return PinKind.HARD, 0
    if not config.with_soft_pin and config.soft_pin_action != SoftPinAction.ENABLE:
        return None, 0
    ttl_ms = _SOFT_PIN_MS if config.soft_pin_ttl_ms is None else config.soft_pin_ttl_ms
    if not 0 <= ttl_ms <= _MAX_SOFT_PIN_MS:
        raise UsageError(f"soft_pin_ttl_ms must be from 0 to {_MAX_SOFT_PIN_MS}, not {ttl_ms}")
    return (PinKind.SOFT, ttl_ms / 1000) if ttl_ms else (None, 0)
