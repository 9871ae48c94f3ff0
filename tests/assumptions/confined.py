"""Every part of hixl on two ranks, with more bytes than /dev/shm holds. `confine.py` runs this."""

import errno
import os
import secrets
import tempfile
import time
from pathlib import Path

import numpy as np

import collectives
import hixl
import kvpool
from collectives.diagnosis import diagnose
from launcher import spawn
from tests.assumptions.confine import PROCESS_VM_CALLS, SHM_BYTES, USER, libc
from tests.support import caught

NUM_BLOCKS = 68  # of 1 MiB


def restrictions(comm, payload):
    assert os.getresuid() == (USER,) * 3
    assert "CapEff:\t0000000000000000" in Path("/proc/self/status").read_text()
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        room = os.fstatvfs(file.fileno())
        assert room.f_blocks * room.f_frsize == SHM_BYTES < payload.nbytes
        assert caught(os.posix_fallocate, file.fileno(), 0, payload.nbytes).errno == errno.ENOSPC
    for number in PROCESS_VM_CALLS:  # without the filter, a process may call these on itself
        assert caught(libc, "syscall", number, os.getpid(), 0, 0, 0, 0, 0).errno == errno.EPERM


def collective(comm, payload):
    assert comm.path_to(1 - comm.rank) == "shm"
    assert np.array_equal(comm.all_reduce(payload.copy()), payload + payload)


def transfers(comm, payload):
    with hixl.Engine() as engine:
        mine = np.zeros_like(payload)
        remote = engine.open(comm.all_gather_values(engine.register(mine).descriptor)[1])
        assert remote.path == "zmq"
        if comm.rank == 0:
            engine.write(payload, 0, remote, 0, payload.nbytes).wait()
            engine.read(mine, 0, remote, 0, payload.nbytes).wait()
        comm.barrier()
        assert np.array_equal(mine, payload)


def weights(comm, payload):
    with hixl.weights.Publisher(secrets.token_hex(8)) as publisher:
        if comm.rank == 0:
            publisher.publish({"w": payload})
        with hixl.weights.attach(comm.broadcast_value(publisher.name)) as attached:
            assert np.array_equal(attached["w"], payload)
        comm.barrier()


def hand_over(comm, payload):
    spec = kvpool.CacheSpec(num_layers=1, num_heads=8, head_size=1024, dtype="uint32")
    cache, kv = kvpool.PagedCache(spec, NUM_BLOCKS), payload.reshape(2, -1, 8, 1024)
    blocks, num_tokens = cache.allocate(NUM_BLOCKS), kv.shape[1]
    with kvpool.Courier(cache) as courier:
        if comm.rank == 0:
            cache.write(0, blocks, 0, *kv)
            comm.broadcast_value((lease := courier.lend(blocks, num_tokens)).ticket)
            lease.wait()
        else:
            with courier.claim(comm.broadcast_value(None)) as claim:
                claim.pull(blocks)
            assert all(map(np.array_equal, cache.read(0, blocks, num_tokens), kv))
        comm.barrier()


def pool(comm, payload):
    if comm.rank == 0:
        with kvpool.Pool(2 * SHM_BYTES) as served, kvpool.connect(served.address) as client:
            assert client.put(["key"], [payload]) == [True]
            comm.broadcast_value(served.address)
            comm.barrier()
    else:
        with kvpool.connect(comm.broadcast_value(None)) as client:
            assert client.get(["key"], [got := np.zeros_like(payload)]) == [True]
        assert np.array_equal(got, payload)
        comm.barrier()


def monitoring(comm, payload):
    assert set(comm.all_gather_values(os.getpid())) <= {each.pid for each in hixl.trace.devices()}
    comm.barrier()


def every_part():
    comm, payload = collectives.init(), np.arange(NUM_BLOCKS << 18, dtype="uint32")
    for part in (restrictions, collective, transfers, weights, hand_over, pool, monitoring):
        part(comm, payload)


def steps():
    comm = collectives.init()
    for _ in range(20):
        time.sleep(0.01)
        comm.barrier()


if __name__ == "__main__":
    spawn(every_part, 2)
    spawn(steps, 2, trace="out", inject=["slow-rank=1:50ms"])
    print([(each.kind, each.rank) for each in diagnose("out").findings])
