"""A hand-over never delivers wrong bytes, and never leaks a block."""

import asyncio
import itertools
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

import hixl
import kvpool
from hixl.base.work import join
from hixl.engine.region import registration_of
from kvpool import Courier, LeaseLostError, PagedCache
from kvpool.handover.messages import Abandon, Attach, Finish
from kvpool.paged.cache import memory_of
from tests.assumptions.test_interrupts import interrupted
from tests.kvpool.kv import SPEC, dense_kv, load, scattered, share, store
from tests.support import caught, eventually

NUM_TOKENS = 37
BIG = replace(SPEC, num_layers=16, head_size=4096)  # 8 MiB a block
OTHER_SIDE = """
    from tests.kvpool.kv import *
    from kvpool import CacheSpec
    from kvpool.paged.cache import memory_of
    cache = kvpool.PagedCache({spec!r}, 4)
    blocks, courier = cache.allocate(4), kvpool.Courier(cache, **{options!r})
    (memory := memory_of(cache).spans[0]).fill(1)
"""


@pytest.fixture(params=["auto", "zmq"])
def transport(request):
    return request.param


@pytest.fixture
def side(transport):
    """A function that returns a new courier, and blocks in its cache."""
    with ExitStack() as stack:

        def make(spec=SPEC, num_tokens=NUM_TOKENS, whole=None, **options):
            cache, blocks = scattered(spec, num_tokens, spec.tp_rank)
            if whole is not None:
                store(cache, blocks, whole)
            return stack.enter_context(Courier(cache, transport=transport, **options)), blocks

        yield make


@pytest.fixture
def other(start_process, transport):
    def start(spec=SPEC, **options):
        process = start_process()
        process.run(OTHER_SIDE.format(spec=spec, options={"transport": transport, **options}))
        return process

    return start


def is_all_free(courier):
    return courier.cache.num_free == courier.cache.num_blocks


PAIRS = {
    "alike": ({}, {}),
    "2 to 1": ({"tp_size": 2}, {"block_size": 8}),
    "1 to 4": ({"axes": kvpool.HEAD_MAJOR}, {"tp_size": 4}),
    "8 to 2": ({"tp_size": 8, "block_size": 5}, {"tp_size": 2, "axes": "BLKHTD"}),
    "2 to 8": ({"tp_size": 2}, {"tp_size": 8}),
    "mla": tuple({"axes": kvpool.MLA, "num_heads": 1, "tp_size": size} for size in (2, 4)),
}


@pytest.mark.parametrize("mode", ["pull", "push"])
@pytest.mark.parametrize(("sending", "receiving"), PAIRS.values(), ids=PAIRS)
def test_kv_is_resharded_and_every_block_is_released(side, mode, sending, receiving):
    whole = dense_kv(replace(SPEC, **sending), NUM_TOKENS)
    senders, receivers = (
        [
            side(replace(SPEC, **each, tp_rank=rank), whole=data)
            for rank in range(each.get("tp_size", 1))
        ]
        for each, data in ((sending, whole), (receiving, None))
    )
    if mode == "pull":
        leases = [c.lend(blocks, NUM_TOKENS, num_readers=len(receivers)) for c, blocks in senders]
    else:
        leases = [c.expect(blocks, NUM_TOKENS) for c, blocks in receivers]
    for courier, blocks in receivers if mode == "pull" else senders:
        with courier.claim([lease.ticket for lease in leases]) as claim:
            getattr(claim, mode)(blocks, [0])
            getattr(claim, mode)(blocks, range(1, 3))
    for lease in leases:
        lease.wait(20)
    for courier, blocks in receivers:
        assert np.array_equal(
            load(courier.cache, blocks, NUM_TOKENS), share(courier.cache.spec, whole)
        )
    for courier, blocks in senders + receivers:
        courier.cache.release(blocks)
        assert is_all_free(courier)


def test_only_the_tokens_and_layers_that_are_asked_for_move(side):
    whole = dense_kv(SPEC, NUM_TOKENS)
    (sender, sender_blocks), (receiver, blocks) = side(whole=whole), side()
    with receiver.claim(sender.lend(sender_blocks, NUM_TOKENS).ticket) as claim:
        claim.pull(blocks, [1], start=20)
    expected = np.zeros_like(whole)
    expected[1, :, 20:] = whole[1, :, 20:]
    assert np.array_equal(load(receiver.cache, blocks, NUM_TOKENS), expected)
    assert claim.nbytes == expected[1, :, 20:].nbytes

    lease = receiver.expect(blocks, 20, start=3)
    for layers in ([0, 2], [1]):  # as two stages of a pipeline would
        assert not join(lease, 0.1)
        with sender.claim(lease.ticket) as claim:
            claim.push(sender_blocks, layers)
    lease.wait(20)
    expected[:, :, 3:20] = whole[:, :, 3:20]
    assert np.array_equal(load(receiver.cache, blocks, NUM_TOKENS), expected)


