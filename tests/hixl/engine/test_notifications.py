import asyncio

import numpy as np
import pytest

import hixl
from hixl._native import MAX_WAITING_BYTES
from hixl.base.units import KiB, MiB
from hixl.engine import inbox
from tests.hixl.engine.conftest import Target


@pytest.fixture
def target(start_process):
    return Target(start_process(), "zmq")


def test_a_notification_is_seen_only_after_its_bytes(engine, shared_target):
    remote = engine.open(shared_target.register(8 * MiB))
    for value in range(1, 20):
        shared_target.process.submit(
            "(n := engine.receive())[:2], int(memory[-1]), int(memory.min())"
        )
        mine = np.full(8 * MiB, value, "u1")
        transfer = engine.write(mine, 0, remote, 0, mine.nbytes, notify=f"number {value}")
        assert shared_target.process.result() == (("initiator", b"number %d" % value), value, value)
        transfer.wait()


def test_a_failed_transfer_notifies_nobody(engine, shared_target):
    remote = engine.open(shared_target.register(8))
    shared_target.process("region.close()")
    with pytest.raises(hixl.StaleHandleError):
        engine.write(bytes(8), 0, remote, 0, 8, notify="done").wait()
    remote.peer.notify("only this").wait()
    assert shared_target.process("[n.message for n in engine.notifications()]") == [b"only this"]


def test_the_receiver_can_reply(engine, target):
    engine.connect(target.process("engine.descriptor")).notify(b"ping")
    target.process("engine.connect(engine.receive().sender_descriptor).notify(b'pong').wait()")
    assert engine.receive()[:2] == ("target", b"pong")
    assert engine.notifications() == []
    with pytest.raises(hixl.WaitTimeoutError):
        engine.receive(0.05)


@pytest.mark.slow
def test_the_sender_gets_its_acknowledgement_even_if_the_receiver_exits_at_once(
    engine, start_process
):
    for path in ("mapped", "zmq") * 2:
        target = Target(start_process(), path)
        remote = engine.open(target.register(8))
        target.process.submit("sys.exit(engine.receive() and 0)")
        engine.write(bytes(8), 0, remote, 0, 8, notify="bye").wait()
        assert target.process.wait() == 0


def test_ten_thousand_to_a_paused_peer_arrive_in_order(engine, target):
    peer = engine.connect(target.process("engine.descriptor"))
    target.process.pause()
    sent = [peer.notify(str(number)) for number in range(10_000)]
    assert not sent[0].done()
    target.process.resume()
    sent[-1].wait()
    assert target.process("[int(n.message) for n in engine.notifications()]") == list(range(10_000))


def test_full_queues_refuse_and_recover(engine, target):
    peer, message = engine.connect(target.process("engine.descriptor")), bytes(256 * KiB)
    with pytest.raises(hixl.UsageError, match="holds 262144 bytes, not 262145"):
        peer.notify(message + b"!")

    target.process.pause()
    sent = [peer.notify(message) for _ in range(MAX_WAITING_BYTES // len(message))]
    with pytest.raises(hixl.QueueFullError, match="already waiting for engine 'target'"):
        peer.notify(message)
    target.process.resume()
    sent[-1].wait()
    with pytest.raises(hixl.QueueFullError, match="inbox is full"):
        peer.notify(message).wait()
    assert target.process("len(engine.notifications())") == inbox.MAX_BYTES // len(message)
    peer.notify(message).wait()


def test_a_coroutine_can_wait_and_give_up_without_loss(engine):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.receive_async(), 0.01)
        waiters = [asyncio.create_task(engine.receive_async()) for _ in range(2)]
        for message in "ab":
            await engine.connect(engine.descriptor).notify(message)
        return sorted(each.message for each in await asyncio.gather(*waiters))

    assert asyncio.run(main()) == [b"a", b"b"]
