"""The checks that every rank of `test_operations.py` runs."""

import array as array_module
import os
import resource
import time

import numpy as np

import hixl
from collectives import Recv, Send
from hixl.base.settings import Settings
from tests.collectives.checklist import Checklist
from tests.reference import assert_same, data, reduced, valid_reductions
from tests.support import caught, eventually

COUNTS = (0, 1, 7, 4099, 700_001)  # the last spans several passes and windows
CHECKS = Checklist()
check = CHECKS.add


def peak_rss():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def all_inputs(comm, shape, dtype="float32"):
    return [data(rank, shape, dtype) for rank in range(comm.size)]


def total(comm, arrays, op="sum"):
    """The exact bits that the group's reduction must give."""
    by_server = {}
    for rank, server in enumerate(comm.all_gather_values(os.environ["HIXL_SERVER_ID"])):
        by_server.setdefault(server, []).append(rank)
    strict = Settings.from_environment().strict_order
    return reduced(arrays, op, None if strict else by_server.values())


def memories(comm):
    """Ordinary memory, device memory, and a mix of both in one call."""
    on_device = hixl.current_device().array
    return np.copy, on_device, (on_device if comm.rank % 2 else np.copy)


@check
def every_dtype_and_reduction(comm):
    for dtype, op in valid_reductions():
        arrays = all_inputs(comm, 131, dtype)
        assert_same(comm.all_reduce(arrays[comm.rank].copy(), op), total(comm, arrays, op))
    for dtype, op in (("bfloat16", "avg"), ("float16", "sum"), ("int64", "avg")):
        arrays = all_inputs(comm, 10_007, dtype)  # a prime, so no two windows hold the same
        count = 2_200_003 // arrays[0].itemsize
        got = comm.all_reduce(np.resize(arrays[comm.rank], count), op)
        assert_same(got, np.resize(total(comm, arrays, op), count))


@check
def all_reduce_and_reduce(comm):
    for count in COUNTS:
        arrays = all_inputs(comm, count)
        mine, expected, root = arrays[comm.rank], total(comm, arrays), count % comm.size
        for place in memories(comm):
            source, out = place(mine), place(np.zeros_like(mine))
            assert comm.all_reduce(source, out=out) is out
            assert_same(out, expected)
            assert_same(source, mine)
            assert_same(comm.all_reduce(source), expected)
            result = comm.reduce(source := place(mine), root=root)
            assert result is (source if comm.rank == root else None)
            assert_same(source, expected if comm.rank == root else mine)


@check
def gathers_and_broadcast(comm):
    for count in COUNTS:
        arrays, root = all_inputs(comm, count, "int32"), count % comm.size
        stacked = np.stack(arrays)
        for place in memories(comm):
            assert_same(comm.all_gather(place(arrays[comm.rank])), stacked)
            assert_same(comm.broadcast(place(arrays[comm.rank]), root), arrays[root])
            out = np.asarray(place(np.zeros_like(stacked)))
            out[comm.rank] = arrays[comm.rank]
            assert_same(comm.all_gather(out[comm.rank], out=out), stacked)
            gathered = comm.gather(place(arrays[comm.rank]), root)
            assert (gathered is None) == (comm.rank != root)
            if gathered is not None:
                assert_same(gathered, stacked)


