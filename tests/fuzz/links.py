"""The parsers of the native core, each behind a real socket. See `parsers.py`."""

import socket
import struct
from contextlib import ExitStack, closing, contextmanager
from itertools import count

import numpy as np
import zmq

import hixl
from collectives.api.joining import JobConnection
from collectives.api.operations import Operations
from collectives.runtime import tuning
from collectives.runtime.group import Group
from collectives.runtime.links import SLOT_BYTES
from collectives.runtime.supervisor import Supervisor
from collectives.runtime.topology import Topology
from hixl._native import Core, LinkState, ReplyCode, Transport
from hixl.base.segment import Segment
from hixl.base.settings import Settings
from hixl.engine import messages
from hixl.transport.addresses import LOOPBACK
from tests.fuzz import forms
from tests.fuzz.forms import Parser
from tests.hixl.engine import wire
from tests.hixl.transport.channels import GREETING, READY, frame, receive, until


def zmtp_frames(folder):
    """For any input, no message is longer than its limit or than what was sent."""
    with closing(Transport.tcp(1000, 0).listen(LOOPBACK, 0)) as listener:

        def read(data):
            with socket.create_connection((LOOPBACK, listener.port)) as peer:
                peer.sendall(data := data[:30_000])
                peer.shutdown(socket.SHUT_WR)
                with closing(until(listener.accept)) as channel:
                    assert num_bytes_in(channel) <= len(data)

        ping = b"\x04\x0a\x04PING\x00\x01abc"
        two = frame(b"header", more=True) + frame(b"x" * 300) + frame(b"alone", long=True)
        yield Parser([GREETING + READY + two + ping + two, GREETING + READY + two], read, error=())


def num_bytes_in(channel):
    total = 0
    for turn in count():
        if (message := channel.peek()) is not None:
            assert message[1] <= 1000
            total += channel.read(bytearray(turn % 7 * 30))
            if (rest := channel.view()) is not None:
                total += len(message[0]) + len(rest)
                channel.pop()
                continue
        if channel.state is not LinkState.OPEN:
            return total
    raise AssertionError


@contextmanager
def engine_client():
    """Each request is answered, and nothing beside the region is touched."""
    memory = np.zeros(300, "u1")
    with hixl.Engine() as engine, zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        region = engine.register(memory[100:200], name="name")
        dealer.linger, dealer.rcvtimeo = 0, 60_000
        dealer.connect(f"tcp://{engine.address}")

        def request(*frames):
            dealer.send_multipart(frames)
            answer = dealer.recv_multipart()
            assert not memory[:100].any() and not memory[200:].any()
            return answer

        yield request, messages.Descriptor.decode(region.descriptor)


def engine_controls(folder):
    with engine_client() as (request, descriptor):

        def read(data):
            _, answer = request(*wire.control(data[: messages.MAX_PAYLOAD_BYTES]))
            if isinstance(answer := messages.CODEC.decode(answer), messages.Refused):
                raise hixl.UsageError(answer.reason)

        key = descriptor.key
        notify = messages.Notify(key, "sender", descriptor.encode(), b"message")
        requests = [messages.Hello(key), messages.Describe(key, 0, "name"), notify]
        yield Parser(list(map(messages.CODEC.encode, requests)), read, forms.MSGPACK)


def engine_transfers(folder):
    with engine_client() as (request, descriptor):

        def read(data):
            header, *_ = request(data[:16_000], *[b"\xff" * 7] * data.startswith(b"\2"))
            if (code := wire.verdict_of(header)) is not ReplyCode.ACCEPTED:
                raise hixl.UsageError(code.name)

        extents = (10, 4), (97, 3)
        kinds = wire.READ, wire.WRITE
        yield Parser([wire.transfer(kind, descriptor.token, *extents) for kind in kinds], read)


@contextmanager
def rank_with_a_fake_peer(session):
    """Rank 1's operations, and a bare channel on which the test plays rank 0."""
    with ExitStack() as stack:
        group, transport = Group(session, "fuzzed", [0], 60), Transport.tcp(1 << 20, 0)
        group.size, group.members, group.rank = 2, (0, 0), 1
        group.steps = group.trace.steps = type(group.steps)(group.steps.entry, [0, 0])
        supervisor, listener = Supervisor(group), transport.listen(LOOPBACK, 0)
        peer = stack.enter_context(closing(transport.connect(LOOPBACK, listener.port)))
        core = Core(
            *(group.steps, supervisor, 1, [0, 1]),
            *(Segment.create(Core.shared_bytes(1, SLOT_BYTES), "test"), SLOT_BYTES, False, False),
            *(tuning.to_native(tuning.default_table(Topology([0, 1]))), print, []),
            *([(LOOPBACK, 0, bytes(16), bytes(16))] * 2, transport, listener),
        )
        stack.callback(core.close, 0, [0])
        peer.send(bytes(20) + b"\1\0\0\0", [])  # a hello, for sends and receives
        receive(peer, peer)
        yield Operations(1, 2, core, supervisor.start), peer


def messages_of_a_peer(folder):
    """With a send and two receives pending, nothing beside the receives' arrays is touched."""
    eager, envelope, loan, pull, copying, data, refund, retract, refuse = range(9)

    def header(kind, id, tag=0, number=0, dtype=b""):
        return struct.pack("<QqQq", kind | id << 8, tag, number, 0) + dtype

    def read(mutant):
        memory = np.zeros(300, "u1")
        with rank_with_a_fake_peer(world.session) as (rank, peer):
            works = [
                rank.send(np.zeros(200_000, "u1"), 0),
                rank.recv(memory[100:108], 0, 1),
                rank.recv(memory[108:120], 0, 2),
                last := rank.recv(bytearray(0), 0, 3),
            ]
            peer.send(header(envelope, 7, 2, 12, b"uint8"), [])
            for nbytes in (8, 5, 16):  # together, more than either receive has room for
                peer.send(mutant[:16_000] or b"?", [b"\xff" * nbytes])
            peer.send(header(eager, 1 << 50, 3, 0, b"uint8"), [])
            until(last._task.has_ended, peer)
        assert all(work._task.has_ended() for work in works)
        assert not memory[:100].any() and not memory[120:].any()

    samples = [
        *(header(eager, 8, 1, 8, b"uint8"), header(loan, 9, 1, 8, b"uint8"), header(data, 7)),
        *(header(pull, 0, 0, 1000), header(refund, 0, 0, 100), header(retract, 7, 2)),
        *(header(refuse, 0), header(copying, 0)),
    ]
    with closing(JobConnection.for_world(Settings())) as world:
        yield Parser(samples, read, error=())