def test_separate_tensors_of_the_caller_can_be_handed_over(side, transport):
    whole, tensors = (
        dense_kv(SPEC, NUM_TOKENS),
        [[np.zeros((3, 16, 4, 8), "f4") for _ in "kv"] for _ in "abc"],
    )
    (sender, sender_blocks), (last, blocks) = side(whole=whole), side()
    with Courier(PagedCache.adopt(SPEC, tensors), transport=transport) as middle:
        lease = middle.expect(mine := middle.cache.allocate(3), NUM_TOKENS)
        with sender.claim(lease.ticket) as claim:
            claim.push(sender_blocks)
        lease.wait(20)
        with last.claim(middle.lend(mine, NUM_TOKENS).ticket) as claim:
            claim.pull(blocks)
    assert np.array_equal(load(last.cache, blocks, NUM_TOKENS), whole)


def test_an_adopted_cache_hands_over_its_engines_own_block_numbers(transport):
    whole, shape = dense_kv(SPEC, NUM_TOKENS), (3, 2, 8, 16, 4, 8)
    first, second = (PagedCache.adopt(SPEC, np.zeros(shape, "f4")) for _ in range(2))
    store(first, [5, 2, 7], whole)
    with Courier(first, transport=transport) as a, Courier(second, transport=transport) as b:
        with b.claim(a.lend([5, 2, 7], NUM_TOKENS).ticket) as claim:
            claim.pull([1, 6, 3])
        with b.claim((lease := a.expect([0, 4, 1], NUM_TOKENS)).ticket) as claim:
            claim.push([1, 6, 3])
        lease.wait(20)
        assert np.array_equal(load(first, [0, 4, 1], NUM_TOKENS), whole)
        assert first.num_free == second.num_free == 8
        assert "no block 8" in str(caught(a.lend, [8], 1))
        first.allocate(1)  # from now on, the cache keeps track of its blocks
        assert "not allocated" in str(caught(a.lend, [5], 1))


@pytest.mark.parametrize(
    "change",
    [{"dtype": "float16"}, {"model": "other"}, {"num_layers": 2}, {"head_size": 4}, {"tp_size": 2}],
)
def test_what_cannot_be_resharded_is_refused_showing_both(side, change):
    (sender, sender_blocks), (receiver, _) = side(replace(SPEC, **change)), side()
    error = caught(receiver.claim, sender.lend(sender_blocks, NUM_TOKENS).ticket)
    assert isinstance(error, hixl.MismatchError)
    assert str(SPEC) in str(error) and str(sender.cache.spec) in str(error)


def test_misuse_is_refused(side):
    courier, blocks = side()
    ticket = courier.lend(blocks, NUM_TOKENS).ticket
    claim = courier.claim(ticket)
    cases = [
        ("damaged", courier.claim, ticket[:-1]),
        ("damaged", courier.claim, []),
        ("do not lie", courier.lend, blocks, 49),
        ("not allocated", courier.lend, [next(b for b in range(7) if b not in blocks)], 1),
        ("is pulled", claim.push, blocks),
        ("do not lie", claim.pull, blocks[:2]),
        ("3 layers", claim.pull, blocks, [3]),
    ]
    for cause, call, *arguments in cases:
        with pytest.raises(hixl.UsageError, match=cause):
            call(*arguments)


@pytest.mark.slow
def test_a_claim_keeps_a_lease_alive_and_without_one_it_expires(side):
    (sender, sender_blocks), (receiver, blocks) = side(lease_s=3), side()
    kept, left = (sender.lend(sender_blocks, NUM_TOKENS) for _ in range(2))
    sender.cache.release(sender_blocks)
    with receiver.claim(kept.ticket) as claim:
        assert "expired" in str(caught(left.wait, 20))
        time.sleep(1)
        claim.pull(blocks)
    kept.wait(20)
    assert is_all_free(sender)
    with pytest.raises(LeaseLostError, match="expired"), receiver.claim(left.ticket) as claim:
        claim.pull(blocks)
    receiver.cache.release(blocks)
    assert is_all_free(receiver)


