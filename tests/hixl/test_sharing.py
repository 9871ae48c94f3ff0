"""Buffers between processes that no launcher of ours started."""

import os
import signal
import socket

import numpy as np
import pytest

import hixl
from hixl.base.units import MiB
from hixl.memory.protocol import CODEC, Handle
from tests.support import eventually, needs


@pytest.fixture
def device():
    return hixl.Device(0, 256 * MiB)


def test_an_importers_exit_does_not_harm_the_buffer(device, start_process):
    buffer = device.array(np.arange(1000))
    for _ in range(2):
        other = start_process()
        assert other(f"int(hixl.open_buffer({buffer.export()}).numpy().sum())") == 499_500
        other.stdin.close()
        assert other.wait() == 0


def test_a_handle_is_read_only_unless_exported_writable(device, start_process):
    buffer, other = device.zeros(4), start_process()
    assert other(f"(b := hixl.open_buffer({buffer.export()})).numpy().fill(1)") == "ValueError"
    other(f"hixl.open_buffer({buffer.export(writable=True)}).numpy().fill(2)")
    assert buffer.numpy().tolist() == other("b.numpy().tolist()") == [2] * 4
    assert other("b.export()") == "UsageError"


def test_a_mapping_outlives_the_owners_free_and_death(start_process):
    owner = start_process()
    handle = owner("(b := device.array(np.full(1 << 20, 7))).export()")
    kept = owner("(c := device.zeros(1)).export()")
    view = hixl.open_buffer(handle).numpy()
    owner("b.free() or device.zeros(1 << 20, 'int64').nbytes")
    assert (view == 7).all()
    with pytest.raises(hixl.StaleHandleError, match="freed"):
        hixl.open_buffer(handle)

    owner.kill()
    owner.wait()
    assert (view == 7).all()
    fresh = start_process()("(b := device.zeros(1)).export()")
    with pytest.raises(hixl.StaleHandleError, match="exited"):
        hixl.open_buffer(kept)
    assert hixl.open_buffer(fresh).shape == (1,)


@pytest.mark.slow
def test_memory_and_descriptors_return_to_their_baseline(start_process):
    owner, other = start_process(), start_process()
    state = "device.usage().used_bytes, len(__import__('os').listdir('/proc/self/fd'))"
    owner("device.zeros(1).export()")
    baseline = owner(state)
    for number in range(1000):
        handle = owner("(b := device.zeros(5000)).export()")
        other(f"[(m := hixl.open_buffer({handle})).close() or m.close() for _ in range(3)]")
        if number % 250 == 249:
            other(f"(held := hixl.open_buffer({handle})).nbytes")
            assert owner("b.free() or device.usage().used_bytes") >= 20_000
            other.kill()
            other = start_process()
        owner("b.free()")
    eventually(lambda: owner(state) == baseline)


def test_a_stopped_owner_times_out_and_is_usable_afterwards(start_process):
    owner = start_process()
    first, second = owner(
        "[b.export() for b in globals().setdefault('kept', [device.zeros(n) for n in (1, 2)])]"
    )
    held = hixl.open_buffer(first)
    owner.send_signal(signal.SIGSTOP)
    os.waitpid(owner.pid, os.WUNTRACED)
    with pytest.raises(TimeoutError):
        hixl.open_buffer(first, timeout_s=0.2)
    owner.send_signal(signal.SIGCONT)
    assert (held.shape, hixl.open_buffer(second).shape) == ((1,), (2,))


def test_a_damaged_handle_is_refused(device):
    buffer = device.zeros(8)
    good = buffer.export()
    reshaped = CODEC.encode_with_checksum(
        CODEC.decode_with_checksum(good)._replace(shape=(1 << 30,))
    )
    elsewhere = CODEC.encode_with_checksum(Handle("not-a-device", 1, "f4", ()))
    retyped = good.replace(b"<f4", b"<i4")
    for bad in (b"", good[:-3], good + b"x", good.hex(), None, reshaped, retyped, elsewhere):
        with pytest.raises(hixl.UsageError):
            hixl.open_buffer(bad)


@pytest.mark.parametrize(
    "frame", [b"\xc1", b"x" * 50_000, CODEC.encode(Handle("", 1, "", ()))], ids=len
)
def test_the_owner_disconnects_on_nonsense_and_serves_on(device, frame):
    buffer = device.zeros(8)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.connect("\0" + CODEC.decode_with_checksum(buffer.export()).address)
        client.send(frame)
        assert client.recv(100) == b""
    assert hixl.open_buffer(buffer.export()).nbytes == 32


def test_another_user_cannot_open_a_handle(device, start_process):
    needs(os.geteuid() == 0, "becoming another user needs root")
    buffer, other = device.zeros(8), start_process()
    other("__import__('os').setuid(65534)")
    assert other(f"hixl.open_buffer({buffer.export()})") == "StaleHandleError"


def test_siblings_that_may_not_trace_each_other_can_share(start_process):
    needs(os.geteuid() == 0, "becoming another user needs root")
    owner, other = start_process(), start_process()
    for process in (owner, other):  # after setuid, a process cannot be traced by its own user
        process("__import__('array') and device.zeros(1).nbytes")  # imports, while it still may
        process("__import__('os').setuid(65534)")
    assert other(f"open('/proc/{owner.pid}/mem')") == "PermissionError"
    handle = owner("(b := device.array(np.arange(3))).export()")
    assert other(f"hixl.open_buffer({handle}).numpy().tolist()") == [0, 1, 2]
