"""Compares two real couriers with a model of the outcome of each lease and claim.

The holder allocates every block as soon as it is free, and fills it with REUSED. No pull that
succeeds may read that value, and no push may overwrite it.
"""

from dataclasses import dataclass, field

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, precondition, rule

from kvpool import CacheSpec, Claim, Courier, Lease, LeaseLostError, PagedCache
from tests.bookkeeping.machines import run
from tests.support import eventually

SPEC = CacheSpec(num_layers=2, num_heads=1, head_size=4, block_size=2)
LAYERS = {0, 1}
NUM_BLOCKS, NEVER_S, REUSED = 4, 3600, -1
some_layers = st.sampled_from([{0}, {1}, LAYERS])
indices = st.integers(0, 3)  # among the claims that are open
while_claimed = precondition(lambda self: self.uses)


@dataclass(eq=False)
class ModelLease:
    lease: Lease
    block: int
    stamp: int  # what the block holds, or should come to hold
    num_readers: int  # none for a push
    endings: list[bool] = field(default_factory=list)  # of its claims: whether each succeeded
    pushed: set[int] = field(default_factory=set)  # layers
    has_succeeded: bool | None = None  # None while it lasts


@dataclass(eq=False)
class ModelClaim:
    claim: Claim
    loan: ModelLease
    block: int
    moved: set[int] = field(default_factory=set)  # layers


def fill(cache, block, value):
    for layer in LAYERS:
        for plane in cache.planes(layer):
            plane[block] = value


def holds(cache, block, value, layers=LAYERS):
    return all((plane[block] == value).all() for n in layers for plane in cache.planes(n))


class Leasing(RuleBasedStateMachine):
    transport = ""
    loans = Bundle("loans")

    def __init__(self):
        super().__init__()
        self.holder, self.mover = self.courier(NUM_BLOCKS), self.courier(100)
        self.all_loans, self.uses, self.reused = [], [], []
        self.reuse()

    def courier(self, num_blocks):
        return Courier(PagedCache(SPEC, num_blocks), lease_s=NEVER_S, transport=self.transport)

    def teardown(self):
        self.mover.close()
        self.holder.close()

    def reuse(self):
        for block in self.holder.cache.allocate(self.holder.cache.num_free):
            fill(self.holder.cache, block, REUSED)
            self.reused.append(block)

    def end_loan(self, loan, has_succeeded):
        if loan.has_succeeded is None:
            loan.has_succeeded = has_succeeded
            eventually(loan.lease.done)
            assert not has_succeeded or holds(self.holder.cache, loan.block, loan.stamp)
            self.reuse()

    def end_use(self, use, succeeded):
        self.uses.remove(use)
        self.mover.cache.release([use.block])
        if (loan := use.loan).has_succeeded is None:
            eventually(lambda: use.claim._state._id in loan.lease._ended or loan.lease.done())
            loan.endings.append(succeeded)
            loan.pushed |= use.moved
            if loan.num_readers:
                is_over = len(loan.endings) == loan.num_readers
            else:
                is_over = not succeeded or loan.pushed == LAYERS
            if is_over:
                self.end_loan(loan, all(loan.endings))

    @precondition(lambda self: self.reused)
    @rule(target=loans, num_readers=st.integers(0, 2), layers=some_layers)
    def lease_and_claim(self, num_readers, layers):
        block, stamp = self.reused.pop(), len(self.all_loans) + 1
        if num_readers:
            fill(self.holder.cache, block, stamp)
            lease = self.holder.lend([block], SPEC.block_size, num_readers=num_readers)
        else:
            lease = self.holder.expect([block], SPEC.block_size)
        self.holder.cache.release([block])
        self.all_loans.append(loan := ModelLease(lease, block, stamp, num_readers))
        self.claim(loan, layers)
        return loan

    @rule(loan=loans, layers=some_layers)
    def claim(self, loan, layers):
        """The ticket may be of a lease that has ended."""
        claim, (block,) = self.mover.claim(loan.lease.ticket), self.mover.cache.allocate(1)
        fill(self.mover.cache, block, 0 if loan.num_readers else loan.stamp)
        eventually(lambda: claim._state._id in loan.lease._attached or loan.lease.done())
        self.uses.append(ModelClaim(claim, loan, block))
        self.move(-1, layers)

    @while_claimed
    @rule(index=indices, layers=some_layers)
    def move(self, index, layers):
        use = self.uses[index % len(self.uses)]
        if use.loan.num_readers:
            use.claim.pull([use.block], layers)  # and it may still run when the lease ends
        elif use.loan.has_succeeded is None:
            use.claim.push([use.block], layers)
            use.claim.wait()
        else:
            with pytest.raises(LeaseLostError):
                use.claim.push([use.block], layers)
                use.claim.wait()
            self.end_use(use, succeeded=False)
        use.moved |= layers

    @while_claimed
    @rule(index=indices)
    def finish(self, index):
        use = self.uses[index % len(self.uses)]
        if use.loan.num_readers and use.loan.has_succeeded is not None:
            with pytest.raises(LeaseLostError):
                use.claim.finish()
        else:
            use.claim.finish()
            assert holds(self.mover.cache, use.block, use.loan.stamp, use.moved)
        self.end_use(use, succeeded=True)

    @while_claimed
    @rule(index=indices)
    def abort_claim(self, index):
        use = self.uses[index % len(self.uses)]
        use.claim.abort()
        self.end_use(use, succeeded=False)

    @rule(loan=loans, expires=st.booleans())
    def end_lease(self, loan, expires):
        if expires:
            loan.lease._attached.clear()
            loan.lease._expires_at = 0
            loan.lease._expire_if_due()
        else:
            loan.lease.abort()
        self.end_loan(loan, has_succeeded=False)

    @while_claimed
    @rule(index=indices)
    def abort_lease_just_before_the_finish(self, index):
        self.end_lease(self.uses[index % len(self.uses)].loan, expires=False)
        self.finish(index)

    @while_claimed
    @rule()
    def lose_the_mover(self):
        """Its connections end with no last message, as when its process dies."""
        self.mover._endpoint.close()
        for use in list(self.uses):
            use.claim.abort()
            self.end_use(use, succeeded=False)
        self.mover.close()
        self.mover = self.courier(100)

    @invariant()
    def each_lease_has_its_outcome(self):
        for loan in self.all_loans:
            outcome = loan.lease.error() is None if loan.lease.done() else None
            assert outcome == loan.has_succeeded

    @invariant()
    def each_block_has_one_owner(self):
        lent = [loan.block for loan in self.all_loans if loan.has_succeeded is None]
        assert sorted(lent + self.reused) == list(range(NUM_BLOCKS))
        assert all(self.holder.cache.references(block) == 1 for block in range(NUM_BLOCKS))
        assert all(holds(self.holder.cache, block, REUSED) for block in self.reused)
        assert self.mover.cache.num_free == self.mover.cache.num_blocks - len(self.uses)


@pytest.mark.parametrize("transport", ["auto", "zmq"])
def test_leases_end_as_the_model_says_and_release_every_block(transport):
    run(type("Leasing", (Leasing,), {"transport": transport}), 12, num_steps=25)
