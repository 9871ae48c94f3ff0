"""The kinds of call that programs make, each written once for hixl and for MPI.

Each kind is a function of the library and a number of float32 elements. It returns two functions:
the one to time, which takes the call's number, and one that checks the results.
"""

import time

import numpy as np

NUM_VARIANTS = 4096  # of sizes and counts. Too many for either library to cache


class HixlCalls:
    def __init__(self, comm):
        import collectives

        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self._send, self._recv = collectives.Send, collectives.Recv
        self.barrier, self.send, self.recv = comm.barrier, comm.send, comm.recv
        self.all_reduce, self.broadcast = comm.all_reduce, comm.broadcast
        self.all_to_all_v, self.broadcast_value = comm.all_to_all_v, comm.broadcast_value
        self.recv_any = comm.recv_any

    def reversed_group(self):
        return HixlCalls(self.comm.split(0, -self.rank))

    def nonblocking_all_reduce(self, array):
        self.comm.nonblocking.all_reduce(array).wait()

    def swap(self, source, to, target, origin):
        self.comm.batch([self._recv(target, origin), self._send(source, to)])

    def gather(self, array, out):
        self.comm.gather(array, out=out)

    def reduce_scatter_v(self, array, counts, out):
        self.comm.reduce_scatter_v(array, counts, out=out)


class MpiCalls:
    def __init__(self, comm):
        from mpi4py import MPI

        self.mpi, self.comm, self.rank, self.size = MPI, comm, comm.rank, comm.size
        self.barrier, self.send, self.recv = comm.Barrier, comm.Send, comm.Recv
        self.broadcast, self.broadcast_value = comm.Bcast, comm.bcast
        self.gather, self._status = comm.Gather, MPI.Status()

    def reversed_group(self):
        return MpiCalls(self.comm.Split(0, -self.rank))

    def all_reduce(self, array):
        self.comm.Allreduce(self.mpi.IN_PLACE, array)

    def nonblocking_all_reduce(self, array):
        self.comm.Iallreduce(self.mpi.IN_PLACE, array).Wait()

    def swap(self, source, to, target, origin):
        self.mpi.Request.Waitall([self.comm.Irecv(target, origin), self.comm.Isend(source, to)])

    def recv_any(self, array, tag):
        self.comm.Recv(array, self.mpi.ANY_SOURCE, tag, self._status)
        return self._status.source

    def reduce_scatter_v(self, array, counts, out):
        self.comm.Reduce_scatter(array, out, counts)

    def all_to_all_v(self, array, counts):
        """The ranks exchange the counts first, as in hixl."""
        self.comm.Alltoall(counts, incoming := np.empty_like(counts))
        result = np.empty(incoming.sum(), array.dtype)
        self.comm.Alltoallv([array, counts], [result, incoming])
        return result


def _data(rank, count):
    return np.arange(count, dtype="float32") % 251 + rank


def _is_sum(library, reduce, count):
    reduce(array := _data(library.rank, count))
    return np.array_equal(array, sum(_data(rank, count) for rank in range(library.size)))


def round_trip(library, count):
    """Between ranks 0 and 1, while any others wait."""
    rank, send, recv = library.rank, library.send, library.recv
    mine, theirs = _data(rank, count), np.zeros(count, "float32")

    def call(_):
        if rank == 0:
            send(mine, 1), recv(theirs, 1)
        elif rank == 1:
            recv(theirs, 0), send(mine, 0)

    return call, lambda: rank > 1 or np.array_equal(theirs, _data(1 - rank, count))


def tagged_round_trip(library, count):
    """Rank 0 sends with three tags. Rank 1 receives them in reverse order, and replies."""
    rank, send, recv = library.rank, library.send, library.recv
    sources = [_data(tag, count) for tag in range(3)]
    targets = [np.zeros(count, "float32") for _ in sources]

    def call(_):
        if rank == 0:
            send(sources[0], 1, 0), send(sources[1], 1, 1), send(sources[2], 1, 2)
            recv(targets[0], 1, 0)
        elif rank == 1:
            recv(targets[2], 0, 2), recv(targets[1], 0, 1), recv(targets[0], 0, 0)
            send(targets[0], 0, 0)

    num_received = {0: 1, 1: 3}.get(rank, 0)
    return call, lambda: np.array_equal(targets[:num_received], sources[:num_received])


def any_source(library, count):
    """Rank 0 replies to each other rank, in the order in which their messages arrive."""
    rank, send, recv, recv_any = library.rank, library.send, library.recv, library.recv_any
    mine, theirs, others = _data(rank, count), np.zeros(count, "float32"), range(1, library.size)

    def call(_):
        if rank == 0:
            for _ in others:
                send(theirs, recv_any(theirs, 7), 7)
        else:
            send(mine, 0, 7), recv(theirs, 0, 7)

    return call, lambda: rank == 0 or np.array_equal(theirs, mine)


