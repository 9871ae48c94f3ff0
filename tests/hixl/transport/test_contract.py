"""Every kind of channel keeps the contract in `native/transport/channel.hpp`."""

import random
import threading
from collections import deque

import pytest

from hixl._native import LinkState
from hixl.transport.addresses import LOOPBACK
from tests.hixl.transport.channels import (
    KINDS,
    MAX_PAYLOAD_BYTES,
    connected,
    receive,
    sleep_on,
    transport_of,
    until,
)
from tests.support import reserved_port

NETWORKS = pytest.mark.parametrize("kind", KINDS[1:])


@pytest.fixture(params=[(kind, way) for kind in KINDS for way in (1, -1)], ids=str)
def ends(request):
    """The sender and the receiver, in both directions."""
    kind, way = request.param
    with connected(kind) as both:
        yield both[::way]


def fill(sender):
    """Send until a backlog remains. Return the number of messages sent."""
    for count in range(1, 10_000):
        sender.send(count.to_bytes(4), [bytes([count % 251]) * MAX_PAYLOAD_BYTES])
        if sender.flush() > 4 * MAX_PAYLOAD_BYTES:
            return count
    raise AssertionError("nothing holds the sender back")


def take(receiver, sender, rng, expected):
    """Receive one message by a random mix of `read` and `view`, and perhaps only in part."""
    header, payload = expected
    assert until(receiver.peek, sender) == (header, len(payload), len(payload))
    done = 0
    while done < len(payload) and rng.random() < 0.8:
        target = bytearray(rng.choice([1, 100, 20_000, 200_000]))
        count = until(lambda: receiver.read(target) or None, sender)  # noqa: B023
        assert target[:count] == payload[done : done + count] and not any(target[count:])
        done += count
    assert receiver.peek() == (header, len(payload), len(payload) - done)
    if rng.random() < 0.7:
        assert until(receiver.view, sender) == payload[done:]
    receiver.pop()


def test_messages_arrive_whole_and_in_order_however_they_are_sent_and_read(ends):
    (sender, receiver), rng, sent = ends, random.Random(0), deque()
    sizes = [0, 1, 15, 255, 256, 1000, 16_383, 16_385, 70_000, MAX_PAYLOAD_BYTES]
    for _ in range(150):
        for _ in range(rng.choice([1, 1, 3, 12])):
            header = rng.randbytes(rng.choice([1, 24, 255, 256, 8000]))
            payload = bytearray(rng.randbytes(rng.choice(sizes)))
            cuts = sorted(rng.choices(range(len(payload) + 1), k=rng.choice([0, 1, 5, 2000])))
            parts = zip([0, *cuts], [*cuts, len(payload)], strict=True)
            sender.send(header, [memoryview(payload)[start:stop] for start, stop in parts])
            sent.append((header, bytes(payload)))
            payload[:] = bytes(len(payload))  # the sender may reuse its memory at once
        for _ in range(rng.randint(0, len(sent))):
            take(receiver, sender, rng, sent.popleft())
    while sent:
        take(receiver, sender, rng, sent.popleft())
    assert receiver.peek() is None and until(sender.has_delivered)


def test_a_receiver_that_does_not_read_holds_the_sender_back_and_loses_nothing(ends):
    sender, receiver = ends
    count = fill(sender)
    assert not sender.has_room(MAX_PAYLOAD_BYTES) and not sender.has_delivered()
    for number in range(1, count + 1):
        expected = number.to_bytes(4), bytes([number % 251]) * MAX_PAYLOAD_BYTES
        assert receive(receiver, sender) == expected
    assert until(lambda: sender.has_room(MAX_PAYLOAD_BYTES)) and sender.flush() == 0


def test_a_full_direction_does_not_hold_up_the_other(ends):
    sender, receiver = ends
    fill(sender)
    receiver.send(b"back", [b"again"])
    assert receive(sender, receiver) == (b"back", b"again")


def test_a_sleeping_receiver_is_woken_by_a_message_and_not_before(ends):
    sender, receiver = ends
    until(lambda: not sleep_on(receiver, True, receiver.peek, 0.02))
    (later := threading.Timer(0.05, sender.send, [b"wake up", []])).start()
    assert sleep_on(receiver, True, receiver.peek, 20)
    later.join()
    assert receive(receiver) == (b"wake up", b"")


def test_a_sleeping_sender_is_woken_by_room_and_not_before(ends):
    sender, receiver = ends
    fill(sender)

    def has_moved():
        return sender.flush() != sender.flush()

    # Until the kernel's buffers have stopped growing.
    while sleep_on(sender, False, has_moved, 0.1):
        fill(sender)

    def read_until_woken():
        while not is_woken.wait(0.001):
            if receiver.peek() and receiver.view() is not None:
                receiver.pop()

    backlog, is_woken = sender.flush(), threading.Event()
    (later := threading.Timer(0.05, read_until_woken)).start()
    try:
        assert sleep_on(sender, False, lambda: sender.flush() < backlog, 20)
    finally:
        is_woken.set()
        later.join()


def test_a_header_is_never_empty_or_too_long(ends):
    for header in (b"", bytes(1 << 20)):
        with pytest.raises(ValueError, match=r"header|does not fit"):
            ends[0].send(header, [])


@NETWORKS
def test_messages_from_before_a_disconnection_can_be_read_and_later_sends_are_dropped(kind):
    with transport_of(kind) as transport:
        listener = transport.listen(LOOPBACK, 0)
        near = transport.connect(LOOPBACK, listener.port)
        near.send(b"first", [])
        far = until(listener.accept, near)
        receive(far, near)
        far.send(b"last", [b"payload"])
        until(near.peek, far)
        far.close(), listener.close()
        assert receive(near) == (b"last", b"payload")
        until(lambda: near.peek() is None and near.state is LinkState.DISCONNECTED)
        near.send(b"dropped", [bytes(1000)])
        assert near.flush() == 0 and not near.has_room(1)
        near.close()


@NETWORKS
def test_a_refused_connection_is_not_reported_as_a_disconnection(kind):
    with transport_of(kind) as transport, reserved_port() as unused:
        channel = transport.connect(*unused.getsockname())
        until(lambda: channel.peek() is None and channel.state is not LinkState.OPEN)
        assert channel.state is LinkState.REFUSED
        channel.close()


@NETWORKS
def test_a_payload_past_the_limit_ends_the_link(kind):
    with connected(kind) as (near, far):
        near.send(b"too much", [bytes(2 * MAX_PAYLOAD_BYTES)])
        until(
            lambda: (far.peek(), near.peek()) == (None, None) and near.state != LinkState.OPEN, near
        )


@pytest.mark.parametrize(("kind", "secret"), [("tcp", ""), ("curve", "another job's secret")])
def test_an_encrypted_listener_accepts_no_peer_without_the_secret(kind, secret):
    with transport_of("curve") as ours, transport_of(kind, secret) as theirs:
        listener = ours.listen(LOOPBACK, 0)
        client = theirs.connect(LOOPBACK, listener.port)
        client.send(b"first", [])
        until(lambda: client.peek() is None and client.state is not LinkState.OPEN, client)
        assert listener.accept() is None
        client.close(), listener.close()
