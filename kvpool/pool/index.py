"""Which keys are held, and which goes next. It touches no bytes, so a trace can be run through it.

Keys come in *chains*: the blocks of one prompt, first to last. A block is worthless without those
before it, so a chain is always queued from its end, and its head leaves last.
"""

from collections.abc import Sequence

from hixl.errors import UsageError
from kvpool.pool.policy import POLICIES


class Entry:
    """There may be millions, so each is its own link in its queue."""

    __slots__ = ("epoch", "key", "kind", "nbytes", "newer", "offset", "older", "pins", "version")

    def __init__(self, key: bytes, nbytes: int = 1, offset: int = 0, version: bytes = b"") -> None:
        self.key, self.nbytes, self.offset, self.version = key, nbytes, offset, version
        self.kind = self.epoch = self.pins = 0  # the first two are the policy's
        self.older = self.newer = self

    def unlink(self) -> None:
        self.older.newer, self.newer.older = self.newer, self.older
        self.older = self.newer = _NOWHERE  # so that it needs no garbage collector

    def link_before(self, end: "Entry") -> None:
        self.older, self.newer = end.older, end
        end.older.newer = end.older = self


_NOWHERE = Entry(b"")


class Index:
    """Each kind of entry has a queue, oldest first. A pinned entry is in none."""

    def __init__(self, policy: str) -> None:
        if policy not in POLICIES:
            raise UsageError(f"policy is {policy!r}, but must be one of {', '.join(POLICIES)}")
        self.entries: dict[bytes, Entry] = {}
        self.pinned_bytes = 0
        self._policy = POLICIES[policy]()
        self._queues = [Entry(b"") for _ in range(self._policy.num_kinds)]

    def pin(self, chain: Sequence[Entry]) -> None:
        """They need not have been added yet."""
        for entry in chain:
            if not entry.pins:
                entry.unlink()
                self.pinned_bytes += entry.nbytes
            entry.pins += 1

    def unpin(self, chain: Sequence[Entry]) -> list[Entry]:
        """Returns those that are not in the index, and that nobody holds now."""
        orphans = []
        for entry in reversed(chain):
            entry.pins -= 1
            if not entry.pins:
                self.pinned_bytes -= entry.nbytes
                if self.entries.get(entry.key) is entry:
                    entry.link_before(self._queues[entry.kind])
                else:
                    orphans.append(entry)
        return orphans

    def use(self, pinned: Sequence[Entry]) -> None:
        """Count a hit on each."""
        for entry in pinned:
            entry.kind, entry.epoch = self._policy.on_hit(entry.kind, entry.epoch)
        self._policy.advance(len(pinned), len(self.entries))

    def add(self, pinned: Sequence[Entry]) -> None:
        """One whose key is already here is left out."""
        kind = None
        for entry in reversed(pinned):
            if self.entries.setdefault(entry.key, entry) is entry:
                entry.kind, entry.epoch = kind, _ = self._policy.on_added(entry.key, kind)
        self._policy.advance(len(pinned), len(self.entries))

    def remove(self, entry: Entry) -> None:
        self._drop(entry)
        self._policy.on_removed(entry.kind, entry.epoch)

    def evict(self) -> Entry | None:
        """Remove the entry least likely to be wanted, unless all are pinned."""
        oldest = [end.newer for end in self._queues if end.newer is not end]
        if not oldest:
            return None
        worth = self._policy.worth
        victim = min(oldest, key=lambda entry: worth(entry.kind, entry.epoch))
        self._drop(victim)
        self._policy.on_evicted(victim.key, victim.kind, victim.epoch, len(self.entries))
        return victim

    def _drop(self, entry: Entry) -> None:
        del self.entries[entry.key]
        if not entry.pins:
            entry.unlink()
