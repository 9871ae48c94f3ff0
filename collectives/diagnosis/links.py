"""Find slow links, slow senders and slow receivers.

*Transit time* is the part of a wait that came after the peer had sent the data. A link is compared
only with links of the same path (shared memory or ZeroMQ), and with the total transit time of their
receivers. The total is used because messages travel at the same time, so the message that a rank
reads first is charged with the wait for all of them.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from collectives.diagnosis.charts import Charts
from collectives.diagnosis.episodes import Baseline, Episode, find_episode
from collectives.diagnosis.findings import Finding
from collectives.diagnosis.onsets import describe_onset
from collectives.diagnosis.timeline import (
    RankTrace,
    Timeline,
    describe_operations,
    describe_path,
    indices_by_key,
    lower_quartile,
)
from hixl.base.arrays import Array
from hixl.base.phrases import count, name_ranks, seconds
from hixl.base.units import KiB, format_bytes
from hixl.trace.records import PATHS, Kind

_MIN_SLOWDOWN = 2.0  # times the expected transit time
_FASTEST_BYTES_PER_S = 2e9  # no link is expected to be faster
_DEFAULT_BYTES_PER_S = 1e8  # the expected rate when there is no other link to compare with
_MIN_HIT_RATE = 0.15  # transit time includes waking up, which varies between healthy ranks
_IN_A_ROW = 9  # slow messages that are needed on a host that is short of cores
# A host is short of cores if a rank waits so long for one, before so many of its operations.
_TIME_SLICE_S, _OFTEN = 1e-3, 0.03
_MOST_LINKS = 0.6  # if this share of a rank's links is slow, the rank is reported instead

_SAMPLE = np.dtype([("peer", "i4"), ("index", "i4"), ("transit_s", "f4"), ("nbytes", "f4")])


class LinkStats:
    """One rank's transit times on one path: of all it received, or of transfers with one peer."""

    def __init__(self, trace: RankTrace, path: str, is_outward: bool, samples: Array) -> None:
        self.trace, self.path, self.is_outward, self.samples = trace, path, is_outward, samples
        if trace.is_crowded or np.mean(trace.queued_s >= _TIME_SLICE_S) >= _OFTEN:
            _drop_short_spikes(samples, trace.operations["nbytes"][samples["index"]])
        self.transit_s, self.nbytes = (self.by_step(samples, x) for x in ("transit_s", "nbytes"))
        used = np.unique(trace.rounds[samples["index"]])
        self.usual_s = float(np.median(self.transit_s[used]))
        self.usual_bytes = float(np.median(self.nbytes[used]))

    def by_step(self, samples: Array, column: str) -> Array:
        steps = self.trace.rounds
        return np.bincount(steps[samples["index"]], samples[column], steps[-1] + 1)

    @cached_property
    def step_s(self) -> float:
        trace = self.trace
        lengths_s = np.bincount(trace.rounds, trace.own_s + trace.duration_s)
        return float(np.median(np.maximum(0, lengths_s - self.transit_s)))

    def expected_s(self, comparable: list["LinkStats"]) -> Array:
        """Return the normal transit time of each step. With no `comparable`, use its best steps."""
        if not comparable:
            best_s = 0.0 if self.path == "shm" else float(np.quantile(self.transit_s, 0.1))
            return np.maximum(best_s, self.nbytes / _DEFAULT_BYTES_PER_S)
        # In seconds per byte.
        costs = [each.usual_s / each.usual_bytes for each in comparable if each.usual_bytes]
        cost = (
            float(lower_quartile(np.array(costs)[:, None])[0])
            if costs
            else 1 / _DEFAULT_BYTES_PER_S
        )
        usual_s = float(lower_quartile(np.array([[each.usual_s] for each in comparable]))[0])
        return np.maximum(usual_s, self.nbytes * max(cost, 1 / _FASTEST_BYTES_PER_S))


class SlowLink(NamedTuple):
    stats: LinkStats
    samples: Array
    episode: Episode
    extra_s: Array  # at each step
    expected_s: Array

    @property
    def ends(self) -> tuple[int, int]:
        own, peer = self.stats.trace.rank, int(self.samples["peer"][0])
        return (own, peer) if self.stats.is_outward else (peer, own)


