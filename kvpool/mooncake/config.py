"""The options that Mooncake's callers pass to a put."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ReplicateConfig:
    """Mooncake's options for a put. All are accepted and ignored.

    A host's pool keeps one copy of each value, and evicts by its own policy.

    Attributes:
        replica_num: In Mooncake, the number of copies.
        soft_pin_action: In Mooncake, how the put changes the value's soft pin.
        soft_pin_ttl_ms: In Mooncake, how long a soft pin lasts, in milliseconds.
        with_soft_pin: In Mooncake, whether to evict the value after others.
        with_hard_pin: In Mooncake, whether never to evict the value.
        preferred_segment: In Mooncake, the segment to try first.
        preferred_segments: In Mooncake, the segments to try first.
        prefer_alloc_in_same_node: In Mooncake, whether to keep a batch on one node.
        group_ids: In Mooncake, the group of each key.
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
