"""The native channel against a real libzmq, and against raw ZMTP bytes."""

import random
import socket
import time
from contextlib import closing

import pytest
import zmq

from hixl._native import LinkState, Transport
from hixl.transport.addresses import LOOPBACK
from tests.hixl.transport.channels import GREETING, READY, frame, receive, until

MAX_BYTES = 1 << 20
MESSAGES = [
    (b"h", b""),
    (b"h" * 255, b"p" * 255),
    (b"h" * 256, b"p" * 256),
    (b"h", b"p" * MAX_BYTES),
]


@pytest.fixture
def listener():
    with closing(Transport.tcp(MAX_BYTES, 0).listen(LOOPBACK, 0)) as listening:
        yield listening


@pytest.fixture
def context():
    with zmq.Context() as made:
        made.linger = 0
        yield made


def echo_messages(channel, peer, route=()):
    for header, payload in MESSAGES:
        frames = [header, payload] if payload else [header]
        channel.send(header, [payload])
        until(lambda: peer.poll(0) or None, channel)
        received = peer.recv_multipart()
        route = received[: len(received) - len(frames)]
        assert received[len(route) :] == frames
        peer.send_multipart([*route, *frames])
        assert receive(channel) == (header, payload)


def test_a_pyzmq_dealer_can_connect_to_the_channel(listener, context):
    with context.socket(zmq.DEALER) as peer:
        peer.connect(f"tcp://{LOOPBACK}:{listener.port}")
        with closing(until(listener.accept)) as channel:
            echo_messages(channel, peer)


@pytest.mark.parametrize("kind", [zmq.DEALER, zmq.ROUTER])
def test_the_channel_can_connect_to_a_pyzmq_socket(context, kind):
    with context.socket(kind) as peer:
        port = peer.bind_to_random_port(f"tcp://{LOOPBACK}")
        with closing(Transport.tcp(MAX_BYTES, 0).connect(LOOPBACK, port)) as channel:
            echo_messages(channel, peer)


def test_the_channel_answers_heartbeats(listener, context):
    with context.socket(zmq.DEALER) as peer:
        peer.heartbeat_ivl, peer.heartbeat_timeout = 20, 500
        peer.connect(f"tcp://{LOOPBACK}:{listener.port}")
        with closing(until(listener.accept)) as channel:
            deadline = time.monotonic() + 1.2
            until(lambda: channel.peek() or time.monotonic() > deadline)
            echo_messages(channel, peer)


def test_a_stream_may_be_cut_anywhere(listener):
    stream = GREETING + READY + b"\x04\x06\x05OTHER" + frame(b"one", more=True, long=True)
    stream += frame(b"x" * 300) + frame(b"two", more=True) + frame(b"") + frame(b"three")
    for seed in range(30):
        rng, received, done = random.Random(seed), [], 0
        with socket.create_connection((LOOPBACK, listener.port)) as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with closing(until(listener.accept)) as channel:
                while len(received) < 3:
                    done += peer.send(stream[done : done + rng.randint(1, 1 + seed)])
                    if (message := channel.peek()) and (payload := channel.view()) is not None:
                        received.append((message[0], payload))
                        channel.pop()
                    assert channel.state is LinkState.OPEN
        assert received == [(b"one", b"x" * 300), (b"two", b""), (b"three", b"")]


@pytest.mark.parametrize(
    "stream",
    [
        b"GET / HTTP/1.1\r\n",
        GREETING.replace(b"\x03\x01", b"\x02\x00"),
        GREETING.replace(b"NULL\0", b"PLAIN"),
        GREETING + frame(b"a message before READY"),
        GREETING + READY + frame(b"1", more=True) + frame(b"2", more=True) + frame(b"3"),
        GREETING + READY + b"\x02" + (1 << 63).to_bytes(8),
        GREETING + READY + frame(b"h", more=True) + b"\x02" + (MAX_BYTES + 1).to_bytes(8),
    ],
    ids=range(7),
)
def test_a_peer_that_breaks_the_format_is_disconnected(listener, stream):
    with socket.create_connection((LOOPBACK, listener.port)) as peer:
        peer.sendall(stream)
        with closing(until(listener.accept)) as channel:
            until(lambda: channel.peek() is None and channel.state is LinkState.BROKEN)
