"""One contract for requests over Unix and ZeroMQ sockets."""

import asyncio
import operator
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

import hixl
from hixl import rpc
from hixl.base.units import KiB, MiB
from hixl.rpc.connection import send_frame
from tests.hixl.rpc.service import Append, Echo, Fail, Later, Note, Pipe, Service, Slow
from tests.support import HOST_IPS, caught, eventually, reserved_port

IMPORTS = "from tests.hixl.rpc.service import *"
WATCHED = ["unix", "descriptor", "address"]


@pytest.fixture
def service():
    with closing(Service()) as service:
        yield service


@pytest.fixture
def connect():
    """Connects in the given way, each time as a new client."""
    with ExitStack() as stack:

        def connect(at, way, handlers=None):
            if way == "blocking":
                return rpc.BlockingConnection(at["unix"], "the service", 10)
            endpoint = stack.enter_context(rpc.Endpoint("test", handlers or {}))
            return endpoint.connect(at[way], "the service")

        yield connect


@pytest.fixture
def remote(start_process):
    process = start_process()
    process.run(f"{IMPORTS}; service = Service()")
    process.at = process("service.at")
    return process


every_way = pytest.mark.parametrize("way", [*WATCHED, "blocking"])
watched_ways = pytest.mark.parametrize("way", WATCHED[:2])


@every_way
def test_messages_keep_their_order_and_threads_get_their_own_replies(service, connect, way):
    client = connect(service.at, way)
    for number in range(3000):  # more than a Unix socket's buffer holds
        client.notify(Note(number))
    assert client.call(Append(3000), 30) == list(range(3001))
    texts = [bytes([number]) * (number * 700) for number in range(200)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda text: client.call(Echo(text), 30), texts)) == texts


@every_way
def test_an_error_fails_one_request_and_nothing_else(service, connect, way):
    class Unknown(rpc.Request[None]):
        pass

    client = connect(service.at, way)
    cases = [
        (Fail("ours"), hixl.QueueFullError, "the cause"),
        (Fail("bug"), hixl.HixlError, "IndexError"),
        (Fail("exit"), hixl.HixlError, "SystemExit"),
        (Fail("unencodable"), hixl.HixlError, "cannot hold a object"),
        (Fail("on a thread"), hixl.HixlError, "ZeroDivisionError"),
        (Echo("text"), hixl.HixlError, "Expected `bytes`, got `str`"),
        (Unknown(), hixl.UsageError, "'Unknown' has no handler"),
        (Echo(bytes(33 * MiB)), hixl.UsageError, "but the limit is"),
    ]
    for request, kind, cause in cases:
        error = caught(client.call, request, 10)
        assert isinstance(error, kind) and cause in str(error)
        assert client.call(Echo(b"next"), 10) == b"next"


@every_way
def test_a_slow_handler_delays_only_its_own_connection(service, connect, way):
    slow, other = connect(service.at, way), connect(service.at, way)
    assert isinstance(caught(slow.call, Slow(), 0.2), hixl.WaitTimeoutError)
    assert service.began.wait(10)
    slow.notify(Note(1))
    assert isinstance(caught(slow.call, Append(2), 0.1), hixl.WaitTimeoutError)
    assert other.call(Append(3), 10) == [3]
    time.sleep(0.2)  # for the cancellation to arrive
    service.release.set()
    assert slow.call(Append(4), 10) == [3, 1, 4]  # the request that timed out has not run


@every_way
def test_a_deadline_includes_the_wait_for_other_threads(remote, connect, way):
    client = connect(remote.at, way)
    client.call(Echo(b""), 10)
    remote.pause()
    since = time.monotonic()
    with ThreadPoolExecutor(16) as threads:
        errors = threads.map(lambda _: caught(client.call, Echo(b"late"), 0.5), range(16))
        assert {type(error) for error in errors} == {hixl.WaitTimeoutError}
    assert time.monotonic() - since < 4  # one after another, they would take 8 s
    remote.resume()
    assert client.call(Echo(b"own"), 10) == b"own"


@watched_ways
def test_a_request_is_a_work(service, connect, way):
    client, called = connect(service.at, way), []
    answered, cancelled, late = (client.request(Later(), limit) for limit in (30, None, 0.1))
    answered.add_done_callback(called.append)
    assert isinstance(caught(late.wait, 10), hixl.WaitTimeoutError) and not answered.done()
    assert cancelled.cancel() and isinstance(caught(cancelled.wait), hixl.AbortedError)
    eventually(lambda: [each.done() for each in service.promises] == [False, True, True])
    service.promises[0].succeed(7)

    async def result():
        return await answered

    assert asyncio.run(result()) == 7 and not answered.cancel()
    eventually(lambda: called == [answered])


@watched_ways
def test_the_server_can_ask_its_client(service, connect, way):
    client = connect(service.at, way, {Echo: lambda _, echo: echo.data * 2})
    client.call(Echo(b""), 10)
    assert service.peers[0].call(Echo(b"ab"), 10) == b"abab"


