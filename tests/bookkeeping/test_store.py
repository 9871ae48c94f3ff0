"""Compares the pool's store and index with a slow model made of plain lists."""

from dataclasses import dataclass, field

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

from kvpool.pool.hold import Hold
from kvpool.pool.index import POLICIES
from kvpool.pool.space import ALIGNMENT
from kvpool.pool.store import Store
from tests.bookkeeping.machines import run

NUM_CELLS = 10  # of ALIGNMENT bytes
chains = st.lists(st.sampled_from([bytes([n]) * 16 for n in range(12)]), min_size=1, max_size=5)
clients = st.sampled_from(["ann", "bob"])
sizes = st.sampled_from([0, ALIGNMENT, ALIGNMENT + 1, 4 * ALIGNMENT])


@dataclass(eq=False)
class Value:
    key: bytes
    nbytes: int
    offset: int

    @property
    def cells(self):
        return range(self.offset // ALIGNMENT, -(-(self.offset + max(self.nbytes, 1)) // ALIGNMENT))


@dataclass(eq=False)
class Held:
    hold: Hold
    values: list[Value | None]
    drafts: list[int] = field(default_factory=list)  # positions


class StoreMachine(RuleBasedStateMachine):
    """The store chooses offsets, and unless it is LRU, victims. The model checks each choice."""

    policy = ""
    helds = Bundle("helds")

    def __init__(self):
        super().__init__()
        self.announced = []
        self.store = Store(NUM_CELLS * ALIGNMENT, self.policy, on_changed=self.announced.extend)
        self.stored = {}  # by key, the least recently released first
        self.holding = []

    def pinned(self):
        return {value for held in self.holding for value in held.values if value}

    def alive(self):
        return self.pinned() | set(self.stored.values())

    def has_room(self, nbytes, around):
        taken = {cell for value in around for cell in value.cells}
        picture = "".join("#" if cell in taken else "." for cell in range(NUM_CELLS))
        return "." * len(Value(b"", nbytes, 0).cells) in picture

    @initialize(num_rounds=st.sampled_from([0, 40]))
    def warm_up_the_policy(self, num_rounds):
        for number in range(num_rounds):
            self.put([bytes([n % 12]) * 16 for n in range(number, 4 + number)], "ann", ALIGNMENT)

    @rule(target=helds, keys=chains, client=clients, is_use=st.booleans())
    def hold(self, keys, client, is_use):
        held = Held(self.store.hold(keys, client, is_use), [self.stored.get(key) for key in keys])
        self.holding.append(held)
        return held

    @rule(held=helds, nbytes=sizes)
    def reserve(self, held, nbytes):
        for position in held.hold.missing() if held in self.holding else ():
            had_room = self.has_room(nbytes, self.alive())
            self.announced.clear()
            self.store.reserve(held.hold, [(position, nbytes, b"")])
            assert not (had_room and self.announced)
            num_in_order = 2 * len(Value(b"", nbytes, 0).cells)  # then it chooses by place
            for victim in self.announced:
                candidates = [key for key, it in self.stored.items() if it not in self.pinned()]
                assert (
                    victim in candidates[: 1 if self.policy == "lru" and num_in_order > 0 else None]
                )
                assert not self.has_room(nbytes, self.alive())
                num_in_order -= len(self.stored.pop(victim).cells)
            draft = held.hold.drafts.get(position)
            assert (draft is not None) == self.has_room(nbytes, self.pinned())
            assert draft is not None or not self.announced
            if draft is not None:
                held.values[position] = Value(held.hold.keys[position], nbytes, draft.offset)
                held.drafts.append(position)

    @rule(held=helds)
    def discard(self, held):
        if held in self.holding and held.drafts:
            self.store.discard(held.hold, [position := held.drafts.pop()])
            held.values[position] = None

    @rule(held=helds)
    def commit(self, held):
        if held in self.holding:
            self.store.commit(held.hold)
            for position in sorted(held.drafts, reverse=True):  # the first to be stored stays
                self.stored.setdefault(held.values[position].key, held.values[position])
            held.drafts.clear()

    @rule(held=helds)
    def release(self, held):
        """Idempotent. A chain is queued from its end, so its first block is evicted last."""
        self.store.release(held.hold)
        if held in self.holding:
            self.holding.remove(held)
            for value in reversed(held.values):
                if value and self.stored.get(value.key) is value:
                    self.stored[value.key] = self.stored.pop(value.key)

    @rule(keys=chains, client=clients, nbytes=sizes)
    def put(self, keys, client, nbytes):
        held = self.hold(keys, client, is_use=True)
        self.reserve(held, nbytes)
        self.commit(held)
        self.release(held)

    @rule(keys=chains)
    def remove(self, keys):
        assert self.store.remove(keys) == [key for key in keys if self.stored.pop(key, None)]

    @rule(client=clients)
    def die(self, client):
        for held in [held for held in self.holding if held.hold.owner == client]:
            self.release(held)
        assert client not in self.store.holders()

    @invariant()
    def every_value_is_where_it_was_put(self):
        def place(it):
            return it and (it.key, it.nbytes, it.offset)

        entries = self.store.index.entries.get_each(self.store.index.entries)
        assert set(map(place, entries)) == set(map(place, self.stored.values()))
        for held in self.holding:
            assert list(map(place, held.hold.entries)) == list(map(place, held.values))

    @invariant()
    def no_two_overlap_and_the_accounts_are_exact(self):
        cells = [cell for value in self.alive() for cell in value.cells]
        assert len(set(cells)) == len(cells) and set(cells) <= set(range(NUM_CELLS))
        assert self.store.space.used_bytes == len(cells) * ALIGNMENT
        assert self.store.index.pinned_bytes == sum(value.nbytes for value in self.pinned())


@pytest.mark.parametrize("policy", POLICIES)
def test_the_store_evicts_only_what_it_must_and_never_what_is_held(policy):
    run(type("StoreMachine", (StoreMachine,), {"policy": policy}), 30)
