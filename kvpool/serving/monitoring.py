"""A router's state, as JSON for `/health` and as Prometheus text for `/metrics`."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import prometheus_client
from prometheus_client.core import HistogramMetricFamily

from hixl.trace.metrics import family
from kvpool.serving.router import Router, dispatcher_of
from kvpool.serving.statistics import BOUNDS_S

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_TOTALS = {
    "prompt_tokens": "Tokens of the prompts that have been computed or found",
    "cached_tokens": "Prompt tokens whose KV was in a prefix cache or the pool",
    "generated_tokens": "Tokens of answers",
    "moved_bytes": "Bytes of KV handed over between workers",
    "recomputations": "Times that a request's KV was computed again",
    "preemptions": "Times that a request lost its blocks to an older one",
    "lost_workers": "Workers that died, were silent or hung",
}
_DURATIONS = {
    "first_token": "Time from a request's arrival to its first token",
    "inter_token": "Time between two tokens of an answer",
}
_OF_WORKERS = {
    "num_requests": "Requests that the worker prefills or decodes, or is about to",
    "num_waiting": "Jobs in the worker's queue, which have no blocks yet",
    "used_blocks": "KV blocks that jobs and hand-overs hold",
    "num_blocks": "KV blocks of the worker's cache",
    "published_version": "The version of the published weights that the worker has loaded",
}


def health(router: Router) -> dict[str, Any]:
    dispatcher = dispatcher_of(router)
    statistics, workers = dispatcher.statistics, _workers(router)
    return {
        "status": "ok" if workers else "no worker is running",
        "workers": workers,
        "requests": dispatcher.count_requests(),
        **{f"{name}_s": getattr(statistics, name).percentiles() for name in _DURATIONS},
        "totals": {name: getattr(statistics, name) for name in _TOTALS},
    }


def metrics(router: Router) -> bytes:
    return prometheus_client.generate_latest(_Collector(router))


def _workers(router: Router) -> list[dict[str, Any]]:
    return [
        {
            "name": worker.join.name,
            "role": worker.role,
            "pid": worker.join.pid,
            "num_requests": num_requests,
            "num_waiting": worker.status.num_waiting,
            "used_blocks": worker.status.used_blocks,
            "num_blocks": worker.join.num_blocks,
            "published_version": worker.status.published_version,
        }
        for worker, num_requests in dispatcher_of(router).workers()
    ]


class _Collector:
    def __init__(self, router: Router) -> None:
        self._dispatcher, self._workers = dispatcher_of(router), _workers(router)

    def collect(self) -> Iterator[Any]:
        statistics, phases = self._dispatcher.statistics, self._dispatcher.count_requests()
        ended = {(reason,): count for reason, count in statistics.finished.copy().items()}
        yield _family("workers", "Connected workers", (), {(): len(self._workers)})
        yield _family("requests", "Running requests", ["phase"], {(k,): phases[k] for k in phases})
        yield _family("finished_requests_total", "Requests that have ended", ["reason"], ended)
        for name, meaning in _TOTALS.items():
            yield _family(f"{name}_total", meaning, (), {(): getattr(statistics, name)})
        for name, meaning in _OF_WORKERS.items():
            values = {(each["name"], each["role"]): each[name] for each in self._workers}
            yield _family(
                f"worker_{name.removeprefix('num_')}", meaning, ["worker", "role"], values
            )
        for name, meaning in _DURATIONS.items():
            durations, bounds = getattr(statistics, name), [*map(str, BOUNDS_S), "+Inf"]
            buckets = list(zip(bounds, accumulate(durations.counts), strict=True))
            title = f"hixl_serve_{name}_seconds"
            yield HistogramMetricFamily(title, meaning, buckets, durations.total_s)


def _family(name: str, meaning: str, labels: Any, values: Mapping[Any, int | None]) -> Any:
    metric = family(f"serve_{name}", meaning, *labels)
    for label_values, value in values.items():
        if value is not None:
            metric.add_metric(label_values, value)
    return metric
