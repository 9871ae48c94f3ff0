"""Slow links, slow receivers, and links that fell back to a slower path.

*Transit* is the part of a wait that came after the peer had sent. A link is compared only with
others of its own path, and with their receivers' whole transit: messages travel at the same time,
so whichever a rank happens to read first takes the wait for all.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from collectives.diagnosis.charts import Charts
from collectives.diagnosis.episodes import Background, Episode, find_episode
from collectives.diagnosis.findings import Finding, seconds, sentence
from collectives.diagnosis.onsets import course_of
from collectives.diagnosis.timeline import Lane, Timeline, quartile, runs
from collectives.phrases import name_ranks
from hixl.arrays import Array
from hixl.trace.records import PATHS, Kind
from hixl.units import format_bytes

_SLOWER = 3.0  # times what is expected
_FASTEST_BYTES_PER_S = 2e9  # no link is expected to do better
_UNRIVALLED_BYTES_PER_S = 1e8  # nor, with nothing to compare it to, better than this
_LEAST_HIT_RATE = 0.15  # waking up counts as transit, and ranks' luck in that is uneven
_MOST = 0.6  # of a rank's links

_SAMPLE = np.dtype([("peer", "i4"), ("index", "i4"), ("transit_s", "f4"), ("nbytes", "f4")])


class Port:
    """What one rank has timed over one path: arrivals, or its writes to its peers."""

    def __init__(self, lane: Lane, path: str, is_outward: bool, samples: Array) -> None:
        self.lane, self.path, self.is_outward, self.samples = lane, path, is_outward, samples
        self.transit_s, self.nbytes = (self.by_step(samples, x) for x in ("transit_s", "nbytes"))
        used = np.unique(lane.steps[samples["index"]])
        self.usual_s = float(np.median(self.transit_s[used]))
        self.usual_bytes = float(np.median(self.nbytes[used]))

    def by_step(self, samples: Array, column: str) -> Array:
        steps = self.lane.steps
        return np.bincount(steps[samples["index"]], samples[column], steps[-1] + 1)

    @cached_property
    def step_s(self) -> float:
        lane = self.lane
        lengths_s = np.bincount(lane.steps, lane.own_s + lane.duration_s)
        return float(np.median(np.maximum(0, lengths_s - self.transit_s)))

    def expected_s(self, like: list["Port"]) -> Array:
        """At each step. With no like, what it has itself shown to be possible."""
        if not like:
            best_s = float(np.quantile(self.transit_s, 0.1)) * (self.path != "shm")
            return np.maximum(best_s, self.nbytes / _UNRIVALLED_BYTES_PER_S)
        paces = [each.usual_s / each.usual_bytes for each in like if each.usual_bytes]
        pace = (
            float(quartile(np.array(paces)[:, None])[0]) if paces else 1 / _UNRIVALLED_BYTES_PER_S
        )
        usual_s = float(quartile(np.array([[each.usual_s] for each in like]))[0])
        return np.maximum(usual_s, self.nbytes * max(pace, 1 / _FASTEST_BYTES_PER_S))


class SlowLink(NamedTuple):
    port: Port
    samples: Array
    episode: Episode
    extra_s: Array  # at each step
    expected_s: Array

    @property
    def ends(self) -> tuple[int, int]:
        own, peer = self.port.lane.rank, int(self.samples["peer"][0])
        return (own, peer) if self.port.is_outward else (peer, own)


def find_slow_links(timeline: Timeline, charts: Charts) -> list[Finding]:
    by_path: dict[str, list[Port]] = defaultdict(list)
    for lane in timeline.lanes.values():
        for port in _ports(lane, timeline.size):
            by_path[port.path].append(port)
            charts.add_transit(
                lane.rank, port.samples["peer"], port.samples["transit_s"], port.is_outward
            )
    slow = [link for ports in by_path.values() for link in _slow_links(ports)]
    return list(_findings(slow))


def _ports(lane: Lane, size: int) -> Iterator[Port]:
    dump, operations = lane.dump, lane.operations
    index_of = np.full(len(dump.operations), -1)
    index_of[lane.origins] = np.arange(len(operations))
    waits = dump.waits[(index_of[dump.waits["operation"]] >= 0) & (dump.waits["peer"] < size)]
    waited = _samples(
        waits["peer"], index_of[waits["operation"]], waits["transit_s"], waits["nbytes"]
    )
    waited = waited[operations["kind"][waited["index"]] != Kind.SEND]
    is_shared = np.isin(waited["peer"], [peer for group in dump.groups for peer in group.sharers])

    # A transfer that overlaps another has queued behind it, or shared its link.
    busy_until = np.maximum.accumulate(operations["end"])
    is_apart = operations["arrival"][1:] >= busy_until[:-1]
    is_alone = np.append(True, is_apart)[: len(operations)] & np.append(is_apart, True)
    is_timed = is_alone & (operations["peer"] >= 0) & (operations["peer"] < size)
    parts = [("shm", False, waited[is_shared]), ("zmq", False, waited[~is_shared])]
    for kind in (Kind.READ, Kind.WRITE):
        chosen = np.flatnonzero(is_timed & (operations["kind"] == kind))
        for at in (chosen[part] for part in runs(operations["path"][chosen])):
            samples = _samples(
                operations["peer"][at], at, lane.duration_s[at], operations["nbytes"][at]
            )
            parts.append(
                (f"{PATHS[operations['path'][at[0]]]} transfers", kind == Kind.WRITE, samples)
            )
    return (Port(lane, *part) for part in parts if len(part[2]))


def _samples(*columns: Array) -> Array:
    return np.rec.fromarrays(columns, _SAMPLE).view(np.ndarray)


def _slow_links(ports: list[Port]) -> Iterator[SlowLink]:
    few = ports[:: 1 + len(ports) // 32]  # stand for all
    step_s = float(np.median([port.step_s for port in few]))
    expected = {port: port.expected_s([each for each in few if each is not port]) for port in ports}
    beyond = [port.transit_s - _SLOWER * expected[port] for port in few]
    background = Background(beyond + [np.zeros(1)] * (len(few) == 1), step_s, _LEAST_HIT_RATE)
    for port, expected_s in expected.items():
        if np.sum(port.transit_s - _SLOWER * expected_s >= background.thresholds_s[0]) < 3:
            continue
        for part in runs(port.samples["peer"]):
            transit_s = port.by_step(port.samples[part], "transit_s")
            extra_s = (transit_s - expected_s) * (transit_s >= _SLOWER * expected_s)
            if episode := find_episode(extra_s, background):
                yield SlowLink(port, port.samples[part], episode, extra_s, expected_s)


def _findings(slow: list[SlowLink]) -> Iterator[Finding]:
    """When most links into a rank are slow, it is the rank's fault."""
    by_port: dict[Port, list[SlowLink]] = defaultdict(list)
    for link in slow:
        by_port[link.port].append(link)
    for port, links in by_port.items():
        rank, others = port.lane.rank, [link.ends[port.is_outward] for link in links]
        if len(links) < max(2, _MOST * len(np.unique(port.samples["peer"]))):
            for link in links:
                src, dst = link.ends
                what = f"the link from rank {src} to rank {dst} has"
                yield _finding([link], what, kind="slow_link", src=src, dst=dst)
        elif port.is_outward:
            what = f"rank {rank} sends slowly: its links to {name_ranks(others)} have"
            yield _finding(links, what, kind="slow_rank", rank=rank)
        else:
            what = f"rank {rank} receives slowly: its links from {name_ranks(others)} have"
            yield _finding(links, what, kind="slow_receiver", rank=rank)


