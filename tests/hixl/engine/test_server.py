"""An engine's server and client, each facing a peer that violates the protocol."""

import threading

import numpy as np
import pytest
import zmq
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hixl
from hixl._native import ReplyCode
from hixl.engine import messages
from hixl.engine.messages import CODEC, Descriptor, Refused
from tests.hixl.engine import wire
from tests.hixl.engine.wire import READ, WRITE, control, transfer
from tests.support import reserved_port


@pytest.fixture
def memory():
    return np.zeros(1 << 20, "u1")


@pytest.fixture
def ask(engine):
    """Sends raw frames to the engine, and returns the frames of its reply, or None."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(f"tcp://{engine.address}")

        def ask(*frames, wait_ms=10_000):
            socket.send_multipart(frames)
            return socket.recv_multipart() if socket.poll(wait_ms) else None

        yield ask


def still_serves(region, memory):
    with hixl.Engine(transport="zmq") as other:
        other.read(
            seen := np.ones_like(memory), 0, other.open(region.descriptor), 0, seen.nbytes
        ).wait()
    return not seen.any() and not memory.any()


def test_bad_requests_are_refused_whole_and_service_goes_on(engine, ask, memory):
    region, frozen = engine.register(memory), engine.register(memory, writable=False)
    token, frozen_token = (Descriptor.decode(each.descriptor).token for each in (region, frozen))
    key, me = Descriptor.decode(engine.descriptor).key, engine.descriptor
    controls = [
        ("not a hixl message", b"\xc1"),
        ("not a request", messages.Accepted()),
        ("another secret", messages.Hello(bytes(16))),
        ("another secret", messages.Describe(b"", token, "")),
        ("another secret", messages.Notify(bytes(16), "me", me, b"")),
        ("too long", messages.Notify(key, "me" * 200, me, b"")),
        ("descriptor", messages.Notify(key, "me", b"junk", b"")),
    ]
    for cause, message in controls:
        answer = CODEC.decode(ask(*control(message))[1])
        assert isinstance(answer, Refused) and cause in answer.reason, (cause, answer)
    transfers = [
        (ReplyCode.MALFORMED, b"\xc1"),
        (ReplyCode.MALFORMED, transfer(7, token, (0, 1))),
        (ReplyCode.MALFORMED, transfer(READ, token) + b"123"),
        (ReplyCode.MALFORMED, transfer(READ, token, *[(0, 0)] * 1000)),
        (ReplyCode.STALE, transfer(WRITE, token ^ 2, (0, 1)), b"x"),
        (ReplyCode.READ_ONLY, transfer(WRITE, frozen_token, (0, 1)), b"x"),
        (ReplyCode.OUTSIDE, transfer(WRITE, token, (0, 1), (memory.nbytes, 1)), b"xx"),
        (ReplyCode.OUTSIDE, transfer(WRITE, token, (0, 1), (2**64 - 1, 2)), b"xxx"),
        (ReplyCode.SIZE_MISMATCH, transfer(WRITE, token, (0, 1))),
        (ReplyCode.SIZE_MISMATCH, transfer(WRITE, token, (0, 2)), b"x"),
        (ReplyCode.SIZE_MISMATCH, transfer(READ, token, (0, memory.nbytes))),
    ]
    for code, *frames in transfers:
        (header,) = ask(*frames)
        assert wire.verdict_of(header) is code, frames
    assert ask(transfer(READ, token, (5, 2), (0, 1))) == [wire.answer(1), bytes(3)]
    assert ask(transfer(WRITE, token, (0, 1 << 20)), b"x" * (1 << 20), wait_ms=300) is None
    assert still_serves(region, memory) and engine.notifications() == []


def test_damaged_requests_and_descriptors_are_always_refused(engine, ask, memory):
    region = engine.register(memory, writable=False)
    request = transfer(WRITE, Descriptor.decode(region.descriptor).token, (0, 1))

    @settings(
        derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.integers(0, 25), st.binary(min_size=1, max_size=9), st.integers(0, 3))
    def damage(at, junk, num_dropped):
        header, descriptor = (
            x[:at] + junk + x[at + num_dropped :] for x in (request, region.descriptor)
        )
        code, *data = ask(header, b"x")
        is_refused = data and isinstance(CODEC.decode(data[0]), Refused)
        assert is_refused or wire.verdict_of(code) is not ReplyCode.ACCEPTED
        if descriptor != region.descriptor:
            with pytest.raises(hixl.UsageError, match="damaged"):
                engine.open(descriptor)

    damage()
    assert still_serves(region, memory)


@pytest.mark.parametrize(
    "answer",
    [
        lambda serial: [wire.answer(serial), b"short"],
        lambda serial: [wire.answer(serial)],
        lambda serial: [wire.answer(serial + 1), b"12345678"],
        lambda serial: [wire.answer(serial, code=99)],
        lambda serial: [b"\xc1"],
    ],
)
def test_a_wrong_reply_fails_the_read_and_writes_nothing(engine, answer):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.rcvtimeo = 10_000
        port = socket.bind_to_random_port("tcp://127.0.0.1")

        def pretend():
            for reply in (
                lambda n: [
                    wire.answer(n),
                    CODEC.encode(messages.Welcome("odd", "", "", 0, b"")),
                ],
                lambda n: [wire.answer(n), CODEC.encode(messages.Described(1, 8, True, 0, 0))],
                answer,
            ):
                route, header, *_ = socket.recv_multipart()
                socket.send_multipart([route, *reply(wire.serial_of(header))])

        (thread := threading.Thread(target=pretend)).start()
        remote, mine = engine.open(Descriptor("127.0.0.1", port, b"k", 1).encode()), bytearray(8)
        with pytest.raises(hixl.PeerLostError, match="'odd' violates the protocol"):
            engine.read(mine, 0, remote, 0, 8).wait(10)
        thread.join()
    assert not any(mine)


def test_addresses_that_cannot_work_are_explained(engine, start_process):
    assert engine.address.startswith("127.0.0.1:")
    with reserved_port() as holder, pytest.raises(hixl.PeerLostError, match="nothing listens"):
        engine.connect(f"127.0.0.1:{holder.getsockname()[1]}")
    other = start_process(HIXL_SECRET="not the secret of this user")
    with pytest.raises(hixl.UsageError, match="secret"):
        engine.connect(other("hixl.Engine(listen='127.0.0.1:0').address"))
    for listen, cause in (
        (engine.address, "already in use"),
        ("0.0.0.0:0", "connect to"),
        ("x", "PORT"),
    ):
        with pytest.raises(hixl.UsageError, match=cause):
            hixl.Engine(listen=listen)
    with pytest.raises(hixl.UsageError, match="needs a region's"):
        engine.open(engine.descriptor)
