"""Deaths, stalls, restarts and cancellations: no hang, and no late write."""

import gc
import os
import socket
import subprocess
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import hixl
from hixl.base.units import MiB
from hixl.engine.connector import Connector
from hixl.engine.peer import is_known_stale
from hixl.engine.region import registration_of, stop_access
from tests.hixl.engine.conftest import PATHS, Target, noise
from tests.support import HOST_IPS, caught, eventually, needs, reserved_port

WRITER = """
    import threading
    engine, ones = hixl.Engine(), np.ones(8 << 20, "u1")
    remote = engine.open({!r})

    def write_on():
        global ended_by
        try:
            while True:
                engine.write(ones, np.zeros(64, int), remote, 0, ones.nbytes).wait()
        except hixl.HixlError as error:
            ended_by = type(error).__name__

    (thread := threading.Thread(target=write_on)).start()
"""


def written_by_another_process(start_process, path):
    """Returns an engine, its memory, its region, and a process that keeps writing there."""
    engine = hixl.Engine(transport="zmq" if path == "zmq" else "auto")
    memory = np.zeros(8 * MiB, "u1")
    memory = hixl.current_device().array(memory).numpy() if path == "mapped" else memory
    region, writer = engine.register(memory), start_process()
    writer.run(WRITER.format(region.descriptor))
    assert writer("remote.path") == path
    eventually(memory.all)
    return engine, memory, region, writer


@pytest.mark.parametrize("path", PATHS)
def test_no_write_arrives_once_deregistration_has_returned(start_process, path):
    engine, memory, region, writer = written_by_another_process(start_process, path)
    with engine:
        region.close()
        memory[::-1] = 0
        assert writer("thread.join() or ended_by") == "StaleHandleError"
        assert not memory.any()
        assert writer(f"engine.open({region.descriptor})") == "StaleHandleError"


@pytest.mark.parametrize("action", ["resume", "kill"])
@pytest.mark.parametrize("path", PATHS[:2])
def test_deregistration_waits_for_a_stalled_writer_but_not_a_dead_one(start_process, path, action):
    engine, memory, region, writer = written_by_another_process(start_process, path)
    with engine:

        def is_stalled_in_a_write():
            writer.resume()
            time.sleep(0.003)
            writer.pause()
            return not all(gate.is_idle() for gate in registration_of(region).gates())

        eventually(is_stalled_in_a_write)
        with pytest.raises(hixl.WaitTimeoutError, match="not safe to reuse"):
            region.close(timeout_s=0.2)
        getattr(writer, action)()
        region.close()
        memory[::-1] = 0
        time.sleep(0.1)
        assert not memory.any()


def test_a_read_that_races_with_reuse_fails_or_is_whole(engine, target):
    mine = np.zeros(4 * MiB, "u1")
    for _ in range(15):
        remote = engine.open(target.register(mine.nbytes))
        target.process.submit("time.sleep(0.003), region.close(), memory.fill(0)")
        with pytest.raises(hixl.StaleHandleError, match="deregistered"):
            expected = noise(0, mine.nbytes)
            while True:
                engine.read(mine, 0, remote, 0, mine.nbytes).wait()
                assert np.array_equal(mine, expected)
        target.process.result()


def endless(move, local, remote, **options):
    """A transfer that would take minutes."""
    return move(local, np.zeros(1_000_000, int), remote, 0, remote.nbytes, **options)


@pytest.mark.parametrize("notify", [None, "done"])
def test_nothing_is_written_once_cancellation_has_returned(engine, target, notify):
    remote, mine = engine.open(target.register(4 * MiB)), np.zeros(4 * MiB, "u1")
    reading = endless(engine.read, mine, remote, notify=notify)
    eventually(mine.any)
    assert reading.cancel() and isinstance(caught(reading.wait), hixl.AbortedError)
    mine[::-1] = 1

    writing = endless(engine.write, mine, remote, notify=notify)
    eventually(lambda: target.process("int(memory.max())") == 1)
    assert writing.cancel()
    target.process("memory.fill(0)")
    time.sleep(0.1)
    assert target.holds(bytes(4 * MiB)) and (mine == 1).all()
    assert target.process("engine.notifications()") == []


def test_closing_either_region_here_ends_a_transfer(engine, target):
    descriptor, mine = target.register(4 * MiB), np.zeros(4 * MiB, "u1")
    for side in (0, 1):
        sides = engine.register(mine), engine.open(descriptor)
        transfer = endless(engine.read, *sides)
        eventually(mine.any)
        sides[side].close()
        assert "region has been closed" in str(caught(transfer.wait))
        with pytest.raises(hixl.UsageError, match="closed"):
            engine.read(sides[0], 0, sides[1], 0, 1)
        mine[:] = 0


