"""Each operation of `torch.distributed` on hixl's backend and on Gloo, in turn in one job."""

import statistics
import time
from functools import partial

import launcher
from benchmarks.tables import microseconds, table
from benchmarks.turns import in_turns
from hixl.base.units import KiB, MiB, format_bytes

SIZES = (64, 4 * KiB, 64 * KiB, MiB, 16 * MiB)  # of a rank's larger buffer
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
_SAMPLE_S = 0.02


def time_in_turns(actions, repeats):
    """Median seconds for one call of each, on the slowest rank."""
    import torch
    import torch.distributed as dist

    def sample(name, times):
        dist.barrier()
        since = time.perf_counter()
        for _ in range(times):
            actions[name]()
        dist.all_reduce(seconds := torch.tensor(time.perf_counter() - since), dist.ReduceOp.MAX)
        return seconds.item() / times

    def count_for(name):
        """The first two calls warm up. One that is slow even then needs no further estimate."""
        is_slow = min(sample(name, 1), sample(name, 1)) > 5 * _SAMPLE_S
        return 1 if is_slow else max(1, int(_SAMPLE_S / sample(name, 2)))

    counts = {name: count_for(name) for name in actions}
    samples = {name: [] for name in actions}
    for name in in_turns(list(actions), repeats):
        samples[name].append(sample(name, counts[name]))
    return {name: statistics.median(each) for name, each in samples.items()}


def operations(nbytes):
    """By name: a call that takes `group=`, and the tensors that hold its result on this rank."""
    import torch
    import torch.distributed as dist

    rank, size = dist.get_rank(), dist.get_world_size()
    values = (torch.arange(nbytes // 4) % 251 + rank).float()
    whole, other, piece = values.clone(), values.clone(), values.chunk(size)[0].clone()
    pieces = [each.clone() for each in values.chunk(size)]
    listed, at_root = (pieces, [whole]) if rank == 0 else (None, [])

    def reset():
        whole.copy_(values), other.zero_(), piece.fill_(rank)
        for index, each in enumerate(pieces):
            each.fill_(index + 10 * rank)

    def round_trip(group):
        if rank % 2:
            dist.recv(other, rank - 1, group), dist.send(other, rank - 1, group)
        else:
            dist.send(whole, rank + 1, group), dist.recv(other, rank + 1, group)

    return reset, {
        "all_reduce": (partial(dist.all_reduce, whole), [whole]),
        "reduce": (partial(dist.reduce, whole, 0), at_root),
        "broadcast": (partial(dist.broadcast, whole, 0), [whole]),
        "all_gather_single": (partial(dist.all_gather_single, other, piece), [other]),
        "all_gather": (partial(dist.all_gather, pieces, piece), pieces),
        "reduce_scatter_single": (partial(dist.reduce_scatter_single, piece, whole), [piece]),
        "reduce_scatter": (partial(dist.reduce_scatter, piece, pieces), [piece]),
        "all_to_all_single": (partial(dist.all_to_all_single, other, whole), [other]),
        "gather": (partial(dist.gather, piece, listed, 0), pieces),
        "scatter": (partial(dist.scatter, piece, listed, 0), [piece]),
        "send and recv": (round_trip, [other]),
        **({"barrier": (dist.barrier, [])} if nbytes == SIZES[0] else {}),
    }


def beside_gloo(groups, repeats):
    import torch

    seconds = {}
    for nbytes in SIZES:
        reset, calls = operations(nbytes)
        for operation, (call, results) in calls.items():
            actions = {name: partial(call, group=group) for name, group in groups.items()}
            outcomes = []
            for action in actions.values():
                reset(), action()
                outcomes.append([each.clone() for each in results])
            torch.testing.assert_close(*outcomes, rtol=0, atol=0)
            if operation.endswith("reduce"):  # sums in place would grow to infinity
                calls["all_reduce"][1][0].zero_()
            seconds.setdefault(operation, {})[nbytes] = time_in_turns(actions, repeats)
    return seconds


def overheads(repeats):
    """Seconds of an all_reduce, of PyTorch's dispatch to an empty backend, and of our own call."""
    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers "fake")

    from collectives.torch import communicator_of

    empty, comm, seconds = dist.new_group(backend="fake"), communicator_of(), {}
    for nbytes in SIZES[:3]:
        x = torch.zeros(nbytes // 4)
        actions = {
            "torch": partial(dist.all_reduce, x, group=dist.group.WORLD),
            "empty": partial(dist.all_reduce, x, group=empty),
            "numpy": partial(comm.all_reduce, x.numpy()),
        }
        seconds[nbytes] = time_in_turns(actions, 5 * repeats)
    return seconds


def rank(repeats):
    import torch.distributed as dist

    dist.init_process_group("hixl")
    groups = {"hixl": None, "Gloo": dist.new_group(backend="gloo")}
    results = overheads(repeats), beside_gloo(groups, repeats)
    dist.destroy_process_group()
    return results


def measure(repeats):
    """By number of ranks. Pinning would slow Gloo's threads."""
    return {
        n: launcher.spawn(rank, n, args=[repeats], env=ENVIRONMENT, pin=False)[0] for n in (2, 4)
    }


def report(results, targets):
    def compare(operation, nbytes, ranks):
        if (seconds := results[ranks][1][operation].get(nbytes)) is None:
            return ""
        name = f"{operation}, {format_bytes(nbytes)}, {ranks} ranks"
        ratio = targets.at_least(name, seconds["Gloo"] / seconds["hixl"], 3, "{:.1f}")
        return f"{microseconds(1e6 * seconds['hixl'])} ({ratio}x)"

    tables, rows = [], []
    for ranks, (costs, calls) in results.items():
        cells = [[each, *(compare(each, nbytes, ranks) for nbytes in SIZES)] for each in calls]
        tables.append(table([f"{ranks} ranks", *map(format_bytes, SIZES)], cells))
        for nbytes, seconds in costs.items():
            name, us = f"{format_bytes(nbytes)}, {ranks} ranks", [1e6 * x for x in seconds.values()]
            extra = targets.under(f"us added to all_reduce, {name}", us[0] - us[1] - us[2], 5)
            rows.append([name, *map(microseconds, us), extra])
    heading = ["all_reduce, us", "Through PyTorch", "Empty backend", "NumPy call", "Added"]
    return *tables, table(heading, rows)
