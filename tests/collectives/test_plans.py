"""The ranks' plans, simulated together in one process."""

from collections import Counter, defaultdict
from itertools import groupby

import numpy as np
import pytest

from hixl._native import Algorithm, Operation, Topology, make_plan

WHOLE, NOTHING, SCRATCH = -1, -2, 2

# Each rank's server.
LAYOUTS = {
    "one": [0],
    "two": [0, 0],
    "seven": [0] * 7,
    "pair": [0, 1],
    "flat": [0, 1, 2, 3, 4],
    "two servers": [0, 0, 0, 1],
    "uneven": [0, 0, 0, 1, 2, 2, 2, 2],
    "interleaved": [0, 1, 0, 1, 2, 0, 2],
    "128 ranks": [rank // 8 for rank in range(128)],
}

every_algorithm = pytest.mark.parametrize("algorithm", Algorithm)


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS)
def servers(request):
    return request.param


def plans_of(servers, operation, algorithm=Algorithm.bandwidth, root=0, strict=False):
    return [
        make_plan(Topology(rank, servers), Operation[operation], algorithm, root, strict)
        for rank in range(len(servers))
    ]


def rounds_in_step(servers, plans):
    """Each round, with the ranks that take part in it: a server, or everyone."""
    left = {rank: list(plan.rounds) for rank, plan in enumerate(plans)}
    while any(left.values()):
        for server in set(servers):
            ranks = [rank for rank in left if servers[rank] == server]
            while left[ranks[0]] and not left[ranks[0]][0].is_across:
                yield {rank: left[rank].pop(0) for rank in ranks}
        if any(left.values()):
            yield {rank: rounds.pop(0) for rank, rounds in left.items()}


def simulate(servers, plans, inputs, pieces_in, pieces_out):
    """Sums. The pieces are lengths, by rank. Returns the outputs, and what crossed servers."""
    outputs = [np.full(sum(lengths), -1) for lengths in pieces_out]
    scratch, crossed = defaultdict(dict), Counter()
    if num_pieces := plans[0].num_pieces:
        pieces_in = pieces_out = [list(map(len, np.array_split(inputs[0], num_pieces)))] * len(
            plans
        )

    def part(rank, place):
        space = plans[rank].scratch_like if place.space == SCRATCH else place.space
        lengths = (pieces_in, pieces_out)[space][rank]
        start = sum(lengths[: max(0, place.piece)])
        length = [*lengths, 0, sum(lengths)][place.piece]  # NOTHING and WHOLE count from the end
        if place.space == SCRATCH:
            assert place.slot < plans[rank].num_slots
            return scratch[rank].setdefault(place.slot, np.full(length, -1))
        return (inputs, outputs)[space][rank][start : start + length]

    for rounds in rounds_in_step(servers, plans):
        assert len({each.is_across for each in rounds.values()}) == 1
        lanes, messages, writes = {}, defaultdict(list), []
        for rank, each in rounds.items():
            for offer in each.offers:
                assert offer.lane < each.num_lanes and (rank, offer.lane) not in lanes
                lanes[rank, offer.lane] = part(rank, offer.place).copy()
            for send in each.sends:
                messages[rank, send.peer].append(value := part(rank, send.place).copy())
                crossed[rank] += len(value) * (servers[rank] != servers[send.peer])
        for rank, each in rounds.items():
            receives, sources = each.receives, each.sources
            received = [messages[receive.peer, rank].pop(0) for receive in receives]
            for receive, value in zip(receives, received, strict=True):
                assert len(value) == len(part(rank, receive.place))
                writes += [] if each.reduces else [(part(rank, receive.place), value)]
            for step in each.steps:
                operands = [
                    part(rank, step.own) if source.rank == rank
                    else received[source.lane] if each.is_across
                    else lanes[source.rank, source.lane]
                    for source in sources[step.first : step.first + step.count]
                ]  # fmt: skip
                assert each.reduces or len(operands) == 1
                writes.append((part(rank, step.target), sum(operands)))
        assert not any(messages.values())
        for target, value in writes:
            assert len(target) == len(value)
            target[:] = value
    return outputs, crossed


def inputs_for(lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(1 << 40, size=length) for length in lengths]


def same(got, expected):
    return all(map(np.array_equal, got, expected)) and len(got) == len(expected)


@every_algorithm
@pytest.mark.parametrize("count", [0, 1, 301])
def test_all_reduce(servers, algorithm, count):
    size, whole = len(servers), [[count]] * len(servers)
    inputs, plans = inputs_for([count] * size), plans_of(servers, "all_reduce", algorithm)
    outputs, crossed = simulate(servers, plans, inputs, whole, whole)
    assert same(outputs, [sum(inputs)] * size)
    assert crossed.total() == 2 * (len(set(servers)) - 1) * count


