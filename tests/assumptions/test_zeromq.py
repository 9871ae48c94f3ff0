import signal
import socket
import threading
import time
from contextlib import closing

import pytest
import zmq

import collectives
from collectives.bootstrap.coordinator import Coordinator
from collectives.bootstrap.session import Session
from hixl import UsageError, WaitTimeoutError, rpc
from hixl.base.settings import Settings
from hixl.rpc import InUseError
from hixl.rpc.reactor import current_reactor
from hixl.transport.addresses import LOOPBACK, Address
from hixl.transport.network import Network
from launcher import spawn
from tests.support import HOST_IPS, caught, eventually, reserved_port


def test_a_peer_that_holds_the_gil_under_a_full_window_is_not_disconnected(hosts, start_process):
    env = {"HIXL_HEARTBEAT_TIMEOUT": "1", "HIXL_SECRET": "the secret of both hosts"}
    target, reader = (start_process(*host, **env) for host in hosts)
    target.run(f"""
        import ctypes
        region = hixl.Engine(listen="{HOST_IPS[0]}:0").register(np.ones(1, "u1"))
    """)
    reader.run(f"""
        engine = hixl.Engine()
        remote = engine.open({target("region.descriptor")})
        read = lambda: engine.read(bytearray(1), 0, remote, 0, 1)
    """)
    target.submit("print(0, flush=True) or ctypes.PyDLL(None).usleep(1_600_000)")
    target.result()
    assert reader("{each.wait() for each in [read() for _ in range(64)]}") == {None}


def test_a_signal_does_not_cut_short_the_wait_for_unsent_messages():
    network = Network(Address(LOOPBACK, 0), Settings())
    usual = signal.signal(signal.SIGUSR1, lambda *_: None)
    timer = threading.Timer(0.02, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    with reserved_port() as nobody:
        sender, since = network.socket(zmq.PUSH, 1), time.monotonic()
        network.connect(sender, Address(*nobody.getsockname()))
        sender.send(b"unsent")
        sender.close(linger=300)
        timer.start()
        network.close()
    waited_s = time.monotonic() - since
    timer.join()
    signal.signal(signal.SIGUSR1, usual)
    assert waited_s > 0.25


@pytest.mark.slow
def test_signals_do_not_fail_listening_or_connecting(hosts, start_process):
    process = start_process(*hosts[0], HIXL_TRANSPORT="zmq")
    process.run(f"""
        import signal
        from hixl import rpc
        from hixl.transport.addresses import Address
        target, server = hixl.Engine(listen="{HOST_IPS[0]}:0"), rpc.Endpoint("test", {{}})
        server.listen_tcp(Address("{LOOPBACK}", 0))
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        with rpc.Endpoint("test", {{}}) as client:
            for _ in range(200):
                with hixl.Engine(listen="{HOST_IPS[0]}:0") as engine:
                    engine.connect(target.address)
                client.connect(server.descriptor, "the server").close()
        signal.setitimer(signal.ITIMER_REAL, 0)
    """)


def test_a_listener_closes_after_more_unread_events_than_zeromqs_default_queue(start_process):
    start_process().run(f"""
        from {__name__} import close_after_many_connections
        close_after_many_connections()
    """)


def close_after_many_connections():
    def keep_the_reactor_busy():
        for _ in range(1100):  # two events each
            with socket.create_connection(server.address, 10) as peer:
                peer.recv(1)
        server.stop_listening()

    server = rpc.Endpoint("test", {})
    server.listen_tcp(Address(LOOPBACK, 0), needs_secret=False)
    current_reactor().submit(keep_the_reactor_busy).wait(60)


@pytest.mark.slow
def test_connecting_waits_for_a_listener_that_is_paused_for_over_30_s(hosts, start_process):
    target, client = (start_process(*host) for host in hosts)
    target.run(f"""
        from collectives.bootstrap.coordinator import Address, Coordinator, Settings
        coordinator = Coordinator(Address("{HOST_IPS[0]}", 29400), Settings())
        engine = hixl.Engine(listen="{HOST_IPS[0]}:29401")
    """)
    client.run(f"""
        from concurrent.futures import ThreadPoolExecutor
        from {__name__} import Address, Network, Session, Settings
        engine, threads = hixl.Engine(), ThreadPoolExecutor()
        network = Network(Address("{HOST_IPS[0]}", 29400), Settings())
    """)
    target.pause()
    client.run(f"""
        waits = [threads.submit(Session, network, 0, 60)]
        waits.append(threads.submit(engine.connect, "{HOST_IPS[0]}:29401"))
        time.sleep(32)
    """)
    target.resume()
    assert client("[repr(each.exception()) for each in waits]") == ["None", "None"]


def test_a_session_does_not_reconnect_to_a_lost_coordinators_port():
    settings = Settings(secret="this job's secret")
    with reserved_port() as successor:
        address = Address(*successor.getsockname())
        coordinator = Coordinator(address, settings)
        with closing(Network(address, settings)) as network:
            with closing(coordinator):
                session = Session(network, 0, 10)
            with closing(session):
                eventually(lambda: session.is_disconnected)
                time.sleep(0.1)  # for ZeroMQ's own thread to notice the disconnection
                successor.listen()
                successor.settimeout(0.4)
                assert session.is_disconnected and type(caught(successor.accept)) is TimeoutError


def test_only_an_address_or_rank_that_is_taken_raises_in_use_error():
    settings = Settings(secret="this job's secret")
    with closing(Coordinator(Address(LOOPBACK, 0), settings)) as coordinator:
        with pytest.raises(InUseError):
            Coordinator(coordinator.address, settings)
        with (
            closing(Network(coordinator.address, settings)) as network,
            closing(Session(network, 0, 10, attempt=1)),
        ):
            assert type(caught(Session, network, 0, 10, attempt=1)) is InUseError
            assert type(caught(Session, network, 1, 10, attempt=0)) is UsageError


def test_a_wait_across_servers_ends_under_a_ticking_timer():
    def rank():
        comm = collectives.init()
        side, comm.timeout_s, error = comm.split(0), 0.3, None
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
            error = caught(comm.barrier)
            signal.setitimer(signal.ITIMER_REAL, 0)
        side.barrier()
        return error

    assert isinstance(spawn(rank, [1, 1], timeout_s=60)[0], WaitTimeoutError)
