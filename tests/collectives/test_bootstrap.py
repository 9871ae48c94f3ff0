"""Unauthenticated peers at a job's sockets, and a rank's connection to its coordinator."""

import pickle
from contextlib import closing

import numpy as np
import pytest
import zmq

import collectives
import hixl
from collectives.bootstrap.coordinator import Coordinator
from collectives.bootstrap.messages import Gather, Join
from collectives.bootstrap.session import Session
from hixl.base.codec import VERSION, encode
from hixl.base.settings import Settings
from hixl.rpc.zeromq_socket import MAX_FRAME_BYTES
from hixl.transport.addresses import LOOPBACK, Address
from hixl.transport.network import Network
from launcher import spawn
from tests.support import eventually

SETTINGS = Settings(secret="this job's secret")


def send_junk(kind, address, messages):
    with zmq.Context() as context:
        for frames in messages:
            with context.socket(kind) as outsider:
                outsider.linger = 200
                outsider.connect(f"tcp://{address}")
                outsider.send_multipart(frames)
                assert kind == zmq.PUSH or not outsider.poll(50), (
                    "an unauthenticated peer got a reply"
                )


def test_the_coordinator_refuses_unknown_peers_and_serves_on():
    with closing(Coordinator(Address(LOOPBACK, 0), SETTINGS)) as coordinator:
        address, meeting = coordinator.address, Gather("key", (0,), b"value")
        forged = encode(("Gather", 1, Gather("key", (0,), b"forged")))
        junk = [
            [b""],
            [pickle.dumps(print)],
            [forged],
            [b"a", b"b"],
            [bytes(MAX_FRAME_BYTES + 2000)],
        ]
        send_junk(zmq.DEALER, address, junk)
        with (
            closing(Network(address, Settings(secret="another job's secret"))) as network,
            pytest.raises(hixl.UsageError, match="has another secret"),
        ):
            Session(network, 0, 10)
        with (
            closing(Network(address, SETTINGS)) as network,
            closing(Session(network, 0, 10)) as own,
        ):
            with pytest.raises(hixl.UsageError, match="rank 0 has already joined"):
                Session(network, 0, 10)
            assert own.gather(meeting, 10).values == (b"value",)


def test_data_sockets_ignore_unknown_peers_and_listen_on_loopback_only():
    def rank():
        import psutil

        comm = collectives.init()
        address = Address(*comm._links.addresses[comm.rank])
        hello = bytes(16) + (1 - comm.rank).to_bytes(4, "little") + b"\1\0\0\0"  # with no token
        junk = [[b"x"], [hello], [b"token", b"\x93\x01\x00\x00", b"data"], [bytes(1 << 20)]]
        send_junk(zmq.PUSH, address, junk)
        send_junk(zmq.DEALER, address, junk)
        comm.barrier()
        peer, incoming = 1 - comm.rank, np.zeros(3)
        comm.batch([collectives.Send(np.ones(3), peer), collectives.Recv(incoming, peer)])
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        return comm.all_reduce(incoming).tolist(), listening

    assert spawn(rank, [1, 1]) == [([2, 2, 2], {LOOPBACK})] * 2


def test_a_process_keeps_nothing_of_the_jobs_that_it_has_left(start_process):
    process = start_process()
    process.run("""
        import gc, weakref
        from collectives.api.joining import JobConnection
        from hixl.base.settings import Settings
        connections, hooks = weakref.WeakSet(), set()
        for _ in range(3):
            connections.add(connection := JobConnection.for_world(Settings()))
            connection.close()
            hooks.add(sys.excepthook)
        del connection
        gc.collect()
    """)
    assert process("len(connections), len(hooks)") == (0, 1)


def test_a_rank_that_goes_before_its_hello_is_read_counts_as_lost(start_process):
    host = start_process(HIXL_SECRET=SETTINGS.secret)
    host.run("""
        from collectives.bootstrap.coordinator import Address, Coordinator, Settings
        coordinator = Coordinator(Address("127.0.0.1", 0), Settings.from_environment())
    """)
    address = Address(*host("tuple(coordinator.address)"))
    for party in range(8):
        network = Network(address, SETTINGS)
        with closing(network), network.socket(zmq.DEALER, MAX_FRAME_BYTES, linger=5000) as rank:
            network.connect(rank, address)
            rank.send(encode(("hello", 0, (VERSION, b"no token"))))
            rank.recv()  # a refusal, so the connection stands
            host.pause()
            token = network.token("rpc", "coordinator", address.port)
            rank.send(encode(("hello", 0, (VERSION, token))))
            rank.send(encode(("Join", 1, Join(party, 0, ()))))
        host.resume()
    eventually(lambda: host("sorted(coordinator._lost)") == list(range(8)))
