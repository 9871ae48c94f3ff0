"""What a pool counts for each tenant, for `stats` and for Prometheus."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from hixl.base.locks import new_lock
from hixl.trace.metrics import family

# Of keys: `hits` and `misses` count those of gets, in all tiers, and `lookups` those of lookups.
COUNTERS = (
    *("hits", "misses", "disk_hits", "remote_hits"),
    *("lookups", "lookup_misses", "lookup_disk_hits", "lookup_remote_hits"),
    *("put_bytes", "got_bytes"),
)
_OTHER_TOTALS = "evictions", "disk_failures"
_BOUNDS_S = [float(f"{digit}e{power}") for power in range(-5, 1) for digit in (1, 2, 5)]


class Counters:
    """Thread-safe."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        # By tenant, operation and tier: the requests in each bucket, and last the sum of seconds.
        self._times: defaultdict[tuple[str, str, str], list[float]] = defaultdict(
            lambda: [0] * (len(_BOUNDS_S) + 2)
        )
        self._lock = new_lock()

    def count(self, tenant: str, **amounts: int) -> None:
        with self._lock:
            self._counts[tenant].update(amounts)

    def record(self, tenant: str, operation: str, tier: str, began: float, **amounts: int) -> None:
        """Count a request. `tier` is the slowest that it used, and `began` a `perf_counter`."""
        seconds = time.perf_counter() - began
        with self._lock:
            counts, times = self._counts[tenant], self._times[tenant, operation, tier]
            for name, amount in amounts.items():
                counts[name] += amount
            times[bisect_left(_BOUNDS_S, seconds)] += 1
            times[-1] += seconds

    def by_tenant(self) -> defaultdict[str, Counter[str]]:
        with self._lock:
            return defaultdict(Counter, {name: it.copy() for name, it in self._counts.items()})

    def latency_metric(self, pool: str) -> Any:
        from prometheus_client.core import HistogramMetricFamily

        metric = HistogramMetricFamily(
            "hixl_pool_request_seconds",
            "The time of a request in the pool, by the slowest tier that it used",
            labels=["pool", "tenant", "operation", "tier"],
        )
        with self._lock:
            for labels, (*counts, seconds) in self._times.items():
                buckets = zip([*map(str, _BOUNDS_S), "+Inf"], accumulate(counts), strict=True)
                metric.add_metric([pool, *labels], list(buckets), seconds)
        return metric


def slowest_tier(num_from_disk: int, num_remote: int) -> str:
    return "remote" if num_remote else "disk" if num_from_disk else "memory"


def stats_metrics(pool: str, stats: dict[str, Any]) -> Iterator[Any]:
    """Turn the result of `Pool.stats` into metric families."""
    yield from _families("pool", ["pool"], {(pool,): stats})
    tenants = {(pool, name): its for name, its in stats["tenants"].items()}
    sizes = {
        labels: {k: v for k, v in its.items() if k not in COUNTERS[:-2]}
        for labels, its in tenants.items()
    }
    yield from _families("pool_tenant", ["pool", "tenant"], sizes)

    meaning = "Keys that were asked for, by the tier that had them, or none for a miss"
    keys = family("pool_keys_total", meaning, "pool", "tenant", "operation", "tier")
    for labels, its in tenants.items():
        lookup_hits = its["lookups"] - its["lookup_misses"]
        for operation, prefix, hits in (
            ("get", "", its["hits"]),
            ("lookup", "lookup_", lookup_hits),
        ):
            disk, remote = its[f"{prefix}disk_hits"], its[f"{prefix}remote_hits"]
            tiers = {"memory": hits - disk - remote, "disk": disk, "remote": remote}
            for tier, count in {**tiers, "none": its[f"{prefix}misses"]}.items():
                keys.add_metric([*labels, operation, tier], count)
    yield keys


def _families(prefix: str, labels: list[str], rows: dict[Any, dict[str, Any]]) -> Iterator[Any]:
    for name, first in next(iter(rows.values()), {}).items():
        if isinstance(first, int):
            suffix = "_total" if name in (*COUNTERS, *_OTHER_TOTALS) else ""
            meaning = f"The {labels[-1]}'s {name.replace('_', ' ')}"
            metric = family(f"{prefix}_{name.removeprefix('num_')}{suffix}", meaning, *labels)
            for values, row in rows.items():
                metric.add_metric(values, row[name])
            yield metric