def halo(library, count):
    """Every rank sends to its right and receives from its left."""
    right, left = ((library.rank + step) % library.size for step in (1, -1))
    mine, theirs, swap = _data(library.rank, count), np.zeros(count, "float32"), library.swap
    return lambda _: swap(mine, right, theirs, left), lambda: np.array_equal(
        theirs, _data(left, count)
    )


def round_trip_of_new_data(library, count):
    """As in a real program, a rank writes its array before it sends it."""
    rank, send, recv = library.rank, library.send, library.recv
    mine, theirs = np.zeros((2, 4 * count), "uint8")

    def call(_):
        if rank == 0:
            mine.fill(1), send(mine, 1), recv(theirs, 1)
        elif rank == 1:
            recv(theirs, 0), mine.fill(2), send(mine, 0)

    return call, lambda: rank > 1 or (theirs == 2 - rank).all()


def halo_of_new_data(library, count):
    right, left = ((library.rank + step) % library.size for step in (1, -1))
    mine, theirs = np.zeros((2, 4 * count), "uint8")

    def call(_):
        mine.fill(1 + library.rank), library.swap(mine, right, theirs, left)

    return call, lambda: (theirs == 1 + left).all()


def all_reduce(library, count):
    zeros, reduce = np.zeros(count, "float32"), library.all_reduce
    return lambda _: reduce(zeros), lambda: _is_sum(library, reduce, count)


def nonblocking_all_reduce(library, count):
    zeros, reduce = np.zeros(count, "float32"), library.nonblocking_all_reduce
    return lambda _: reduce(zeros), lambda: _is_sum(library, reduce, count)


def subgroup_all_reduce(library, count):
    if not hasattr(library, "subgroup"):
        library.subgroup = library.reversed_group()
    return all_reduce(library.subgroup, count)


def all_reduce_of_new_sizes(library, count):
    zeros, reduce = np.zeros(2 * count, "float32"), library.all_reduce
    return lambda n: reduce(zeros[: count + n % count]), lambda: _is_sum(library, reduce, count + 1)


def all_to_all_v(library, count):
    """Every call has new counts, of `count` on average."""
    rank, size, exchange = library.rank, library.size, library.all_to_all_v
    everyones = np.random.default_rng(0).integers(1, 2 * count, (size, NUM_VARIANTS, size))
    source = _data(rank, 2 * count * size)
    calls = [(source[: counts.sum()], counts) for counts in everyones[rank]]

    def is_right():
        rows = everyones[:, 0]
        parts = (_data(n, rows[n, : rank + 1].sum())[-rows[n, rank] :] for n in range(size))
        return np.array_equal(exchange(*calls[0]), np.concatenate([*parts]))

    return lambda n: exchange(*calls[n % NUM_VARIANTS]), is_right


def reduce_scatter_v(library, count):
    """Every call has new counts, of `count` on average."""
    rank, size, reduce = library.rank, library.size, library.reduce_scatter_v
    variants = np.random.default_rng(0).integers(1, 2 * count, (NUM_VARIANTS, size)).tolist()
    source, target = _data(rank, 2 * count * size), np.zeros(2 * count, "float32")
    calls = [(source[: sum(counts)], counts, target[: counts[rank]]) for counts in variants]

    def is_right():
        _, counts, out = calls[0]
        reduce(*calls[0])
        total = sum(_data(peer, sum(counts[: rank + 1])) for peer in range(size))
        return np.array_equal(out, total[-counts[rank] :])

    return lambda n: reduce(*calls[n % NUM_VARIANTS]), is_right


def broadcast(library, count):
    array, share = _data(library.rank, count), library.broadcast
    return lambda _: share(array), lambda: np.array_equal(array, _data(0, count))


def gather(library, count):
    mine, collect = _data(library.rank, count), library.gather
    out = np.zeros((library.size, count), "float32") if library.rank == 0 else None
    expected = [_data(rank, count) for rank in range(library.size)]
    return lambda _: collect(mine, out), lambda: out is None or np.array_equal(out, expected)


def broadcast_value(library, _):
    share = library.broadcast_value
    return lambda n: share({"step": n}), lambda: share({"rank": library.rank}) == {"rank": 0}


def measure(library, kind, count, iterations):
    call, is_right = globals()[kind](library, count)
    for number in range(1 + iterations // 10):
        call(number)
    library.barrier()
    start = time.perf_counter()
    for number in range(iterations):
        call(number)
    seconds = (time.perf_counter() - start) / iterations
    library.barrier()
    return {"seconds": seconds, "wrong": int(not is_right())}
