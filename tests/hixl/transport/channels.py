"""Helpers that make both ends of each kind of channel in one process, and ZMTP frames."""

import select
import time
from contextlib import ExitStack, closing, contextmanager

from hixl._native import Channel, Transport
from hixl.base.segment import Segment
from hixl.base.settings import Settings
from hixl.base.units import KiB
from hixl.transport.addresses import LOOPBACK, Address
from hixl.transport.network import Network

KINDS = ("ring", "tcp", "curve")
RING_BYTES = 512 * KiB
MAX_PAYLOAD_BYTES = 100 * KiB  # which fits a ring
WINDOW_BYTES = 512 * KiB

GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(20, b"\0") + bytes(32)
READY = b"\x04\x1c\x05READY\x0bSocket-Type\x00\x00\x00\x06DEALER"


def frame(body, more=False, long=False):
    if long or len(body) > 255:
        return bytes([more | 2]) + len(body).to_bytes(8) + body
    return bytes([more, len(body)]) + body


@contextmanager
def transport_of(kind, secret="a secret for channels"):
    if kind == "tcp":
        yield Transport.tcp(MAX_PAYLOAD_BYTES, 0)
        return
    with closing(Network(Address(LOOPBACK, 0), Settings(secret=secret))) as network:
        network._encrypted = True  # as for an address other than loopback
        yield network.transport(MAX_PAYLOAD_BYTES, WINDOW_BYTES)


@contextmanager
def connected(kind):
    """Yield the end that connected, and the end that was accepted."""
    with ExitStack() as stack:
        if kind == "ring":
            segment = Segment.create(4 * KiB + 2 * RING_BYTES, "test")
            near, far = (Channel.ring(segment.mapping, side, RING_BYTES) for side in (0, 1))
            stack.callback(near.close)
        else:
            transport = stack.enter_context(transport_of(kind))
            listener = stack.enter_context(closing(transport.listen(LOOPBACK, 0)))
            near = stack.enter_context(closing(transport.connect(LOOPBACK, listener.port)))
            near.send(b"first", [])  # a ROUTER knows of a peer only by its messages
            far = until(listener.accept, near)
            assert receive(far, near) == (b"first", b"")
        stack.callback(far.close)
        yield near, far


def until(attempt, *senders):
    """Repeat `attempt` until its result is not None or False, and keep flushing the `senders`."""
    deadline = time.monotonic() + 20
    while (result := attempt()) is None or result is False:
        assert time.monotonic() < deadline, "timed out"
        for sender in senders:
            sender.flush()
        time.sleep(0)
    return result


def receive(channel, *senders):
    header, _, _ = until(channel.peek, *senders)
    payload = until(channel.view, *senders)
    channel.pop()
    return header, payload


def sleep_on(channel, reads, attempt, timeout_s):
    """Sleep as a waiting thread does. Return False if the sleep timed out."""
    is_ready, watched = channel.watch(reads)
    poller = select.poll()
    for fd, events in watched:
        poller.register(fd, events)
    return bool(is_ready or attempt() or poller.poll(timeout_s * 1000))