def test_a_timeout_ends_the_transfer_and_keeps_the_connection(engine, target):
    remote, mine = engine.open(target.register(4 * MiB)), np.zeros(4 * MiB, "u1")
    transfer = endless(engine.read, mine, remote, timeout_s=0.5)
    assert "still running" in str(caught(transfer.wait, 0.01))
    eventually(transfer.done)
    assert isinstance(transfer.error(), hixl.WaitTimeoutError)
    engine.read(mine, 0, remote, 0, mine.nbytes).wait()
    assert np.array_equal(mine, noise(0, mine.nbytes))


def test_a_paused_peer_costs_a_timeout_and_its_late_replies_are_dropped(engine, start_process):
    target = Target(start_process(), "zmq")
    remote, mine = engine.open(target.register(100)), np.zeros(100, "u1")
    target.process.pause()
    error = caught(engine.read(mine, 0, remote, 0, 100, timeout_s=0.2).wait)
    assert isinstance(error, hixl.WaitTimeoutError) and "engine 'target'" in str(error)
    writing = engine.write(bytes(100), 0, remote, 0, 100)
    with pytest.raises(hixl.WaitTimeoutError, match="may still be written"):
        writing.cancel(timeout_s=0.2)
    target.process.resume()
    assert writing.cancel() and target.holds(bytes(100)) and not mine.any()


@pytest.mark.parametrize("has_child", [False, True])
def test_a_peers_death_is_an_error_of_its_own(engine, target, has_child):
    descriptor, mine = target.register(4 * MiB), np.zeros(4 * MiB, "u1")
    remote = engine.open(descriptor)
    if has_child:  # the child inherits the sockets, and ends when the test closes its input
        target.process("os.fork() or os._exit(len(os.read(0, 1)))")
    transfer = endless(engine.read, mine, remote)
    target.process.kill()
    error = caught(transfer.wait, 10)
    assert isinstance(error, hixl.PeerLostError) and "engine 'target'" in str(error)
    eventually(lambda: not engine.peers())
    assert isinstance(engine.read(mine, 0, remote, 0, 1).error(), hixl.PeerLostError)
    assert isinstance(caught(remote.peer.notify, "anyone?"), hixl.PeerLostError)
    assert isinstance(caught(engine.open, descriptor, timeout_s=10), hixl.StaleHandleError)


def test_a_restarted_peer_makes_old_descriptors_stale_and_new_ones_work(engine, start_process):
    with reserved_port() as holder:
        listen = f"127.0.0.1:{holder.getsockname()[1]}"
        first = Target(start_process(), "mapped", listen=listen)
        old = first.register(8, seed=1)
        engine.open(old)
        first.process.kill()
        first.process.wait()
        second = Target(start_process(), "mapped", listen=listen)
    new, mine = second.register(8, seed=2), np.zeros(8, "u1")
    with pytest.raises(hixl.StaleHandleError, match="restarted"):
        engine.open(old)
    engine.read(mine, 0, engine.open(new), 0, 8).wait()
    assert np.array_equal(mine, noise(2, 8))


def test_closing_fails_what_a_silent_peer_has_not_received(start_process):
    target, engine = Target(start_process(), "zmq"), hixl.Engine()
    remote = engine.open(target.register(64 * MiB))
    target.process.pause()
    pending = [engine.write(bytes(64 * MiB), 0, remote, 0, 64 * MiB), remote.peer.notify("late")]
    waiter = threading.Thread(target=lambda: pending.append(caught(engine.receive)))
    waiter.start()
    engine.close()
    waiter.join()
    errors = [pending[0].error(), pending[1].error(), pending[2]]
    assert [type(error) for error in errors] == [hixl.AbortedError] * 3
    engine.close()
    assert "closed" in str(caught(engine.register, bytes(1)))


def test_without_ptrace_rights_one_probe_falls_back_and_says_so(start_process):
    needs(os.geteuid() == 0, "becoming another user needs root")
    owner, other = start_process(), start_process()
    for process in (owner, other):  # after setuid, a process cannot be traced by its own user
        process.run(
            "import array, encodings.idna, logging, io; os.setuid(65534); e = hixl.Engine()"
        )
    other.run("logging.basicConfig(stream=(log := io.StringIO())); mine = np.zeros(3, int)")
    for source, path in (("np.arange(3)", "zmq"),) * 2 + (
        ("device.array(np.arange(3))", "mapped"),
    ):
        descriptor = owner(f"e.register({source}).descriptor")
        other(f"mine.fill(0), e.read(mine, 0, (remote := e.open({descriptor})), 0, 24).wait()")
        assert other("remote.path, mine.tolist()") == (path, [0, 1, 2])
    (line,) = other("log.getvalue()").splitlines()
    assert "process_vm_readv: Operation not permitted" in line


def test_a_forked_child_cannot_use_or_harm_its_parents_engine(target, start_process):
    parent = start_process()
    parent.run(f"""
        engine, mine = hixl.Engine(), np.zeros(8, "u1")
        local, remote = engine.register(mine), engine.open({target.register(8)})
        if (child := os.fork()) == 0:
            try:
                engine.read(local, 0, remote, 0, 8)
            except hixl.UsageError:
                remote.close(), local.close(), engine.close(), hixl.Engine().close()
                os._exit(7)
            os._exit(1)
    """)
    assert parent("os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])") == 7
    assert (
        parent("engine.read(local, 0, remote, 0, 8).wait() or mine.tolist()")
        == noise(0, 8).tolist()
    )


