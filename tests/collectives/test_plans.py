"""Plans, run with no process at all."""

from collections import defaultdict
from itertools import accumulate, pairwise

import numpy as np
import pytest

from collectives.plans import algorithms
from collectives.plans.model import Link, Space, Topology


def consecutive(*sizes):
    return [range(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


LAYOUTS = {
    "one": consecutive(1),
    "seven": consecutive(7),
    "flat": consecutive(*[1] * 5),
    "uneven": consecutive(3, 1, 4),
    "interleaved": [[0, 2, 5], [1, 3], [4, 6]],
    "256 ranks": consecutive(*[8] * 32),
}


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS)
def topology(request):
    return Topology(request.param)


def inputs_for(topology, count):
    return np.random.default_rng(0).integers(1 << 40, size=(topology.size, count))


def simulate(topology, plan, inputs, output_count):
    """Sums, one round after another. Returns the outputs and the elements between servers."""
    outputs, scratch, crossed = np.full((topology.size, output_count), -1), defaultdict(dict), 0

    def span(rank, place, length):
        if place.space is Space.SCRATCH:
            return scratch[rank].setdefault(place.offset, np.full(length, -1))
        return (inputs, outputs)[place.space][rank][place.offset : place.offset + length]

    for link, moves in plan.rounds:
        values = [sum(span(r, move.source, move.length) for r in move.sources) for move in moves]
        for move, value in zip(moves, values, strict=True):
            assert len(value) == move.length and (move.stage is not None or len(move.sources) == 1)
            for target in move.targets:
                span(target, move.target, move.length)[:] = value
                remote = sum(topology.link(s, target) is Link.ZMQ for s in move.sources)
                assert link is Link.ZMQ or not remote
                crossed += remote * move.length
    return outputs, crossed


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("itemsize", [1, 1 << 20], ids=["small", "large"])
@pytest.mark.parametrize("count", [0, 1, 20_001])
def test_all_reduce(topology, count, itemsize, strict):
    inputs = inputs_for(topology, count)
    plan = algorithms.all_reduce(topology, count, itemsize, strict)
    outputs, crossed = simulate(topology, plan, inputs, count)
    assert (outputs == inputs.sum(axis=0)).all()
    assert strict or crossed == 2 * (len(topology.servers) - 1) * count


def test_reduce_scatter_and_all_gather(topology):
    counts = [rank % 4 for rank in topology.ranks]
    bounds, inputs = np.cumsum([0, *counts]), inputs_for(topology, sum(counts) + 3)
    outputs, _ = simulate(topology, algorithms.reduce_scatter(topology, counts, False), inputs, 3)
    for rank, (start, stop) in enumerate(pairwise(bounds)):
        assert (outputs[rank, : stop - start] == inputs.sum(axis=0)[start:stop]).all()
    plan = algorithms.all_gather(topology, counts)
    outputs, crossed = simulate(topology, plan, inputs, sum(counts))
    assert (outputs == np.concatenate([inputs[r, :n] for r, n in enumerate(counts)])).all()
    assert crossed == (len(topology.servers) - 1) * sum(counts)


def test_a_large_broadcast_leaves_the_root_once(topology):
    root, count = topology.size // 2, 70_000 if topology.size > 8 else 1_100_000
    inputs, plan = inputs_for(topology, count), algorithms.broadcast(topology, count, root)
    outputs, _ = simulate(topology, plan, inputs, count)
    assert (np.delete(outputs, root, axis=0) == inputs[root]).all() and (outputs[root] == -1).all()
    across = [move for link, moves in plan.rounds if link is Link.ZMQ for move in moves]
    assert sum(m.length * len(m.targets) for m in across if m.sources == (root,)) <= count


def test_all_to_all(topology):
    counts = np.random.default_rng(1).integers(3, size=(topology.size, topology.size))
    inputs, starts = inputs_for(topology, 2 * topology.size), counts.cumsum(axis=1) - counts
    plan = algorithms.all_to_all(topology, counts.tolist())
    outputs, _ = simulate(topology, plan, inputs, 2 * topology.size)
    for rank in topology.ranks:
        parts = [inputs[s, starts[s, rank] :][: counts[s, rank]] for s in topology.ranks]
        assert (outputs[rank, : counts[:, rank].sum()] == np.concatenate(parts)).all()


def test_no_rank_leaves_the_opening_before_it_has_heard_from_all(topology):
    heard = {rank: {rank} for rank in topology.ranks}
    for _, moves in algorithms.barrier(topology).rounds:
        news = [set().union(*(heard[rank] for rank in move.sources)) for move in moves]
        for move, known in zip(moves, news, strict=True):
            assert move.target.space is Space.SCRATCH or len(known) == topology.size
            for target in move.targets:
                heard[target] = heard[target] | known
    assert all(len(known) == topology.size for known in heard.values())