@pytest.mark.parametrize("strict", [False, True])
def test_reduce_and_reduce_scatter(servers, strict):
    size, counts = len(servers), [rank % 4 for rank in range(len(servers))]
    inputs, root = inputs_for([sum(counts)] * size), size // 2
    plans = plans_of(servers, "reduce_scatter", strict=strict)
    outputs, _ = simulate(servers, plans, inputs, [counts] * size, [[n] for n in counts])
    assert same(outputs, np.split(sum(inputs), np.cumsum(counts)[:-1]))

    plans, whole = plans_of(servers, "reduce", root=root, strict=strict), [[sum(counts)]] * size
    outputs, _ = simulate(servers, plans, inputs, whole, whole)
    assert same([outputs.pop(root)], [sum(inputs)]) and all((each == -1).all() for each in outputs)
    order = [source.rank for source in plans[root].rounds[-1].sources]
    assert not strict or order == list(range(size))


@every_algorithm
def test_all_gather(servers, algorithm):
    size, counts = len(servers), [rank % 4 for rank in range(len(servers))]
    inputs, plans = inputs_for(counts), plans_of(servers, "all_gather", algorithm)
    outputs, crossed = simulate(servers, plans, inputs, [[n] for n in counts], [counts] * size)
    assert same(outputs, [np.concatenate(inputs)] * size)
    is_relayed = algorithm is Algorithm.latency
    assert is_relayed or crossed.total() == (len(set(servers)) - 1) * sum(counts)


@every_algorithm
def test_a_broadcast_from_any_root_leaves_it_once(servers, algorithm):
    size, whole = len(servers), [[50]] * len(servers)
    for root in range(0, size, 1 + size // 9 * 3):
        inputs, plans = inputs_for([50] * size), plans_of(servers, "broadcast", algorithm, root)
        outputs, crossed = simulate(servers, plans, inputs, whole, whole)
        assert (outputs.pop(root) == -1).all() and same(outputs, [inputs[root]] * (size - 1))
        assert algorithm is Algorithm.latency or crossed[root] <= 50


def test_gather_and_scatter(servers):
    size, root = len(servers), len(servers) // 2
    inputs, one, each = inputs_for([3] * size), [[3]] * size, [[3] * size] * size
    gathered, _ = simulate(servers, plans_of(servers, "gather", root=root), inputs, one, each)
    assert same([gathered[root]], [np.concatenate(inputs)])
    outputs, _ = simulate(servers, plans_of(servers, "scatter", root=root), gathered, each, one)
    assert same(outputs, inputs)


def test_all_to_all(servers):
    counts = np.random.default_rng(1).integers(3, size=(len(servers), len(servers)))
    inputs, plans = inputs_for(counts.sum(axis=1)), plans_of(servers, "all_to_all")
    outputs, _ = simulate(servers, plans, inputs, counts.tolist(), counts.T.tolist())
    parts = [np.split(each, row.cumsum()[:-1]) for each, row in zip(inputs, counts, strict=True)]
    assert same(outputs, [np.concatenate(column) for column in zip(*parts, strict=True)])


def opening_of(servers, plans):
    """For each round of the opening: whom each rank receives from, and who writes an output."""
    for rounds in rounds_in_step(servers, plans):
        senders, writers = {}, set()
        for rank, each in rounds.items():
            peers = [peer for peer, _ in groupby(receive.peer for receive in each.receives)]
            senders[rank] = peers if each.is_across else sorted(rounds)
            places = [step.target for step in each.steps] + [x.place for x in each.receives]
            writers |= {rank for place in places if place.space == 1 and place.piece != NOTHING}
        if any(set(peers) - {rank} for rank, peers in senders.items()) or len(servers) == 1:
            yield senders, writers
        if not plans[0].is_relayed:
            return


@pytest.mark.parametrize("operation", [name for name in Operation.__members__ if name != "send"])
@every_algorithm
def test_every_opening_is_the_barriers_and_nobody_writes_before_receiving_from_all(
    servers, operation, algorithm
):
    plans, size = plans_of(servers, operation, algorithm, len(servers) - 1), len(servers)
    assert len({plan.has_opening for plan in plans}) == 1
    if not plans[0].has_opening:
        return  # the barrier runs first
    opening = list(opening_of(servers, plans))
    barrier = list(opening_of(servers, plans_of(servers, "all_reduce", Algorithm.latency)))
    assert [senders for senders, _ in opening] == [senders for senders, _ in barrier]
    known = {rank: {rank} for rank in range(size)}
    for senders, writers in opening:
        known |= {r: known[r].union(*(known[peer] for peer in senders[r])) for r in senders}
        assert all(len(known[rank]) == size for rank in writers)
    assert all(len(each) == size for each in known.values())