def test_between_hosts_the_secret_is_needed_and_a_cut_is_noticed(hosts, start_process):
    env = {"HIXL_HEARTBEAT_TIMEOUT": "2"}
    target = Target(start_process(*hosts[0], **env), "mapped", listen=f"{HOST_IPS[0]}:0")
    descriptor, address = target.register(4 * MiB), target.process("engine.address")
    intruder = start_process(*hosts[1], HIXL_SECRET="not the secret of this user")
    assert intruder(f"hixl.Engine().open({descriptor})") == "StaleHandleError"
    assert intruder(f"hixl.Engine().connect({address!r})") == "UsageError"

    other = start_process(*hosts[1], **env)
    other.run(f"""
        engine, mine = hixl.Engine(), np.zeros(4 << 20, "u1")
        engine.read(mine, 0, remote := engine.open({descriptor}), 0, mine.nbytes).wait()
    """)
    assert other("remote.path, int(mine.sum())") == ("zmq", noise(0, 4 * MiB).sum())
    subprocess.run([*hosts[1], "ip", "link", "set", "cable", "down"], check=True)
    assert other("(late := engine.write(mine, 0, remote, 0, 8)).wait(30)") == "PeerLostError"
    assert other("late.cancel()") == "PeerLostError" and "may still be written" in other(
        "last_error"
    )


@pytest.mark.slow
def test_ctrl_c_at_any_moment_leaves_nothing_stuck_and_mixes_up_no_replies(start_process):
    target, process = Target(start_process(), "mapped"), start_process()
    descriptors = [target.register(2 * MiB + seed, seed) for seed in range(3)]
    process.run(f"""
        import random, signal
        engine, mine, rng = hixl.Engine(), np.zeros(3 << 20, "u1"), random.Random(0)
        engine.open({descriptors[0]})
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        started = []
        for turn in range(600):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-3))
                remote = engine.open({descriptors}[turn % 3])
                assert remote.nbytes == (2 << 20) + turn % 3
                started.append(engine.read(mine, 0, remote, 0, remote.nbytes, notify="read"))
                started[-1].wait() if turn % 2 else started[-1].cancel()
                time.sleep(1)
            except KeyboardInterrupt:
                pass
    """)
    eventually(lambda: process("all(each.done() for each in started)"))
    process.submit("sys.exit()")
    assert process.wait(20) == 0


def test_a_transfer_behind_a_long_one_keeps_its_deadline(engine, target):
    remote, mine = engine.open(target.register(4 * MiB)), np.zeros(4 * MiB, "u1")
    first, second = (endless(engine.read, mine, remote, timeout_s=limit) for limit in (60, 0.1))
    eventually(second.done)
    assert isinstance(second.error(), hixl.WaitTimeoutError) and first.cancel()


def test_handles_and_their_errors_keep_no_array_alive(engine, target):
    remote, device = engine.open(target.register(MiB)), hixl.Device(0, 8 * MiB)

    def read():
        buffer = device.empty(MiB, "u1")
        with suppress(hixl.StaleHandleError):
            (transfer := engine.read(buffer, 0, remote, 0, MiB)).wait()
        return transfer

    gc.disable()
    try:
        handles = [read(), target.process("region.close()"), read()]
        eventually(lambda: device.usage().used_bytes == 0)
    finally:
        gc.enable()
    assert handles[0].error() is None and handles[2].error()


def test_an_engine_that_dies_before_it_replies_is_reported_as_lost(engine, start_process):
    process = start_process()
    address = process("(engine := hixl.Engine(listen='127.0.0.1:0')).address")
    process.pause()
    connecting = engine.start_connect(address)
    time.sleep(0.2)  # the kernel accepts the connection
    process.kill()
    assert isinstance(caught(connecting.wait), hixl.PeerLostError)


def test_a_retry_that_cannot_get_a_socket_fails_the_connect(engine, monkeypatch):
    def no_socket(*_):
        raise hixl.HixlError("too many open files")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        connecting = engine.start_connect(f"127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setattr(Connector, "_get_or_create", no_socket)
        listener.accept()[0].close()
        assert "too many open files" in str(caught(connecting.wait, 10))


@pytest.mark.parametrize("path", PATHS)
def test_stop_access_refuses_transfers_before_the_region_is_closed(engine, path):
    memory = hixl.current_device().zeros(8, "u1").numpy() if path == "mapped" else np.zeros(8, "u1")
    with hixl.Engine(transport="zmq" if path == "zmq" else "auto") as owner:
        region = owner.register(memory)
        remote = engine.open(region.descriptor)
        assert not is_known_stale(remote)
        stop_access(region)
        assert is_known_stale(remote) == (path != "zmq")
        error = caught(engine.write(b"x", 0, remote, 0, 1).wait)
        assert isinstance(error, hixl.StaleHandleError) and not memory.any()