@every_way
def test_a_dead_server_fails_pending_and_later_requests(remote, connect, way):
    client = connect(remote.at, way)
    client.call(Echo(b""), 10)
    threading.Timer(0.1, remote.kill).start()
    for _ in range(2):
        assert isinstance(caught(client.call, Later(), 30), hixl.PeerLostError)


@watched_ways
def test_a_dead_client_is_reported_after_all_its_messages(service, start_process, way):
    client = start_process()
    client.run(f"""
        {IMPORTS}
        connection = rpc.Endpoint("test", {{}}).connect({service.at[way]!r}, "")
        connection.request(Later(), None), connection.request(Slow(), None)
        connection.notify(Note(1))
        os.fork() or os._exit(len(os.read(0, 1)))  # a child must not keep the connection open
    """)
    eventually(lambda: service.began.is_set())
    time.sleep(0.2)
    client.kill()
    eventually(lambda: service.promises[0].done())
    assert not service.lost
    service.release.set()
    eventually(lambda: service.lost)
    ((failure, notes),) = service.lost
    assert isinstance(failure, hixl.PeerLostError) and notes == [1]


@watched_ways
@pytest.mark.slow
def test_a_stopped_peer_is_lost_only_past_a_limit_of_silence(remote, connect, way):
    patient, strict = connect(remote.at, way), connect(remote.at, way)
    for _ in range(20):
        strict.limit_silence(1)
    pending = strict.request(Slow(), None)
    time.sleep(1.5)  # a busy handler is no silence
    assert strict.failure is None and patient.call(Echo(b""), 10) == b""
    remote.pause()
    assert isinstance(caught(pending.wait, 20), rpc.SilenceError)
    remote.resume()
    assert patient.call(Echo(b"alive"), 10) == b"alive"


def test_a_process_does_not_blame_its_own_pause_on_its_peers(remote, connect):
    client = connect(remote.at, "descriptor")
    client.call(Echo(b""), 10)
    remote("service.peers[0].limit_silence(1)")
    remote.pause()
    time.sleep(1.5)
    remote.resume()
    time.sleep(0.3)
    assert client.call(Echo(b"still"), 10) == b"still"


def test_a_refusal_names_its_cause(service, connect, remote, monkeypatch):
    def refusal(where, name="test"):
        with rpc.Endpoint(name, {}) as endpoint:
            return caught(lambda: endpoint.connect(where, "it").call(Echo(b""), 10))

    with reserved_port() as nobody:
        error = refusal(f"127.0.0.1:{nobody.getsockname()[1]}")
        assert type(error) is hixl.PeerLostError and "nothing listens" in str(error)
    assert "damaged" in str(refusal(service.at["descriptor"][:-1]))
    assert "another secret" in str(refusal(service.at["address"], "another service"))
    remote("service.close() or service.__init__()")
    assert type(refusal(remote.at["descriptor"])) is hixl.StaleHandleError
    assert type(refusal(remote.at["unix"])) is hixl.PeerLostError
    monkeypatch.setenv("HIXL_SECRET", "not the secret of this user")
    assert "another secret" in str(refusal(service.at["address"]))
    assert not service.peers


@pytest.mark.parametrize("way", ["unix", "blocking"])
def test_a_shortage_of_threads_or_descriptors_fails_one_request(remote, connect, way):
    client = connect(remote.at, way)
    (fd,) = client.call(Pipe(), 10).fds
    with open(fd, "rb") as pipe:
        assert not os.get_inheritable(fd) and pipe.read() == b"!"
    remote.run("""
        import psutil, resource
        usual = {limit: resource.getrlimit(limit) for limit in (resource.RLIMIT_AS, resource.RLIMIT_NOFILE)}
        threading.stack_size(256 << 20)
        room = psutil.Process().memory_info().vms + (100 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, usual[resource.RLIMIT_AS][1]))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[resource.RLIMIT_NOFILE][1]))
    """)  # noqa: E501
    assert "cannot start another thread" in str(caught(client.call, Slow(), 10))
    assert "Too many open files" in str(caught(client.call, Pipe(), 10))
    newcomer, server = connect(remote.at, way), psutil.Process(remote.pid)
    cpu_s = sum(server.cpu_times()[:2])
    assert isinstance(caught(newcomer.call, Echo(b""), 1), hixl.WaitTimeoutError)
    assert sum(server.cpu_times()[:2]) - cpu_s < 0.5  # it does not spin
    assert client.call(Echo(b"on"), 10) == b"on"
    remote("[resource.setrlimit(*each) for each in usual.items()], service.release.set()")
    assert newcomer.call(Slow(), 10) == "slow"


