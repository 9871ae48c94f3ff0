"""Collectives on streams, and kernels as reductions."""

import time
from functools import reduce

import numpy as np
import pytest

import collectives
import hixl
from launcher import spawn
from tests.support import PATHS, caught

ABS_MAX = """
void abs_max(int64_t block, int64_t num_blocks, int32_t* total, const int32_t* next, int64_t n) {
  for (int64_t i = 0; i < n; ++i)
    if (__builtin_abs(next[i]) > __builtin_abs(total[i])) total[i] = next[i];
}
"""


def abs_max(block, num_blocks, total, other, count):
    np.copyto(total, other, where=abs(other) > abs(total))


def contribution(rank, count):
    """No two ranks have values of equal magnitude, so the order of reduction does not matter."""
    return np.random.default_rng(rank).integers(-1000, 1000, count, "int32") * 8 + rank


def reduce_by_kernels():
    comm, checked = collectives.init(), 0
    for kernel in (hixl.Kernel(ABS_MAX, "abs_max"), abs_max):
        for count in (0, 4, 4, 1_000_004):
            parts = [contribution(rank, count) for rank in range(comm.size)]
            expected = reduce(lambda a, b: np.where(abs(b) > abs(a), b, a), parts)
            for place in (np.copy, lambda array: hixl.current_device().array(array).numpy()):
                mine = place(parts[comm.rank])
                piece = comm.reduce_scatter(mine, kernel)
                assert np.array_equal(piece, np.split(expected, comm.size)[comm.rank])
                assert np.array_equal(comm.all_reduce(mine, kernel), expected)
                checked += 1
    differing = caught(comm.all_reduce, parts[0], abs_max if comm.rank else "max")
    wrong_dtype = caught(comm.all_reduce, np.zeros(1), hixl.Kernel(ABS_MAX, "abs_max"))
    assert isinstance(differing, hixl.MismatchError) and "abs_max" in str(differing)
    assert isinstance(wrong_dtype, hixl.CompileError)

    def broken(*_):
        raise OSError("the cause")

    assert "the cause" in str(caught(comm.all_reduce, parts[0], broken))
    return checked


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.slow
def test_a_kernel_can_be_the_reduction(path):
    assert spawn(reduce_by_kernels, **PATHS[path]) == [16] * 4


def use_streams():
    comm, first, second = collectives.init(), hixl.Stream(), hixl.Stream()
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    strided, received, small, other = np.zeros(20)[::2], np.zeros(10), np.ones(3), np.ones(5)

    # The ranks' streams run at different speeds, yet the collectives keep the program's order.
    (first if comm.rank % 2 else second).call(time.sleep, 0.2)
    first.call(strided.fill, comm.rank)
    gathered = comm.on(first).all_gather(strided)
    comm.on(second).all_reduce(small)
    comm.on(first).batch([collectives.Send(strided, right), collectives.Recv(received, left)])
    later = comm.nonblocking.all_reduce(other)
    assert comm.all_gather_values(comm.rank) == [0, 1, 2, 3] and later.done()
    first.synchronize()
    assert gathered.wait()[:, 0].tolist() == [0, 1, 2, 3] and (received == left).all()
    assert small[0] == other[0] == 4

    with first.capture() as graph:
        first.call(np.add, strided, 1, out=strided)
        assert comm.on(first).all_reduce(strided) is None
        comm.on(first).batch([collectives.Send(strided, right), collectives.Recv(received, left)])
    for _ in range(3):
        first.replay(graph)
    first.synchronize()
    return received.tolist()


@pytest.mark.parametrize("path", PATHS)
def test_collectives_run_on_streams_in_the_programs_order_and_replay(path):
    assert spawn(use_streams, **PATHS[path]) == [[4 * (4 * (6 + 4 + 1) + 1)] * 10] * 4


def test_a_failed_stream_does_not_leave_its_peers_waiting():
    def rank():
        comm, stream = collectives.init(), hixl.Stream()
        stream.call(lambda: 1 / comm.rank)
        comm.on(stream).barrier()
        return repr(caught(stream.synchronize))

    own, peers = spawn(rank, 2)
    assert own.startswith("ZeroDivisionError") and peers.startswith("AbortedError")
    assert "rank 0 aborted" in peers and "skipped barrier after ZeroDivisionError" in peers


def test_a_collective_that_would_wait_for_its_own_stream_is_refused():
    def rank():
        comm, stream = collectives.init(), hixl.Stream()
        with stream.capture() as graph:
            stream.call(comm.barrier)
            comm.on(stream).barrier()
        stream.replay(graph)
        return str(caught(stream.synchronize))

    assert "use comm.on(stream)" in spawn(rank, 1)[0]
