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
from numpy.lib.stride_tricks import sliding_window_view

from collectives.diagnosis.charts import Charts
from collectives.diagnosis.episodes import Background, Episode, find_episode
from collectives.diagnosis.findings import Finding
from collectives.diagnosis.onsets import course_of
from collectives.diagnosis.timeline import Lane, Timeline, quartile, runs
from hixl.base.arrays import Array
from hixl.base.phrases import name_ranks, seconds, sentence
from hixl.base.units import KiB, format_bytes
from hixl.trace.records import PATHS, Kind

_SLOWER = 2.0  # times what is expected
_FASTEST_BYTES_PER_S = 2e9  # no link is expected to do better
_UNRIVALLED_BYTES_PER_S = 1e8  # nor, with nothing to compare it to, better than this
_LEAST_HIT_RATE = 0.15  # waking up counts as transit, and ranks' luck in that is uneven
_IN_A_ROW = 9  # messages, on a crowded host
_MOST = 0.6  # of a rank's links

_SAMPLE = np.dtype([("peer", "i4"), ("index", "i4"), ("transit_s", "f4"), ("nbytes", "f4")])


class Port:
    """What a rank has timed over one path: all that came to it, or its transfers with one peer."""

    def __init__(self, lane: Lane, path: str, is_outward: bool, samples: Array) -> None:
        self.lane, self.path, self.is_outward, self.samples = lane, path, is_outward, samples
        if lane.is_crowded:
            _keep_what_lasts(samples, lane.operations["nbytes"][samples["index"]])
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
            best_s = 0.0 if self.path == "shm" else float(np.quantile(self.transit_s, 0.1))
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
    return [finding for ports in by_path.values() for finding in _examine(ports)]


def _ports(lane: Lane, size: int) -> Iterator[Port]:
    dump, operations = lane.dump, lane.operations
    index_of = np.full(len(dump.operations), -1)
    index_of[lane.origins] = np.arange(len(operations))
    waits = dump.waits[(index_of[dump.waits["operation"]] >= 0) & (dump.waits["peer"] < size)]
    waited = _samples(
        waits["peer"], index_of[waits["operation"]], waits["transit_s"], waits["nbytes"]
    )
    waited["transit_s"] = np.minimum(waited["transit_s"], lane.blocked_s[waited["index"]])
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
        for part in runs(operations["peer"][chosen] * 8 + operations["path"][chosen]):
            at = chosen[part]  # all with one peer, by one path
            samples = _samples(
                operations["peer"][at], at, lane.blocked_s[at], operations["nbytes"][at]
            )
            parts.append(
                (f"{PATHS[operations['path'][at[0]]]} transfers", kind == Kind.WRITE, samples)
            )
    return (Port(lane, *part) for part in parts if len(part[2]))


def _keep_what_lasts(samples: Array, operation_bytes: Array) -> None:
    """A message there often waits for a core, but a slow link holds up all that are alike."""
    sizes = np.log2(operation_bytes.clip(1)).astype(np.int64) // 3
    for part in runs(samples["peer"] * np.int64(64) + sizes):
        width = min(_IN_A_ROW, len(part))
        least_s = sliding_window_view(samples["transit_s"][part], width).min(axis=1)
        windows_s = sliding_window_view(np.pad(least_s, width - 1), width)
        samples["transit_s"][part] = windows_s.max(axis=1)


def _samples(*columns: Array) -> Array:
    return np.rec.fromarrays(columns, _SAMPLE).view(np.ndarray)


def _examine(ports: list[Port]) -> Iterator[Finding]:
    few = ports[:: 1 + len(ports) // 32]  # stand for all
    step_s = float(np.median([port.step_s for port in few]))
    if links := _slow_sender(ports, step_s):
        src, others = links[0].ends[0], name_ranks(link.ends[1] for link in links)
        what = f"rank {src} sends slowly: its links to {others} have"
        yield _finding(links, what, kind="slow_rank", rank=src)
        return

    expected = {port: port.expected_s([each for each in few if each is not port]) for port in ports}
    beyond = [port.transit_s - _SLOWER * expected[port] for port in few]
    background = Background(beyond if len(few) > 1 else [], step_s, _LEAST_HIT_RATE)
    for port, expected_s in expected.items():
        links = _slow_links(port, expected_s, background)
        if len(links) >= max(2, _MOST * len(np.unique(port.samples["peer"]))):
            dst, others = port.lane.rank, name_ranks(link.ends[0] for link in links)
            what = f"rank {dst} receives slowly: its links from {others} have"
            yield _finding(links, what, kind="slow_receiver", rank=dst)
        else:
            for link in links:
                src, dst = link.ends
                what = f"the link from rank {src} to rank {dst} has"
                yield _finding([link], what, kind="slow_link", src=src, dst=dst)


def _slow_sender(ports: list[Port], step_s: float) -> list[SlowLink]:
    """If all that one rank sends is slow, it is the only receiver left to compare with."""
    samples = np.concatenate([port.samples for port in ports])
    suspect = int(np.bincount(samples["peer"], samples["transit_s"]).argmax())
    like = [port for port in ports if port.lane.rank == suspect]
    hearers = [port for port in ports if suspect in port.samples["peer"] and not port.is_outward]
    if not like or len(hearers) < 3:
        return []
    background = Background([], step_s, _LEAST_HIT_RATE)
    links = [
        link
        for port in hearers
        for link in _slow_links(port, port.expected_s(like), background)
        if link.ends[0] == suspect
    ]
    return links if len(links) >= max(3, _MOST * len(hearers)) else []


def _slow_links(port: Port, expected_s: Array, background: Background) -> list[SlowLink]:
    if np.sum(port.transit_s - expected_s >= background.thresholds_s[0]) < 3:
        return []
    links = []
    for part in runs(port.samples["peer"]):
        transit_s = port.by_step(port.samples[part], "transit_s")
        extra_s = (transit_s - expected_s) * (transit_s >= _SLOWER * expected_s)
        if episode := find_episode(extra_s, background):
            links.append(SlowLink(port, port.samples[part], episode, extra_s, expected_s))
    return links


def _finding(links: list[SlowLink], what: str, *, kind: str, **culprit: Any) -> Finding:
    port, samples, episode, extra_s, expected_s = max(links, key=lambda x: x.episode.log_ratio)
    lane, lost_s = port.lane, sum(float(x.extra_s[x.episode.hits].sum()) for x in links)
    struck = samples[np.isin(lane.steps[samples["index"]], episode.hits)]
    struck = struck[struck["transit_s"] >= np.mean(struck["transit_s"]) / 2]
    delay_s = float(np.median(extra_s[episode.hits])) * len(episode.hits) / len(struck)
    course = course_of(episode, lane, struck["index"].min(), struck["index"].max(), lost_s)
    transit_s, nbytes = (float(np.median(struck[name])) for name in ("transit_s", "nbytes"))
    rate = f", or {format_bytes(int(nbytes / transit_s))}/s" if nbytes >= 64 * KiB else ""
    usual_s = float(np.median(expected_s[episode.hits]))
    evidence = (
        f"over {port.path}, data that had been sent took {seconds(transit_s)} to arrive{rate}, "
        f"{len(struck):,} times",
        f"over other such links, all of a step's data takes {seconds(usual_s)}",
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
