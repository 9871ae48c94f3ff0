"""One plan for each collective, on any topology.

Data is cut into *pieces*, each with an owner. Three patterns do all the work: reduce each piece
to its owner, spread each piece from its owner, and move pieces straight from rank to rank. The
first two carry a piece between two servers at most once.

Every element is reduced by one rank, or by all in the same order, so all get the same bits.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from collectives.plans.model import Link, Move, Opening, Place, Plan, Ranks, Round, Space, Topology
from hixl.reductions import Stage
from hixl.units import KiB, MiB

INPUT, OUTPUT, SCRATCH = Place(Space.INPUT), Place(Space.OUTPUT), Place(Space.SCRATCH)

# Up to these sizes, fewer rounds and messages beat fewer bytes. Measured with `hixl bench`.
_SMALL_WITHIN_BYTES = 64 * KiB  # what one rank reads from its peers
_SMALL_ACROSS_BYTES = 2 * MiB  # what the hub takes in

_PIECE_ALIGNMENT = 64  # elements, so that two owners never write to one cache line


class Piece(NamedTuple):
    owner: int
    source: Place
    target: Place
    length: int


def barrier(topology: Topology) -> Plan:
    return _small_all_reduce(topology, 0)


def all_reduce(topology: Topology, count: int, itemsize: int, strict: bool) -> Plan:
    """Each rank reduces one piece, then spreads it."""
    if not _is_small(topology, count * itemsize):
        lengths = _split_evenly(count, topology.size)
    elif strict and topology.is_hierarchical:
        lengths = [count]
    else:
        return _small_all_reduce(topology, count)
    pieces = [Piece(rank, _input(at), _output(at), n) for rank, at, n in _laid_out(lengths)]
    results = [piece._replace(source=piece.target) for piece in pieces]
    return _plan(*_reduce(topology, pieces, strict), *_spread(topology, results))


def reduce(topology: Topology, count: int, root: int, strict: bool) -> Plan:
    return _plan(*_reduce(topology, [Piece(root, INPUT, OUTPUT, count)], strict))


def reduce_scatter(topology: Topology, counts: Sequence[int], strict: bool) -> Plan:
    pieces = [Piece(rank, _input(at), OUTPUT, n) for rank, at, n in _laid_out(counts)]
    return _plan(*_reduce(topology, pieces, strict))


def all_gather(topology: Topology, counts: Sequence[int]) -> Plan:
    pieces = [Piece(rank, INPUT, _output(at), n) for rank, at, n in _laid_out(counts)]
    kept = [Move((rank,), source, (rank,), target, n) for rank, source, target, n in pieces]
    across, within = _spread(topology, pieces)
    return _plan(across, Round(Link.SHM, kept + within.moves))


def broadcast(topology: Topology, nbytes: int, root: int) -> Plan:
    """From the root's input to the others' output.

    With several other servers, the root deals each a different piece and they share the pieces
    among themselves, so that its own link carries the data only once.
    """
    others = [server for server in topology.servers if root not in server]
    if len(others) < 2 or nbytes * len(others) <= _SMALL_ACROSS_BYTES:
        return _plan(*_spread(topology, [Piece(root, INPUT, OUTPUT, nbytes)]))
    proxies = tuple(topology.proxy(server, root) for server in others)
    deal, share, within = [], [], []
    for index, at, n in _laid_out(_split_evenly(nbytes, len(proxies))):
        holder = proxies[index]
        deal.append(Move((root,), _input(at), (holder,), _output(at), n))
        share.append(Move((holder,), _output(at), _without(proxies, holder), _output(at), n))
        within += _spread(topology, [Piece(root, _input(at), _output(at), n)])[1].moves
    return _plan(Round(Link.ZMQ, deal), Round(Link.ZMQ, share), Round(Link.SHM, within))


def gather(topology: Topology, count: int, root: int) -> Plan:
    moves = (Move((r,), INPUT, (root,), _output(r * count), count) for r in topology.ranks)
    return _direct(topology, moves)


def scatter(topology: Topology, count: int, root: int) -> Plan:
    moves = (Move((root,), _input(r * count), (r,), OUTPUT, count) for r in topology.ranks)
    return _direct(topology, moves)


def all_to_all(topology: Topology, counts: Sequence[Sequence[int]]) -> Plan:
    """Rank i sends `counts[i][j]` elements to rank j."""
    moves, filled = [], [0] * topology.size
    for sender, row in enumerate(counts):
        for receiver, at, n in _laid_out(row):
            moves.append(Move((sender,), _input(at), (receiver,), _output(filled[receiver]), n))
            filled[receiver] += n
    return _direct(topology, moves)


def _small_all_reduce(topology: Topology, count: int) -> Plan:
    """Within, across, within, in as few rounds as can be.

    Whatever the count, the same ranks talk in the same rounds, and every rank hears from every
    other, at first or second hand, before it writes its output. That makes this the opening.
    """
    if topology.is_one_server:
        everyone = Move(topology.ranks, INPUT, topology.ranks, OUTPUT, count, Stage.WHOLE)
        return Plan([Round(Link.SHM, [everyone])], Opening.BUILT_IN)

    nested, leaders = topology.is_hierarchical, topology.leaders
    source, stage = (SCRATCH, Stage.FROM_PARTIALS) if nested else (INPUT, Stage.WHOLE)
    if len(leaders) == 2:
        rounds = [Round(Link.ZMQ, [Move(leaders, source, leaders, OUTPUT, count, stage)])]
    else:
        hub, spokes = leaders[:1], leaders[1:]
        rounds = [
            Round(Link.ZMQ, [Move(leaders, source, hub, OUTPUT, count, stage)]),
            Round(Link.ZMQ, [Move(hub, OUTPUT, spokes, OUTPUT, count)]),
        ]
    if nested:
        up = [Move(s, INPUT, s[:1], SCRATCH, count, Stage.TO_PARTIAL) for s in topology.servers]
        down = [Move(s[:1], OUTPUT, s[1:], OUTPUT, count) for s in topology.servers if s[1:]]
        rounds = [Round(Link.SHM, up), *rounds, Round(Link.SHM, down)]
    return Plan(rounds, Opening.BUILT_IN)


def _reduce(topology: Topology, pieces: Sequence[Piece], strict: bool) -> list[Round]:
    """Each server reduces its own share first, unless `strict` demands plain rank order."""
    if strict or not topology.is_hierarchical:
        moves = [
            Move(topology.ranks, source, (owner,), target, n, Stage.WHOLE)
            for owner, source, target, n in pieces
        ]
        return [Round(Link.SHM if topology.is_one_server else Link.ZMQ, moves)]
    within, across = [], []
    for index, (owner, source, target, n) in enumerate(pieces):
        partial = Place(Space.SCRATCH, index)
        proxies = tuple(topology.proxy(server, owner) for server in topology.servers)
        for server, proxy in zip(topology.servers, proxies, strict=True):
            within.append(Move(server, source, (proxy,), partial, n, Stage.TO_PARTIAL))
        across.append(Move(proxies, partial, (owner,), target, n, Stage.FROM_PARTIALS))
    return [Round(Link.SHM, within), Round(Link.ZMQ, across)]


def _spread(topology: Topology, pieces: Sequence[Piece]) -> tuple[Round, Round]:
    """To every rank but the owner: first to its proxy on each server, then to the rest there."""
    across, within = [], []
    for owner, source, target, n in pieces:
        proxies = tuple(topology.proxy(server, owner) for server in topology.servers)
        across.append(Move((owner,), source, _without(proxies, owner), target, n))
        for server, proxy in zip(topology.servers, proxies, strict=True):
            if len(server) > 1:
                held = source if proxy == owner else target
                within.append(Move((proxy,), held, _without(server, proxy), target, n))
    return Round(Link.ZMQ, across), Round(Link.SHM, within)


def _direct(topology: Topology, moves: Iterable[Move]) -> Plan:
    rounds = {link: Round(link, []) for link in Link}
    for move in moves:
        rounds[topology.link(move.sources[0], move.targets[0])].moves.append(move)
    return _plan(*rounds.values())


def _plan(*rounds: Round) -> Plan:
    """Leave out whatever would move nothing."""
    useful = (Round(link, [m for m in moves if m.length and m.targets]) for link, moves in rounds)
    return Plan([each for each in useful if each.moves])


def _is_small(topology: Topology, nbytes: int) -> bool:
    if topology.is_one_server:
        return nbytes * (topology.size - 1) <= _SMALL_WITHIN_BYTES
    return nbytes * (len(topology.servers) - 1) <= _SMALL_ACROSS_BYTES


def _split_evenly(count: int, parts: int) -> list[int]:
    """The last pieces are shorter, or empty, where `count` does not divide."""
    most = -(-count // (parts * _PIECE_ALIGNMENT)) * _PIECE_ALIGNMENT
    return [max(0, min(most, count - part * most)) for part in range(parts)]


def _laid_out(lengths: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The index, offset and length of pieces that lie end to end."""
    return zip(range(len(lengths)), accumulate(lengths, initial=0), lengths, strict=False)


def _without(ranks: Ranks, rank: int) -> Ranks:
    index = ranks.index(rank)
    return ranks[:index] + ranks[index + 1 :]


def _input(offset: int) -> Place:
    return Place(Space.INPUT, offset)


def _output(offset: int) -> Place:
    return Place(Space.OUTPUT, offset)
