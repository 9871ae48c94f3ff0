"""The state of one running put or get, and of one running removal.

Every put and get uses a *hold* on a list of keys. The hold pins the values that exist. For the
other keys it can reserve *drafts*: memory for new values, which others see only after the commit.
Releasing the hold unpins the values, and frees the drafts that were not committed.

A *removal* takes time, and puts and gets go on meanwhile. From its beginning, it hides the values
that it matches. A hold that was being filled at any time during the removal commits none of them,
so a new put of such a value should wait for the removal.
"""

import time
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from kvpool.pool.index import Entry
from kvpool.pool.messages import ABSENT, NO_ROOM, Describe

_KEY, _VERSION = attrgetter("key"), attrgetter("version")


class Removal(NamedTuple):
    """The values to remove: those with one of `keys`, those of one of `versions`, or all."""

    keys: frozenset[bytes] = frozenset()
    versions: frozenset[bytes] = frozenset()
    is_everything: bool = False

    def matches(self, key: bytes, version: bytes) -> bool:
        return key in self.keys or version in self.versions or self.is_everything

    def matches_any(self, entries: Sequence[Entry]) -> bool:
        return self.is_everything or not (
            self.keys.isdisjoint(map(_KEY, entries))
            and self.versions.isdisjoint(map(_VERSION, entries))
        )


class Hold:
    """`entries` has each key's pinned value or draft, or None. `owner` names the client."""

    def __init__(
        self, owner: str, keys: Sequence[bytes], entries: list[Entry | None], tenant: str = ""
    ) -> None:
        self.owner, self.keys, self.entries, self.tenant = owner, keys, entries, tenant
        self.drafts: dict[int, Entry] = {}  # by position
        self.removals: list[Removal] = []  # that ran while it was being filled
        self.lacks_room = False  # whether a draft has not fitted, but may when holds have ended
        self.on_release: list[Callable[[], object]] = []  # they must not block
        self.descriptions: dict[bytes, Describe] = {}  # of a put's blocks, by key
        self.began = time.perf_counter()

    @classmethod
    def of_misses(cls, owner: str, keys: Sequence[bytes]) -> "Hold":
        return cls(owner, keys, [None] * len(keys))

    def is_removed(self, entry: Entry) -> bool:
        return any(each.matches(entry.key, entry.version) for each in self.removals)

    def offsets(self) -> list[int]:
        """Return each value's offset, or `ABSENT` or `NO_ROOM`."""
        missing = NO_ROOM if self.lacks_room else ABSENT
        return [entry.offset if entry else missing for entry in self.entries]

    def sizes(self) -> list[int]:
        return [entry.nbytes if entry else 0 for entry in self.entries]

    def missing(self) -> list[int]:
        return [position for position, entry in enumerate(self.entries) if entry is None]
