"""Analyse wait matrices, in which `M[i][j]` is how long rank i waited for rank j.

Other ranks wait for a late rank, but the late rank does not wait for them. So the smaller of
`M[i][j]` and `M[j][i]` is the pair's normal wait, however many ranks are slow. Cells are compared
with the median of these values, the *level*. Pairs within a server and pairs across servers each
have their own level.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from collectives.diagnosis.findings import Finding
from hixl.base.arrays import Array
from hixl.base.phrases import count, plain, sentence
from hixl.errors import UsageError

MAX_SIZE = 4096

_LINE_RATIO, _CELL_RATIO = 2.5, 4.0  # times the level: for a row or column, and for one cell
_MIN_LEVEL = 5  # in a matrix of integers, where smaller values are too coarse
_NEGLIGIBLE = 0.1  # faults below this share of the worst fault's extra wait are dropped
_MAX_SERVER_SIZE = 64


class WaitMatrices(NamedTuple):
    source: str  # the kind of file, as shown to the user
    phases: dict[str, list[Array]]  # a matrix for each round; unknown rows are NaN
    notes: list[str]
    labels: tuple[str, ...] = ()  # what the file calls each rank, if that is not its number


class _Culprit(NamedTuple):
    kind: str
    rank: int | None = None
    src: int | None = None
    dst: int | None = None


class _Excess(NamedTuple):
    ratio: float
    cell: float  # the median
    total: float


def check_size(size: int) -> None:
    if not 2 <= size <= MAX_SIZE:
        raise UsageError(f"a wait matrix has 2 to {MAX_SIZE:,} columns, not {size}")


def find_in_matrices(waits: WaitMatrices) -> Iterator[Finding]:
    for phase, matrices in waits.phases.items():
        seen: dict[_Culprit, dict[int, _Excess]] = defaultdict(dict)
        for number, matrix in enumerate(matrices):
            for culprit, excess in _examine(matrix).items():
                seen[culprit][number] = excess
        totals, last = [float(np.nansum(matrix)) for matrix in matrices], len(matrices) - 1
        for culprit, by_round in seen.items():
            is_recurrent = len(by_round) >= max(2, len(matrices) / 20)
            if is_recurrent or (last in by_round and (last < 3 or last - 1 in by_round)):
                yield _finding(culprit, phase, by_round, totals, waits.labels)


def _examine(matrix: Array) -> dict[_Culprit, _Excess]:
    size = len(matrix)
    matrix = np.where(np.eye(size, dtype=bool), np.nan, matrix)
    level = _level(matrix)
    ratios, extra = matrix / level, matrix - level
    is_high = (ratios >= _LINE_RATIO) & (extra >= level.max())
    # Some pairs never communicate, for example if only equal device ids connect across servers.
    is_used = ~np.isnan(matrix) & ((matrix > 0) | ~_is_sparse(matrix))
    found = {}

    def blame(culprit: _Culprit, cells: tuple[int | slice, int | slice]) -> None:
        high = np.atleast_1d(is_high[cells])
        ratio, excess = (np.atleast_1d(each[cells])[high] for each in (ratios, extra))
        found[culprit] = _Excess(
            float(np.median(ratio)), float(np.median(excess)), float(excess.sum())
        )
        is_high[cells] = is_used[cells] = False

    # Half the ranks may be slow, and they do not wait for each other.
    enough = np.maximum((is_used.sum(axis=0) + 1) // 2, min(2, size - 1))
    for rank in np.flatnonzero(is_high.sum(axis=0) >= enough).tolist():
        blame(_Culprit("slow_rank", rank), np.s_[:, rank])
    enough = np.maximum(0.6 * is_used.sum(axis=1), 2)
    for rank in np.flatnonzero(is_high.sum(axis=1) >= enough).tolist():
        blame(_Culprit("slow_receiver", rank), np.s_[rank, :])
    is_outlier = is_high & (ratios >= _outlier_ratio(ratios[is_used])) & (extra >= 2 * level.max())
    cells = np.argwhere(is_outlier)[np.argsort(-extra[is_outlier])][:size]
    for dst, src in cells.tolist():
        blame(_Culprit("slow_link", src=src, dst=dst), (dst, src))
    worst = max((excess.cell for excess in found.values()), default=0)
    return {
        culprit: excess for culprit, excess in found.items() if excess.cell >= _NEGLIGIBLE * worst
    }


def _outlier_ratio(ratios: Array) -> float:
    """Return the ratio above which one cell is a fault. A large, noisy matrix needs more."""
    if len(logs := np.log(ratios[ratios > 0])) < 100:
        return _CELL_RATIO
    middle, high = np.quantile(logs, [0.5, 0.84])  # a standard deviation apart
    by_chance = middle + (high - middle) * (np.sqrt(2 * np.log(len(logs))) + 1.5)
    return max(_CELL_RATIO, float(np.exp(min(by_chance, 50))))


def _is_sparse(matrix: Array) -> np.bool_:
    """Check whether many pairs never communicate, so that a zero means an unused pair."""
    return np.bool_(
        len(matrix) <= np.sum(np.minimum(matrix, matrix.T) > 0) < 0.75 * np.sum(matrix >= 0)
    )


def _level(matrix: Array) -> Array:
    size, pairs = len(matrix), np.fmin(matrix, matrix.T)
    known = matrix[~np.isnan(matrix)]
    is_integer = bool(np.all(known == np.round(known)))
    least = _MIN_LEVEL if is_integer else max(known.max(initial=0) * 1e-6, 1e-300)
    rows, columns = np.nonzero(pairs > 0)
    if len(rows) < min(size, 4):
        return np.full((size, size), float(least))
    every = 1 + len(rows) // 100_000
    rows, columns = rows[::every], columns[::every]
    logs = np.log(pairs[rows, columns])

    def fit(server_size: int) -> tuple[float, int, float, float]:
        """Return the fitting error for this server size, the size, and the two log levels."""
        is_within = rows // server_size == columns // server_size
        if is_within.all() or not is_within.any():
            return np.abs(logs - np.median(logs)).sum(), size, np.median(logs), np.median(logs)
        within, across = np.median(logs[is_within]), np.median(logs[~is_within])
        misfit = np.abs(logs - np.where(is_within, within, across)).sum()
        return misfit if across > within + 0.25 else np.inf, server_size, within, across

    sizes = [n for n in range(2, min(size // 2, _MAX_SERVER_SIZE) + 1) if size % n == 0]
    _, server_size, within, across = min(map(fit, [size, *sizes]))
    servers = np.arange(size) // server_size
    return np.maximum(np.exp(np.where(servers[:, None] == servers, within, across)), least)


def _finding(
    culprit: _Culprit,
    phase: str,
    by_round: dict[int, _Excess],
    totals: list[float],
    labels: tuple[str, ...],
) -> Finding:
    first, ratio = min(by_round), float(np.median([each.ratio for each in by_round.values()]))
    share = sum(each.total for each in by_round.values()) / sum(totals[first:])
    times = f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}"
    rank, src, dst = culprit.rank, culprit.src, culprit.dst
    waits = f"{times} times as long as usual"
    if culprit.kind == "slow_rank":
        what, cells = f"rank {rank} is late: the other ranks wait {waits} for it", f"column {rank}"
    elif culprit.kind == "slow_receiver":
        what, cells = f"rank {rank} receives data slowly: it waits {waits}", f"row {rank}"
    else:
        what = f"the link from rank {src} to rank {dst} is slow: rank {dst} waits {waits} for it"
        cells = f"row {dst}, column {src}"
    since = f" since round {first + 1}" if len(totals) > 1 else ""
    where = f" in {phase}" if phase else ""
    cell = np.median([each.cell for each in by_round.values()])
    evidence = [
        f"{cells} of the {phase or 'wait'} matrix is {cell:,.4g} above the usual wait, in the "
        "file's time unit"
    ]
    named = [
        f"rank {n} is {plain(labels[n], 50)!r}" for n in culprit[1:] if labels and n is not None
    ]
    legend = f". In the file, {' and '.join(named)}" if named else ""
    if len(totals) > 1:
        evidence.append(f"this was seen in {len(by_round)} of {count(len(totals), 'round')}")
    return Finding(
        **culprit._asdict(),
        summary=sentence(
            f"{what}{where}{since}. "
            f"The extra wait is {share:.0%} of the total wait time of all ranks{legend}"
        ),
        evidence=tuple(evidence),
        operation=phase or None,
        lost_share=share,
        onset_step=first + 1 if len(totals) > 1 else None,
    )
