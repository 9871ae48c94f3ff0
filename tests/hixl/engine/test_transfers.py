"""What arrives, on every path."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import hixl
from hixl.base.units import KiB, MiB
from tests.hixl.engine.conftest import Target, noise
from tests.support import eventually


def scattered(seed, nbytes, num_blocks):
    """Blocks that overlap on neither side. Some are empty, some adjacent, some long."""
    rng = np.random.default_rng(seed)
    cuts = np.sort(rng.integers(0, nbytes, num_blocks + 1))
    lengths = np.diff(cuts) - (rng.random(num_blocks) < 0.5) * (np.diff(cuts) // 3)
    order = np.roll(np.arange(num_blocks), num_blocks // 3)
    rng.shuffle(order[: num_blocks // 2])
    other = np.empty(num_blocks, np.int64)
    other[order] = np.cumsum(lengths[order]) - lengths[order]
    return cuts[:-1], other, lengths


def copied(target, target_offsets, source, source_offsets, lengths):
    result = target.copy()
    for to, at, length in zip(target_offsets, source_offsets, lengths, strict=True):
        result[to : to + length] = source[at : at + length]
    return result


@pytest.mark.parametrize(
    ("nbytes", "num_blocks"), [(100, 1), (5000, 3000), (3 * MiB, 5), (MiB, 40_000), (20 * MiB, 900)]
)
def test_blocks_arrive_as_a_plain_loop_would_copy_them(engine, shared_target, nbytes, num_blocks):
    theirs, mine = noise(1, nbytes), noise(2, nbytes)
    remote = engine.open(shared_target.register(nbytes, seed=1))
    assert (remote.path, remote.nbytes, remote.writable) == (shared_target.path, nbytes, True)
    local = engine.register(mine)

    here, there, lengths = scattered(3, nbytes, num_blocks)
    expected = copied(mine, here, theirs, there, lengths)
    engine.read(local, here, remote, there, lengths).wait()
    assert np.array_equal(mine, expected)

    there, here, lengths = scattered(4, nbytes, num_blocks)
    engine.write(local, here, remote, there, lengths).wait()
    assert shared_target.holds(copied(theirs, there, mine, here, lengths))


def test_offsets_may_be_integers_lists_or_arrays_that_broadcast(engine, shared_target):
    theirs, remote = noise(0, 4096), engine.open(shared_target.register(4096))
    rows = np.arange(4)[:, None]
    cases = [
        (5, 7, 100),
        (np.int32(5), np.uint64(7), np.array(100)),
        ([0, 10], (30, 20), 10),
        (range(0, 40, 10), 99, np.array([1, 2, 3, 4], "uint8")),
        (np.arange(16)[::-2], np.arange(8, dtype=">i2") * 9, 1),
        (rows * 100 + [0, 50], rows * 1000 + [7, 3], 20),
        ([], [], 4),
        (4096, 4096, 0),
    ]
    for case in cases:
        mine = np.zeros(4096, "u1")
        columns = [column.ravel().astype(int) for column in np.broadcast_arrays(*case)]
        expected = copied(mine, columns[0], theirs, columns[1], columns[2])
        engine.read(engine.register(mine), case[0], remote, case[1], case[2]).wait()
        assert np.array_equal(mine, expected), case


def test_any_contiguous_memory_serves_on_this_side_registered_or_not(engine, shared_target):
    import torch

    theirs, remote = noise(0, 64), engine.open(shared_target.register(64))
    for register in (engine.register, lambda memory: memory):
        tensor, buffer = torch.zeros(4, 8, dtype=torch.bfloat16), hixl.current_device().zeros(16)
        for memory in (tensor, buffer, plain := bytearray(64)):
            engine.read(register(memory), 0, remote, 0, 64).wait()
        seen = [tensor.view(torch.uint8).numpy().tobytes(), buffer.numpy().tobytes(), plain]
        assert seen == [theirs.tobytes()] * 3
    engine.write(b"x" * 64, 0, remote, 0, 64).wait()
    assert shared_target.holds(b"x" * 64)


@pytest.mark.parametrize(
    ("local_offsets", "remote_offsets", "nbytes", "cause"),
    [
        (0, 997, 4, "block 0, of 4 bytes at offset 997, does not lie in the remote region's 1000"),
        ([0, 8, 499], [0, 8, 16], 2, "block 2, .* local region's 500"),
        ([0, 8], [0, -8], 4, "block 1, .* offset -8"),
        (0, 0, -1, "of -1 bytes"),
        (0, 2**63 - 1, 2, "remote region"),
        ([0, 4], np.array([0, 2**64 - 2], "uint64"), 4, "block 1"),
        (0, 2**70, 4, "remote_offsets must be integers of at most 64 bits"),
        (0.0, 0, 4, "local_offsets must be integers"),
        (0, 0, None, "nbytes must be an integer"),
        ([0, 1], [0, 1, 2], 1, r"shapes \(2,\), \(3,\), \(\)"),
    ],
)
def test_a_bad_block_is_refused_before_any_byte_moves(
    engine, shared_target, local_offsets, remote_offsets, nbytes, cause
):
    remote, mine = engine.open(shared_target.register(1000)), np.zeros(500, "u1")
    for move in (engine.read, engine.write):
        with pytest.raises(hixl.UsageError, match=cause):
            move(engine.register(mine), local_offsets, remote, remote_offsets, nbytes)
    assert not mine.any() and shared_target.holds(noise(0, 1000))


def test_access_modes_hold(engine, shared_target):
    remote = engine.open(shared_target.register(8, writable=False))
    local, frozen = engine.register(np.zeros(8, "u1"), writable=False), engine.register(bytes(8))
    assert not (remote.writable or local.writable or frozen.writable)
    with pytest.raises(hixl.UsageError, match="'target' registered the region read-only"):
        engine.write(local, 0, remote, 0, 8)
    with pytest.raises(hixl.UsageError, match="local array is read-only"):
        engine.read(frozen, 0, remote, 0, 8)
    engine.read(local, 0, remote, 0, 8).wait()  # only peers may not write it
    with pytest.raises(hixl.UsageError, match="open returned"):
        engine.read(local, 0, local, 0, 8)


@pytest.mark.parametrize(
    ("memory", "options", "cause"),
    [
        (np.zeros((4, 4))[:, 1], {}, "contiguous"),
        (np.array([None]), {}, "Python objects"),
        ([1, 2], {}, "not an array"),
        (b"abc", {"writable": True}, "read-only"),
        (b"abc", {"name": "a\nb"}, "printable"),
    ],
)
def test_memory_that_cannot_be_registered_is_refused(engine, memory, options, cause):
    with pytest.raises(hixl.UsageError, match=cause):
        engine.register(memory, **options)


def test_a_prepared_transfer_moves_what_is_there_at_each_post(engine, shared_target):
    remote, mine = engine.open(shared_target.register(2 * MiB)), np.zeros(2 * MiB, "u1")
    prepared = engine.prepare_write(engine.register(mine), [0, MiB], remote, [MiB, 0], MiB)
    assert prepared.nbytes == 2 * MiB
    for seed in range(3):
        mine[:] = noise(seed, 2 * MiB)
        for transfer in (prepared.post(), prepared.post()):
            transfer.wait()
        assert shared_target.holds(np.roll(mine, MiB))


def test_a_transfer_ends_when_only_polled_or_awaited(engine, shared_target):
    remote, theirs = engine.open(shared_target.register(16 * MiB)), noise(0, 16 * MiB)
    mine = np.zeros((5, 16 * MiB), "u1")
    polled = engine.read(mine[0], 0, remote, 0, remote.nbytes)
    eventually(polled.done)
    assert polled.error() is None and not polled.cancel()

    async def main():
        await asyncio.gather(*(engine.read(row, 0, remote, 0, remote.nbytes) for row in mine[1:]))
        remote.close()
        peer = await engine.start_connect(shared_target.process("engine.descriptor"))
        return peer.name

    assert asyncio.run(main()) == "target"
    assert (mine == theirs).all()


def test_many_threads_share_one_engine(engine, shared_target):
    size, descriptor = 700 * KiB, shared_target.register(8 * 700 * KiB)

    def work(index):
        for turn in range(10):
            nbytes = size if turn % 2 else 999
            sent, back = noise(index * 100 + turn, nbytes), np.zeros(nbytes, "u1")
            with engine.open(descriptor) as remote, engine.register(sent) as local:
                engine.write(local, 0, remote, index * size, nbytes).wait()
                engine.read(back, 0, remote, index * size, nbytes).wait()
            assert np.array_equal(sent, back)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert [peer.name for peer in engine.peers()] == ["target"]


@pytest.mark.slow
def test_a_transfer_far_larger_than_the_staging_stays_in_bounded_memory(engine, start_process):
    target = Target(start_process(), "zmq")
    remote, mine = engine.open(target.register(256 * MiB)), np.ones(256 * MiB, "u1")
    processes = [psutil.Process(), psutil.Process(target.process.pid)]
    before = [process.memory_info().rss for process in processes]
    for move in (engine.read, engine.write):
        transfer = move(mine, 0, remote, 0, mine.nbytes)
        while not transfer.done():
            growth = [p.memory_info().rss - b for p, b in zip(processes, before, strict=True)]
            assert max(growth) < 32 * MiB
        transfer.wait()
    assert np.array_equal(mine, noise(0, 256 * MiB))


def test_offsets_reach_past_4_gib(engine, start_process):
    owner = start_process()
    owner.run("memory = np.zeros(5 << 30, 'u1'); engine = hixl.Engine()")  # pages come when touched
    descriptor = owner("engine.register(memory).descriptor")
    with hixl.Engine(transport="zmq") as other:
        for value, each in enumerate((engine, other), 1):
            each.write(bytes([value]), 0, each.open(descriptor), (5 << 30) - 1, 1).wait()
            assert owner("int(memory[-1])") == value


def test_a_region_can_be_opened_by_address_and_name(engine, start_process):
    target = Target(start_process(), "mapped", listen="127.0.0.1:0")
    peer, mine = engine.connect(target.process("engine.address")), np.zeros(9, "u1")
    for seed in (1, 2):  # registered after connecting; the second region takes over the name
        target.register(9, seed, name="kv")
        engine.read(mine, 0, peer.open("kv"), 0, 9).wait()
        assert np.array_equal(mine, noise(seed, 9))
    with pytest.raises(hixl.StaleHandleError, match="no region named 'other'"):
        peer.open("other")


def test_servers_of_a_rank_table_use_zeromq_between_them():
    from launcher import spawn

    def rank():
        import collectives

        comm, engine = collectives.init(), hixl.Engine()
        mine = engine.register(hixl.current_device().array(np.array([comm.rank])))
        seen = np.zeros(3, int)
        remotes = [engine.open(each) for each in comm.all_gather_values(mine.descriptor)]
        for index, remote in enumerate(remotes):
            engine.read(seen, 8 * index, remote, 0, 8).wait()
        comm.barrier()
        return seen.tolist(), [remote.path for remote in remotes]

    assert spawn(rank, [2, 1])[0] == ([0, 1, 2], ["mapped", "mapped", "zmq"])


def test_use_leaves_nothing_behind(start_process):
    owner = start_process()
    state = "device.usage().used_bytes, (p := psutil.Process()).num_fds(), p.num_threads()"
    owner.run("import psutil")
    owner("hixl.Engine().close()")
    before, mine = owner(state), None
    for _ in range(3):
        target = Target(owner, "mapped")
        with hixl.Engine() as engine:
            for _ in range(20):
                remote = engine.open(target.register(MiB))
                engine.read(np.zeros(MiB, "u1"), 0, remote, 0, MiB, notify="done").wait()
                owner.run("region.close(); del region, memory")
            assert owner("device.usage().used_bytes") == 0  # though it is still open here
        del remote, engine
        owner("engine.close()")
        mine = mine or len(os.listdir("/proc/self/fd"))
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= mine)
    # A thread is listed for a moment after it was joined, so `before` may have counted one more.
    eventually(lambda: np.less_equal(owner(state), np.add(before, [0, 2, 0])).all())


def test_a_registered_tensor_cannot_be_resized_from_under_its_peers(engine):
    import torch

    engine.register(tensor := torch.zeros(64, dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