def find_slow_links(timeline: Timeline, charts: Charts) -> list[Finding]:
    by_path: dict[str, list[LinkStats]] = defaultdict(list)
    for trace in timeline.traces.values():
        for stats in _link_stats(trace, timeline.size):
            by_path[stats.path].append(stats)
            charts.add_transit(
                trace.rank,
                stats.samples["peer"],
                stats.samples["transit_s"],
                stats.is_outward,
            )
    return [finding for all_stats in by_path.values() for finding in _examine(all_stats)]


def _link_stats(trace: RankTrace, size: int) -> Iterator[LinkStats]:
    dump, operations = trace.dump, trace.operations
    index_of = np.full(len(dump.operations), -1)
    index_of[trace.dump_indices] = np.arange(len(operations))
    waits = dump.waits.compress(
        (index_of[dump.waits["operation"]] >= 0) & (dump.waits["peer"] < size)
    )
    waited = _samples(
        waits["peer"], index_of[waits["operation"]], waits["transit_s"], waits["nbytes"]
    )
    waited["transit_s"] = np.minimum(waited["transit_s"], trace.blocked_s[waited["index"]])
    waited = waited.compress(operations["kind"][waited["index"]] != Kind.SEND)
    is_shared = np.isin(waited["peer"], [peer for group in dump.groups for peer in group.sharers])

    # Ignore transfers that overlap: their time includes queueing or sharing the link.
    busy_until = np.maximum.accumulate(operations["end"])
    is_apart = operations["arrival"][1:] >= busy_until[:-1]
    is_alone = np.append(True, is_apart)[: len(operations)] & np.append(is_apart, True)
    is_timed = is_alone & (operations["peer"] >= 0) & (operations["peer"] < size)
    parts = [
        ("shm", False, waited.compress(is_shared)),
        ("zmq", False, waited.compress(~is_shared)),
    ]
    for kind in (Kind.READ, Kind.WRITE):
        chosen = np.flatnonzero(is_timed & (operations["kind"] == kind))
        for part in indices_by_key(operations["peer"][chosen] * 8 + operations["path"][chosen]):
            at = chosen[part]  # all with one peer, by one path
            samples = _samples(
                operations["peer"][at], at, trace.blocked_s[at], operations["nbytes"][at]
            )
            parts.append(
                (f"{PATHS[operations['path'][at[0]]]} transfers", kind == Kind.WRITE, samples)
            )
    return (LinkStats(trace, *part) for part in parts if len(part[2]))


def _drop_short_spikes(samples: Array, operation_bytes: Array) -> None:
    """Keep only delays that affect `_IN_A_ROW` consecutive messages of a similar size.

    On a host with too few cores, some messages wait for a core. A slow link delays them all.
    """
    sizes = np.log2(operation_bytes.clip(1)).astype(np.int64) // 3
    for part in indices_by_key(samples["peer"] * np.int64(64) + sizes):
        width = min(_IN_A_ROW, len(part))
        least_s = sliding_window_view(samples["transit_s"][part], width).min(axis=1)
        windows_s = sliding_window_view(np.pad(least_s, width - 1), width)
        samples["transit_s"][part] = windows_s.max(axis=1)


def _samples(*columns: Array) -> Array:
    return np.rec.fromarrays(columns, _SAMPLE).view(np.ndarray)


