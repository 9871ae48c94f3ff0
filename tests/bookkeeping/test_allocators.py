"""Compares each allocator with a model that tracks every byte or block."""

import re

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, multiple, rule

import hixl
from hixl.base.units import MiB
from hixl.memory.allocator import Allocator
from kvpool import OutOfBlocksError
from kvpool.paged.blocks import BlockAllocator
from tests.bookkeeping.machines import run


class Ranges(RuleBasedStateMachine):
    """The model has a character for each byte: a dot if it is free."""

    taken = Bundle("taken")

    def __init__(self):
        super().__init__()
        self.allocator, self.map = Allocator(100), bytearray(b"." * 100)

    def gaps(self):
        return [gap.span() for gap in re.finditer(rb"\.+", self.map)]

    @rule(target=taken, nbytes=st.integers(1, 12) | st.integers(1, 101))
    def take(self, nbytes):
        fitting = {start: stop - start for start, stop in self.gaps() if stop - start >= nbytes}
        best = self.allocator.take(nbytes)
        assert fitting[best] == min(fitting.values()) if fitting else best is None
        if best is None:
            return multiple()
        self.map[best : best + nbytes] = b"#" * nbytes
        return best, nbytes

    @rule(span=consumes(taken))
    def give_back(self, span):
        offset, nbytes = span
        self.map[offset : offset + nbytes] = b"." * nbytes
        start, stop = self.allocator.give_back(offset, nbytes)
        assert (start, stop) in self.gaps() and start <= offset < stop

    @invariant()
    def it_knows_when_it_is_unused(self):
        assert self.allocator.is_unused == (b"#" not in self.map)


class Buffers(RuleBasedStateMachine):
    """Real memory. Freeing releases pages, which must never change an adjacent buffer."""

    CAPACITY = 8 * MiB
    numbers = Bundle("numbers")

    def __init__(self):
        super().__init__()
        self.device, self.views, self.count = hixl.Device(0, self.CAPACITY), {}, 0

    @rule(target=numbers, nbytes=st.sampled_from([1, 100, 4095, 4097, 70_000, MiB + 1, 3 * MiB]))
    def allocate(self, nbytes):
        before = self.device.usage()
        try:
            buffer = self.device.zeros((nbytes,), "u1")
        except hixl.DeviceMemoryError:
            assert self.device.usage() == before and before.used_bytes + nbytes > 7 * MiB
            return multiple()
        with buffer:  # from here on, only the view keeps the memory
            self.count += 1
            view = self.views[self.count] = buffer.numpy()
        assert not view.any()
        view[:] = self.count
        return self.count

    @rule(number=consumes(numbers))
    def drop(self, number):
        del self.views[number]

    @invariant()
    def each_has_its_own_bytes_and_is_counted(self):
        assert all(view.min() == view.max() == number for number, view in self.views.items())
        usage, asked = self.device.usage(), sum(view.nbytes for view in self.views.values())
        assert usage.num_buffers == len(self.views)
        assert asked <= usage.used_bytes <= min(self.CAPACITY, asked + 4096 * len(self.views))


class Blocks(RuleBasedStateMachine):
    """The model is a list with a block's number once for each reference to it."""

    SIZE = 6

    def __init__(self):
        super().__init__()
        self.allocator, self.references = BlockAllocator(self.SIZE), []

    @rule(count=st.integers(0, SIZE + 1))
    def allocate(self, count):
        free = [block for block in range(self.SIZE) if block not in self.references]
        if count > len(free):
            with pytest.raises(OutOfBlocksError):
                self.allocator.allocate(count)
        else:
            assert self.allocator.allocate(count) == free[:count]
            self.references += free[:count]

    @rule(blocks=st.lists(st.integers(-1, SIZE), max_size=3))
    def retain(self, blocks):
        if self.change(blocks, +1, all(block in self.references for block in blocks)):
            self.references += blocks

    @rule(blocks=st.lists(st.integers(-1, SIZE), max_size=3))
    def release(self, blocks):
        is_allowed = all(blocks.count(block) <= self.references.count(block) for block in blocks)
        if self.change(blocks, -1, is_allowed):
            for block in blocks:
                self.references.remove(block)

    def change(self, blocks, step, is_allowed):
        if is_allowed:
            self.allocator.change(blocks, step)
        else:
            with pytest.raises(hixl.UsageError):
                self.allocator.change(blocks, step)
        return is_allowed

    @invariant()
    def the_counts_agree(self):
        counts = [self.references.count(block) for block in range(self.SIZE)]
        assert [self.allocator.references(block) for block in range(self.SIZE)] == counts
        assert self.allocator.num_free == counts.count(0)


def test_ranges_are_the_best_fit_and_merge_when_freed():
    run(Ranges, 30)


def test_a_devices_buffers_never_touch_each_other():
    run(Buffers, 10, num_steps=30)


def test_blocks_are_counted_and_a_refused_call_changes_nothing():
    run(Blocks, 30)
