"""The stored keys and their eviction order. It touches no data, so it can also replay a trace.

Keys come in *chains*: the blocks of one prompt, first to last. A block is useless without the
blocks before it, so a chain is always queued from its end, and its first block is evicted last.
"""

from collections.abc import Sequence

from hixl.errors import UsageError
from kvpool.pool.policy import POLICIES


class Entry:
    """One stored value. There may be millions, so each is itself the node of a linked list."""

    __slots__ = ("epoch", "key", "kind", "nbytes", "newer", "offset", "older", "pins", "version")

    def __init__(self, key: bytes, nbytes: int = 1, offset: int = 0, version: bytes = b"") -> None:
        self.key, self.nbytes, self.offset, self.version = key, nbytes, offset, version
        self.kind = self.epoch = self.pins = 0  # the policy sets `kind` and `epoch`
        self.older = self.newer = self

    def unlink(self) -> None:
        self.older.newer, self.newer.older = self.newer, self.older
        self.older = self.newer = _UNLINKED  # no cycle, so reference counting can free it

    def link_before(self, end: "Entry") -> None:
        self.older, self.newer = end.older, end
        end.older.newer = end.older = self


_UNLINKED = Entry(b"")


class Index:
    """Each kind of entry (see `policy.py`) has a queue, oldest first. Pinned ones are in none."""

    def __init__(self, policy: str) -> None:
        if policy not in POLICIES:
            raise UsageError(f"policy is {policy!r}, but must be one of {', '.join(POLICIES)}")
        self.entries: dict[bytes, Entry] = {}
        self.pinned_bytes = 0
        self._policy = POLICIES[policy]()
        self._queues = [Entry(b"") for _ in range(self._policy.num_kinds)]

    def pin(self, chain: Sequence[Entry]) -> None:
        """Protect entries from eviction. They need not have been added yet."""
        for entry in chain:
            if not entry.pins:
                entry.unlink()
                self.pinned_bytes += entry.nbytes
            entry.pins += 1

    def unpin(self, chain: Sequence[Entry]) -> list[Entry]:
        """Returns the entries that are now neither pinned nor in the index, and can be freed."""
        unused = []
        for entry in reversed(chain):
            entry.pins -= 1
            if not entry.pins:
                self.pinned_bytes -= entry.nbytes
                if self.entries.get(entry.key) is entry:
                    entry.link_before(self._queues[entry.kind])
                else:
                    unused.append(entry)
        return unused

    def use(self, pinned: Sequence[Entry]) -> None:
        """Count a hit on each entry."""
        for entry in pinned:
            entry.kind, entry.epoch = self._policy.on_hit(entry.kind, entry.epoch)
        self._policy.advance(len(pinned), len(self.entries))

    def add(self, pinned: Sequence[Entry]) -> None:
        """Add the entries whose keys are not in the index yet."""
        kind = None
        for entry in reversed(pinned):
            if self.entries.setdefault(entry.key, entry) is entry:
                entry.kind, entry.epoch = kind, _ = self._policy.on_added(entry.key, kind)
        self._policy.advance(len(pinned), len(self.entries))

    def remove(self, entry: Entry) -> None:
        self._drop(entry)
        self._policy.on_removed(entry.kind, entry.epoch)

    def evict(self) -> Entry | None:
        """Remove the entry that is least likely to be used again. None if all are pinned."""
        oldest = [end.newer for end in self._queues if end.newer is not end]
        if not oldest:
            return None
        score = self._policy.score
        victim = min(oldest, key=lambda entry: score(entry.kind, entry.epoch))
        self._drop(victim)
        self._policy.on_evicted(victim.key, victim.kind, victim.epoch, len(self.entries))
        return victim

    def _drop(self, entry: Entry) -> None:
        del self.entries[entry.key]
        if not entry.pins:
            entry.unlink()