def _examine(all_stats: list[LinkStats]) -> Iterator[Finding]:
    sample = all_stats[:: 1 + len(all_stats) // 32]  # enough to represent all ranks
    step_s = float(np.median([stats.step_s for stats in sample]))
    if links := _slow_sender(all_stats, step_s):
        src, others = links[0].ends[0], name_ranks(link.ends[1] for link in links)
        what = f"Rank {src} sends data slowly: its links to {others} have"
        yield _finding(links, what, kind="slow_rank", rank=src)
        return

    expected = {
        stats: stats.expected_s([each for each in sample if each is not stats])
        for stats in all_stats
    }
    beyond = [stats.transit_s - _MIN_SLOWDOWN * expected[stats] for stats in sample]
    baseline = Baseline(beyond if len(sample) > 1 else [], step_s, _MIN_HIT_RATE)
    for stats, expected_s in expected.items():
        links = _slow_links(stats, expected_s, baseline)
        if len(links) >= max(2, _MOST_LINKS * len(np.unique(stats.samples["peer"]))):
            dst, others = stats.trace.rank, name_ranks(link.ends[0] for link in links)
            what = f"Rank {dst} receives data slowly: its links from {others} have"
            yield _finding(links, what, kind="slow_receiver", rank=dst)
        else:
            for link in links:
                src, dst = link.ends
                what = f"The link from rank {src} to rank {dst} is slow: it has"
                yield _finding([link], what, kind="slow_link", src=src, dst=dst)


def _slow_sender(all_stats: list[LinkStats], step_s: float) -> list[SlowLink]:
    """Return the slow links from one rank, if most of its outgoing links are slow.

    All other receivers are then affected, so they are compared with what this rank receives.
    """
    samples = np.concatenate([stats.samples for stats in all_stats])
    suspect = int(np.bincount(samples["peer"], samples["transit_s"]).argmax())
    comparable = [stats for stats in all_stats if stats.trace.rank == suspect]
    receivers = [
        stats for stats in all_stats if suspect in stats.samples["peer"] and not stats.is_outward
    ]
    if not comparable or len(receivers) < 3:
        return []
    baseline = Baseline([], step_s, _MIN_HIT_RATE)
    links = [
        link
        for stats in receivers
        for link in _slow_links(stats, stats.expected_s(comparable), baseline)
        if link.ends[0] == suspect
    ]
    return links if len(links) >= max(3, _MOST_LINKS * len(receivers)) else []


def _slow_links(stats: LinkStats, expected_s: Array, baseline: Baseline) -> list[SlowLink]:
    if np.sum(stats.transit_s - expected_s >= baseline.thresholds_s[0]) < 3:
        return []
    links = []
    for part in indices_by_key(stats.samples["peer"]):
        transit_s = stats.by_step(stats.samples[part], "transit_s")
        extra_s = (transit_s - expected_s) * (transit_s >= _MIN_SLOWDOWN * expected_s)
        if episode := find_episode(extra_s, baseline):
            links.append(SlowLink(stats, stats.samples[part], episode, extra_s, expected_s))
    return links


def _finding(links: list[SlowLink], what: str, *, kind: str, **culprit: Any) -> Finding:
    stats, samples, episode, extra_s, expected_s = max(links, key=lambda x: x.episode.log_ratio)
    trace, lost_s = stats.trace, sum(float(x.extra_s[x.episode.hits].sum()) for x in links)
    delayed = samples[np.isin(trace.rounds[samples["index"]], episode.hits)]
    delayed = delayed[delayed["transit_s"] >= np.mean(delayed["transit_s"]) / 2]
    delay_s = float(np.median(extra_s[episode.hits])) * len(episode.hits) / len(delayed)
    onset = describe_onset(episode, trace, delayed["index"].min(), delayed["index"].max(), lost_s)
    transit_s, nbytes = (float(np.median(delayed[name])) for name in ("transit_s", "nbytes"))
    rate = f" ({format_bytes(int(nbytes / transit_s))}/s)" if nbytes >= 64 * KiB else ""
    usual_s = float(np.median(expected_s[episode.hits]))
    path, _, is_transfer = stats.path.partition(" ")
    moved = count(len(delayed), "transfer" if is_transfer else "message")
    evidence = (
        f"{moved} over {describe_path(path)} typically arrived {seconds(transit_s)} "
        f"after being sent{rate}",
        f"a healthy link of this kind needs {seconds(usual_s)} for all the data of one step",
    )
    called, of_groups = describe_operations(trace.dump, trace.operations[delayed["index"]])
    to_what = f"{'each ' * episode.is_steady}{called}{of_groups}"
    return Finding(
        kind=kind,
        summary=f"{what} added {seconds(delay_s)} to {to_what} {onset.when}. {onset.cost}",
        evidence=evidence,
        delay_s=delay_s,
        **culprit,
        **onset.fields,
    )