def test_a_pull_fails_if_its_blocks_were_released_during_it(side):
    (sender, sender_blocks), (receiver, blocks) = side(), side()
    lease = sender.lend(sender_blocks, NUM_TOKENS)
    claim = receiver.claim(lease.ticket)
    claim.pull(blocks, [0])
    claim.wait()
    lease.abort()
    claim.pull(blocks, [1, 2])
    assert isinstance(caught(claim.wait), LeaseLostError) and isinstance(
        caught(claim.finish), LeaseLostError
    )


def test_pulls_that_race_with_reuse_are_whole_or_fail(side, other):
    holder, (receiver, blocks) = other(BIG), side(BIG, 16)

    def lend():
        return holder("memory.fill(1) or (lease := courier.lend(blocks, 16)).ticket")

    def is_whole(ticket):
        try:
            with receiver.claim(ticket) as claim:
                claim.pull(blocks)
        except LeaseLostError:
            return False
        assert (load(receiver.cache, blocks, 16).view("u1") == 1).all()
        return True

    assert is_whole(lend())
    for turn in range(10):
        ticket = lend()
        holder.submit(f"time.sleep({turn * turn / 1000}), lease.abort(), memory.fill(2)")
        is_whole(ticket)
        holder.result()
        assert not is_whole(ticket)


@pytest.mark.parametrize("mode", ["lend", "expect"])
@pytest.mark.parametrize("fault", ["abort", "kill", pytest.param("pause", marks=pytest.mark.slow)])
def test_the_blocks_are_released_if_the_other_side_aborts_dies_or_stops(side, other, mode, fault):
    process, (courier, blocks) = other(), side(lease_s=3 if fault == "pause" else 500)
    lease = getattr(courier, mode)(blocks, NUM_TOKENS)
    courier.cache.release(blocks)
    process.run(f"claim = courier.claim({lease.ticket})")
    eventually(lambda: lease._attached)
    process("claim.abort('no longer wanted')") if fault == "abort" else getattr(process, fault)()
    expected = {"abort": "no longer wanted", "kill": "died", "pause": "expired"}[fault]
    assert expected in str(caught(lease.wait, 20)) and is_all_free(courier)
    if fault == "pause":
        process.resume()
        move = "pull" if mode == "lend" else "push"
        assert process(f"claim.{move}(blocks), claim.finish()") == "LeaseLostError"
        assert not memory_of(courier.cache).spans[0].any()


@pytest.mark.parametrize("fault", ["resume", "kill"])
def test_an_aborted_push_cannot_touch_the_next_request(side, other, transport, fault):
    writer, (courier, blocks) = other(BIG), side(BIG, 16)
    cache, lease = courier.cache, courier.expect(blocks, 16)
    cache.release(blocks)
    writer.submit(
        f"[(claim.push(blocks), claim.wait()) for claim in [courier.claim({lease.ticket})] * 10**6]"
    )
    eventually(lambda: cache.planes(0)[0][blocks[0]].any())

    def is_stalled_in_a_write():
        writer.resume()
        time.sleep(0.003)
        writer.pause()
        gates = registration_of(lease._regions[0]).gates()
        return transport == "zmq" or not all(gate.is_idle() for gate in gates)

    eventually(is_stalled_in_a_write)
    lease.abort()
    if transport != "zmq":
        time.sleep(0.2)
        assert cache.references(blocks[0]) == 1  # not released while the writer is stalled
    getattr(writer, fault)()
    eventually(lambda: is_all_free(courier))
    memory_of(cache).spans[0].fill(7)
    assert fault == "kill" or writer.result() == "LeaseLostError"
    time.sleep(0.1)
    assert (memory_of(cache).spans[0] == 7).all()


def test_a_dead_holder_fails_the_claim_and_frees_its_blocks(side, other):
    holder, (courier, blocks) = other(), side()
    claim = courier.claim(holder(f"courier.lend(blocks, {NUM_TOKENS}).ticket"))
    claim.pull(blocks, [0])
    claim.wait()
    holder.kill()
    holder.wait()
    eventually(lambda: not courier._engine.peers())
    with pytest.raises(hixl.PeerLostError), claim:
        claim.pull(blocks)
    courier.cache.release(blocks)
    assert is_all_free(courier)