def test_late_replies_and_closed_endpoints_leave_no_descriptor(remote, start_process):
    process, count = (
        start_process(),
        "len(os.listdir('/proc/self/fd')), len(os.listdir('/proc/self/task'))",
    )
    process.run(f"{IMPORTS}; rpc.current_reactor(); at = {remote.at}")
    before = process(count) + remote(count)
    process.run("""
        endpoint = rpc.Endpoint("test", {})
        blocking, watched = rpc.BlockingConnection(at["unix"], "", 10), endpoint.connect(at["unix"], "")
        endpoint.connect(at["descriptor"], "").call(Echo(b""), 10)
    """)  # noqa: E501
    remote.pause()
    for client in ("blocking", "watched"):
        assert process(f"{client}.call(Pipe(), 0.05)") == "WaitTimeoutError"
    remote.resume()
    process.run("blocking.call(Echo(b''), 10), watched.call(Echo(b''), 10); del blocking")
    process("endpoint.close()")
    eventually(lambda: all(map(operator.le, process(count) + remote(count), before)))


def test_a_signal_handler_may_call_during_a_call(service, connect):
    client, inner = connect(service.at, "blocking"), []

    def handler(*_):
        service.promises[0].succeed(1)
        inner.append(client.call(Echo(b"inner"), 10))

    def interrupt(thread=threading.get_ident()):  # noqa: B008
        eventually(lambda: service.promises)
        signal.pthread_kill(thread, signal.SIGUSR1)

    usual = signal.signal(signal.SIGUSR1, handler)
    threading.Thread(target=interrupt).start()
    try:
        assert (client.call(Later(), 20), inner) == (1, [b"inner"])
    finally:
        signal.signal(signal.SIGUSR1, usual)


def test_a_client_that_floods_a_busy_handler_is_disconnected(service, connect):
    flooder = connect(service.at, "descriptor")
    pending = flooder.request(Slow(), None)
    for number in range(5000):
        flooder.notify(Note(number))
    assert isinstance(caught(pending.wait, 30), hixl.PeerLostError)
    assert connect(service.at, "unix").call(Echo(bytes(100 * KiB)), 10) == bytes(100 * KiB)


def test_a_client_that_is_far_ahead_on_a_unix_socket_is_not_disconnected(service, connect):
    client = connect(service.at, "blocking")
    assert isinstance(caught(client.call, Slow(), 0.05), hixl.WaitTimeoutError)
    for number in range(5000):  # requests whose replies nobody reads
        send_frame(client._socket, "Echo", 10**6 + number, Echo(b""))
    time.sleep(0.5)
    service.release.set()
    time.sleep(0.5)
    assert client.call(Echo(b"last"), 60) == b"last"
    assert len(service.peers) == 5001 and not service.lost


def test_a_hello_that_is_read_late_does_not_disconnect_the_next_peer(remote, connect):
    """ZeroMQ gives the second peer the first one's descriptor while the reactor is busy."""
    for turn in range(8):
        remote("rpc.current_reactor().call_soon(lambda: time.sleep(0.2))")
        for _ in range(1 + turn % 3):
            with rpc.Endpoint("test", {}) as brief:
                brief.connect(remote.at["descriptor"], "").notify(Note(0))
                time.sleep(0.015)
            time.sleep(0.01)
        lasting = connect(remote.at, "descriptor")
        assert [lasting.call(Echo(b""), 10) for _ in range(3)] == [b""] * 3


def test_close_is_safe_from_two_threads_a_handler_and_the_interpreters_exit(start_process):
    process = start_process()
    process.run(f"""
        {IMPORTS}
        for _ in range(30):
            closers = [threading.Thread(target=s.close) for s in [Service()] * 3]
            [each.start() for each in closers], [each.join() for each in closers]
        rpc.current_reactor().submit(Service().close).wait()
        class Closer:
            def __del__(self, close=Service().close):
                close()
        closer = Closer()
    """)
    process.stdin.close()
    assert process.wait(20) == 0


def test_close_returns_while_the_reactor_waits_for_the_callers_lock(service, monkeypatch):
    monkeypatch.setattr("hixl.rpc.endpoint._CLOSE_WAIT_S", 0.1)
    with (lock := threading.Lock()):
        rpc.current_reactor().call_soon(lambda: lock.acquire(timeout=30))
        service.close()
        assert service.endpoint._context is not None
    eventually(lambda: service.endpoint._context is None)


def test_between_hosts_it_is_encrypted_and_a_cut_network_ends_both_sides(hosts, start_process):
    env = {"HIXL_SECRET": "the secret of both hosts", "HIXL_HEARTBEAT_TIMEOUT": "1"}
    server, client = (start_process(*host, **env) for host in hosts)
    outsider = start_process(*hosts[1], HIXL_SECRET="the secret of somebody else")
    server.run(f"{IMPORTS}; service = Service({HOST_IPS[0]!r})")
    for process in (client, outsider):
        process.run(f"""
            {IMPORTS}
            connection = rpc.Endpoint("test", {{}}).connect({server("service.at['address']")!r}, "")
        """)
    assert outsider("connection.call(Echo(b''), 20)") == "UsageError"
    assert "encryption differs" in outsider("last_error")
    assert client(f"len(connection.call(Echo(bytes({8 * MiB})), 20))") == 8 * MiB
    assert client("os.system('ip link set cable down')") == 0
    assert client("connection.call(Echo(b''), 30)") == "PeerLostError"
    eventually(lambda: server("len(service.lost)") == 1)