@check
def scatters_and_all_to_all(comm):
    for count in COUNTS:
        arrays, root = all_inputs(comm, (comm.size, -(-count // 2))), count % comm.size
        mine, summed = arrays[comm.rank], total(comm, arrays)[comm.rank]
        exchanged = np.stack([array[comm.rank] for array in arrays])
        for place in memories(comm):
            assert_same(comm.reduce_scatter(place(mine)), summed)
            whole = np.asarray(place(mine))
            assert_same(comm.reduce_scatter(whole, out=whole[comm.rank]), summed)
            assert_same(comm.all_to_all(place(mine)), exchanged)
            assert_same(comm.all_to_all(whole := place(mine), out=whole), exchanged)
            source, out = place(mine) if comm.rank == root else None, np.empty_like(summed)
            assert_same(comm.scatter(source, root, out=out), arrays[root][comm.rank])


@check
def uneven_rows(comm):
    for most in (1, 4, 60_000):
        rows = np.random.default_rng(most).integers(most, size=(comm.size, comm.size))
        arrays = [data(rank, (rows[rank].sum(), 3)) for rank in range(comm.size)]
        parts = [np.split(a, row.cumsum()[:-1]) for a, row in zip(arrays, rows, strict=True)]
        alike = all_inputs(comm, (rows[0].sum(), 3))
        summed = np.split(total(comm, alike), rows[0].cumsum()[:-1])[comm.rank]
        for place in memories(comm):
            mine = place(arrays[comm.rank])
            assert_same(comm.all_gather_v(mine), np.concatenate(arrays))
            expected = np.concatenate([each[comm.rank] for each in parts])
            assert_same(comm.all_to_all_v(mine, rows[comm.rank]), expected)
            assert_same(comm.reduce_scatter_v(place(alike[comm.rank]), rows[0]), summed)


@check
def bits_depend_on_neither_size_offset_nor_timing(comm):
    mine = data(comm.rank, 1000) * 10.0**comm.rank
    alone = comm.all_reduce(mine.copy())
    for count, offset in ((1003, 3), (900_000, 451_237)):
        for place in memories(comm):
            larger = np.asarray(place(np.zeros(count, "float32")))
            larger[offset : offset + 1000] = mine
            time.sleep(np.random.default_rng([count, comm.rank]).random() / 100)
            assert comm.all_reduce(larger)[offset : offset + 1000].tobytes() == alone.tobytes()


@check
def repeated_calls_never_see_stale_data(comm):
    rounds = 600 if all(comm.path_to(peer) == "shm" for peer in range(comm.size)) else 100
    arrays = [
        np.empty(2, "int64"),
        np.empty(5000, "int64"),
        hixl.current_device().empty(40_000, "i8"),  # large enough to be lent
    ]
    for number in range(rounds):
        for array in arrays:
            np.asarray(array).fill(number + comm.rank)
            expected = comm.size * number + sum(range(comm.size))
            assert (np.asarray(comm.all_reduce(array)) == expected).all()
            np.asarray(array).fill(number + comm.rank)
            root = number % comm.size
            assert (np.asarray(comm.broadcast(array, root)) == number + root).all()
    arrays[-1].close()
    assert "closed" in str(caught(comm.all_reduce, arrays[-1]))


@check
def pair_lanes_stay_in_step_through_mismatches(comm):
    rows, out = np.empty((comm.size, 300), "int64"), np.empty((comm.size, 300), "int64")
    for number in range(12):
        rows.fill(number + comm.rank)
        assert (number + np.arange(comm.size) == comm.all_to_all(rows, out=out).T).all()
        if number % 3 == 0 and comm.size > 1:
            odd_one_out = comm.all_gather if comm.rank == number % comm.size else comm.all_to_all
            assert isinstance(caught(odd_one_out, rows), hixl.MismatchError)


@check
def unusual_arrays(comm):
    arrays = all_inputs(comm, (6, 8))
    strided = arrays[comm.rank].copy()
    comm.all_reduce(strided.T[::2])
    assert_same(strided[:, ::2], total(comm, arrays)[:, ::2])
    assert_same(strided[:, 1::2], arrays[comm.rank][:, 1::2])

    assert comm.all_reduce(array_module.array("i", [1, 2])).tolist() == [comm.size, 2 * comm.size]
    assert comm.broadcast(bytearray([comm.rank + 1] * 3)) == b"\1\1\1"
    assert comm.all_gather(np.array(f"r{comm.rank}")).tolist() == [
        f"r{r}" for r in range(comm.size)
    ]
    unaligned = np.zeros(8 * 5000 + 1, "uint8")[1:].view("float64")
    assert (comm.all_reduce(np.add(unaligned, 1, out=unaligned)) == comm.size).all()

    arrays = all_inputs(comm, 300_001)
    expected = total(comm, arrays)[:-1]
    for _ in range(2):  # an output that overlaps its input, but not exactly
        shifted = arrays[comm.rank].copy()
        assert_same(comm.all_reduce(shifted[:-1], out=shifted[1:]), expected)


@check
def bad_arguments_are_refused_before_anything_moves(comm):
    good, frozen = np.ones(4), np.ones(4)
    comm.all_reduce(frozen)  # the same call succeeds while the array is writable
    frozen.flags.writeable = False
    refusals = {
        "read-only": lambda: comm.all_reduce(frozen),
        "Python objects": lambda: comm.all_gather(np.array([None])),
        "not an array": lambda: comm.all_reduce([1, 2]),
        "must be one of": lambda: comm.all_reduce(good, "total"),
        "no meaning": lambda: comm.nonblocking.all_reduce(good, "bxor"),
        "function max": lambda: comm.all_reduce(good, max),
        "ufunc 'add'": lambda: comm.all_reduce(good, np.add),
        'such as "sum"': lambda: comm.all_reduce(good, lambda a, b: a + b),
        "goes in out=": lambda: comm.all_reduce(good, good),
        "np.array()": lambda: comm.all_reduce(good[0]),
        "root must be": lambda: comm.gather(good, None),
        "root is 99": lambda: comm.broadcast(good, 99),
        "out has dtype": lambda: comm.all_reduce(good, out=np.ones(4, "int64")),
        "out has 3 elements": lambda: comm.all_gather(good, out=np.ones(3)),
        "does not split": lambda: comm.all_to_all(np.array(1.0)),
        "counts add up": lambda: comm.all_to_all_v(good, [5] * comm.size),
        "peer is -1": lambda: comm.send(good, -1),
        "msgpack": lambda: comm.all_gather_values({1, 2}),
        "cannot carry": lambda: comm.all_gather_values({(1, 2): 3}),
    }
    if comm.rank == comm.size - 1:  # only one rank, so the others would notice any data sent
        for cause, call in refusals.items():
            error = caught(call)
            assert isinstance(error, hixl.UsageError) and cause in str(error), repr(error)
    assert (comm.all_reduce(good) == comm.size).all()


@check
def a_mismatch_raises_everywhere_and_writes_nothing(comm):
    for odd in sorted({0, comm.size - 1}) if comm.size > 1 else ():
        for usual_count, odd_count in ((8, 9), (8, 900_000), (900_000, 8)):
            array = np.full(odd_count if comm.rank == odd else usual_count, 3, "float32")
            error = caught(comm.all_reduce, array)
            assert isinstance(error, hixl.MismatchError) and (array == 3).all()
            assert f"{odd_count} on rank {odd}" in str(error) and f"{usual_count} on" in str(error)

        is_odd, array = comm.rank == odd, np.full(8, comm.rank + 1, "float32")
        calls = {
            "dtype: ": (comm.all_reduce, array.view("int32" if is_odd else "float32")),
            "op: ": (comm.all_reduce, array, "max" if is_odd else "sum"),
            "root: ": (comm.broadcast, array, int(is_odd)),
            "operation: ": (comm.barrier,) if is_odd else (comm.all_gather_v, array),
            "row_shape: ": (comm.all_gather_v, array.reshape(-1, 2 if is_odd else 4)),
        }
        for field, call in calls.items():
            assert field in str(caught(*call)) and (array == comm.rank + 1).all()
        short = caught(comm.all_gather_v, array, out=array[:3] if is_odd else None)
        assert f"rank {odd}'s out has 3 elements" in str(short)
    assert comm.all_reduce(np.array(1)) == comm.size


@check
def small_values(comm):
    root, values = comm.size - 1, [{"rank": r, r: b"x" * 9000 * r} for r in range(comm.size)]
    assert comm.broadcast_value(values[comm.rank], root) == values[root]
    assert comm.broadcast_value(None) is None
    assert comm.gather_values(values[comm.rank], root) == (values if comm.rank == root else None)
    assert comm.all_gather_values(np.int8(comm.rank)) == list(range(comm.size))


@check
def non_blocking_calls_finish_unwaited_and_in_order(comm):
    arrays = [np.full(count, comm.rank + 1) for count in (300_000, 3, 50_000)]
    works = [comm.nonblocking.all_reduce(array, "max") for array in arrays]
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    incoming = np.empty(2_000_000, "int32")
    works.append(comm.nonblocking.send(data(comm.rank, 2_000_000, "int32"), right))
    works.append(comm.nonblocking.recv(incoming, left))
    eventually(lambda: all(work.done() for work in works), 60)
    assert [work.error() for work in works] == [None] * 5
    assert all((array == comm.size).all() for array in arrays)
    assert_same(incoming, data(left, 2_000_000, "int32"))

    gathered = comm.nonblocking.all_gather_v(np.arange(comm.rank))
    comm.all_reduce(arrays[1], "max")  # a blocking call waits for the earlier ones
    assert gathered.done() and len(gathered.wait()) == sum(range(comm.size))


@check
def tags_match_out_of_order_and_batches_do_not_deadlock(comm):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for tag in (1, 2, 2, 3):
        comm.send(np.array([comm.rank, tag]), right, tag)
    assert isinstance(caught(comm.recv, np.empty(3), left, 3), hixl.MismatchError)
    for tag in (3, 2, 1, 2):
        assert comm.recv(np.empty(2, int), left, tag).tolist() == [left, tag]

    for count in (0, 4096, 4097, 3_000_000):
        incoming = np.zeros((2, count), "float32").T
        sends = [Send(data([comm.rank, tag], count), right, tag) for tag in (0, 1)]
        comm.batch([*sends, Recv(incoming[:, 1], left, 1), Recv(incoming[:, 0], left, 0)])
        assert_same(incoming.T, np.stack([data([left, tag], count) for tag in (0, 1)]))


@check
def receives_from_any_rank_keep_each_senders_order(comm):
    for count in (1, 30_000):
        array, senders = np.empty(count, int), []
        sends = [comm.nonblocking.send(np.full(count, n), 0, tag=5) for n in range(3)]
        for _ in range(3 * comm.size * (comm.rank == 0)):
            sender = comm.recv_any(array, tag=5)
            assert (array == senders.count(sender)).all()
            senders.append(sender)
        assert comm.rank != 0 or sorted(senders) == sorted([*range(comm.size)] * 3)
        assert [each.wait() for each in sends] == [None] * 3
        comm.barrier()


@check
def sub_groups(comm):
    with comm.split(comm.rank % 2, key=-comm.rank) as half:
        expected = [rank for rank in reversed(range(comm.size)) if rank % 2 == comm.rank % 2]
        assert half.all_gather(np.array(comm.rank)).tolist() == list(half.world_ranks) == expected
        alone = half.split(0 if half.rank == 0 else None)
        assert alone is None if half.rank else alone.size == 1
    assert isinstance(caught(half.barrier), hixl.AbortedError)

    chosen = sorted({0, comm.size - 1}, reverse=True)
    if comm.rank in chosen:  # the others do not even call
        with comm.subgroup(chosen) as ends:
            assert ends.broadcast_value(comm.rank) == comm.size - 1
    else:
        assert comm.subgroup(chosen) is None