def _finding(links: list[SlowLink], what: str, *, kind: str, **culprit: Any) -> Finding:
    port, samples, episode, extra_s, expected_s = max(links, key=lambda x: x.episode.log_ratio)
    lane, lost_s = port.lane, sum(float(x.extra_s[x.episode.hits].sum()) for x in links)
    struck = samples[np.isin(lane.steps[samples["index"]], episode.hits)]
    struck = struck[struck["transit_s"] >= np.mean(struck["transit_s"]) / 2]
    delay_s = float(np.median(extra_s[episode.hits])) * len(episode.hits) / len(struck)
    course = course_of(episode, lane, struck["index"].min(), struck["index"].max(), lost_s)
    transit_s, nbytes = (float(np.median(struck[name])) for name in ("transit_s", "nbytes"))
    rate = f", or {format_bytes(int(nbytes / transit_s))}/s" * (nbytes >= 1 << 16)
    usual_s = float(np.median(expected_s[episode.hits]))
    evidence = (
        f"over {port.path}, data that had been sent took {seconds(transit_s)} to arrive{rate}, "
        f"{len(struck):,} times",
        f"its like would spend {seconds(usual_s)} on that in a whole step",
    )
    each = "each operation" if episode.is_steady else "operations"
    summary = (
        f"{what} added {seconds(delay_s)} to {each}{course.how_often} {course.since}, {course.cost}"
    )
    return Finding(
        kind=kind,
        summary=sentence(summary),
        evidence=evidence,
        delay_s=delay_s,
        **culprit,
        **course.fields,
    )