def test_late_and_repeated_messages_are_ignored(side):
    (holder, blocks), (reader, _) = side(), side()
    holder.lend(blocks, 1).abort()
    lease = holder.lend(blocks, 1, num_readers=2)
    connection = reader._endpoint.connect(holder._endpoint.descriptor, "the holder")
    for message in [Attach(0, 5), Abandon(0, 5, "late"), Finish(1, 5, (), ()), Attach(1, 5)] * 2:
        connection.notify(message)
    connection.call(Finish(0, 5, (), ()), 20)
    assert not join(lease, 0.2) and holder.cache.references(blocks[0]) == 2
    reader.claim(lease.ticket).finish()
    lease.wait(20)
    assert holder.cache.references(blocks[0]) == 1


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_a_claim_can_be_polled_awaited_and_called_back(side, mode):
    whole, called = dense_kv(SPEC, NUM_TOKENS), []
    (sender, sender_blocks), (receiver, blocks) = side(whole=whole), side()
    lease = (
        sender.lend(sender_blocks, NUM_TOKENS)
        if mode == "pull"
        else receiver.expect(blocks, NUM_TOKENS)
    )
    mover, own = (receiver, blocks) if mode == "pull" else (sender, sender_blocks)

    async def move(claim, layer):
        getattr(claim, mode)(own, [layer])
        await claim

    with mover.claim(lease.ticket) as claim:
        getattr(claim, mode)(own, [0])
        claim.completion().add_done_callback(called.append)
        eventually(lambda: called and called[0].error() is None)
        asyncio.run(move(claim, 1))
        getattr(claim, mode)(own, [2])
        eventually(claim.done)
        assert np.array_equal(load(receiver.cache, blocks, NUM_TOKENS), whole)
    lease.wait(20)
    assert claim.done() and not claim.completion().cancel() and not lease.cancel()


def test_a_pull_from_a_stopped_holder_times_out_and_can_be_cancelled(side, other):
    holder, (courier, blocks) = other(lease_s=500), side()
    claim = courier.claim(holder(f"(lease := courier.lend(blocks, {NUM_TOKENS})).ticket"))
    holder("lease.cancel(), (lease := courier.lend(blocks, 1)).ticket[:0]")
    assert holder("courier.lend(blocks, 1).cancel()") is True
    assert isinstance(caught(lambda: (claim.pull(blocks), claim.wait(20))), LeaseLostError)

    claim = courier.claim(holder("lease.ticket"))
    courier.claim(holder("courier.lend(blocks, 1).ticket")).pull(blocks)  # opens the cache
    holder.pause()
    pulling = claim.completion()  # it has yet to open the lease's guard
    assert not pulling.done() and isinstance(caught(claim.wait, 0.1), hixl.WaitTimeoutError)
    assert pulling.cancel() and isinstance(caught(pulling.wait), hixl.AbortedError)
    holder.resume()
    assert holder("lease.wait(20)") == "LeaseLostError" and "cancelled" in holder("last_error")


def test_a_dropped_claim_frees_both_sides(side):
    (sender, sender_blocks), (receiver, blocks) = side(lease_s=500), side()
    lease = sender.lend(np.array(sender_blocks), NUM_TOKENS)
    receiver.claim(lease.ticket).pull(np.array(blocks))
    assert "dropped" in str(caught(lease.wait, 20))
    sender.cache.release(sender_blocks), receiver.cache.release(blocks)
    assert is_all_free(sender) and is_all_free(receiver)


@pytest.mark.slow
def test_a_claim_fails_when_its_holder_is_silent_for_lease_s(side, other):
    holder, (courier, blocks) = other(lease_s=3), side()
    claim = courier.claim(holder(f"courier.lend(blocks, {NUM_TOKENS}).ticket"))
    claim.pull(blocks, [0])
    holder.pause()
    claim.pull(blocks)
    eventually(lambda: courier.cache.references(blocks[0]) == 1)
    assert "silent for 3 s" in str(caught(claim.finish))


@pytest.mark.parametrize("transport", ["auto"])
@pytest.mark.parametrize("end", ["finish", "abort"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in finalizers
def test_the_holder_is_told_wherever_the_end_of_a_claim_is_interrupted(side, end):
    (sender, sender_blocks), (receiver, blocks) = side(lease_s=500), side()
    for position in itertools.count():
        lease = sender.lend(sender_blocks, 1)
        claim = receiver.claim(lease.ticket)
        claim.pull(blocks[:1])
        claim.wait()
        receiver.cache.retain(blocks[:1])  # so that a second release would show
        held = receiver.cache.references(blocks[0])
        was_interrupted = interrupted(position, getattr(claim, end))
        claim.abort()
        assert join(lease, 20) and not receiver._claims
        assert (lease.error() is None) == (claim._state._failure is None)
        assert receiver.cache.references(blocks[0]) >= held - 1
        if not was_interrupted:
            break
    assert position > 20
