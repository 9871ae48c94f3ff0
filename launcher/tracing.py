"""Keeps the trace rings of the local ranks, to write their dumps and to serve their metrics."""

import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from hixl.base.settings import Settings
from hixl.trace.collector import Collector, make_folder
from hixl.trace.metrics import MetricsServer, ring_metrics
from hixl.trace.records import Process
from launcher.job import Job
from launcher.layout import Layout
from launcher.output import print_message


class Tracing:
    def __init__(self, job: Job, settings: Settings) -> None:
        folder = job.trace or settings.trace
        self._folder = str(make_folder(folder)) if folder else ""
        self._collector: Collector | None = None
        self._server = None if job.metrics is None else MetricsServer(job.metrics, self._metrics)
        if self._server is not None:
            print_message(f"metrics at {self._server.url}")

    def close(self) -> None:
        if self._server is not None:
            self._server.close()

    @contextmanager
    def attempt(
        self, settings: Settings, layout: Layout, exit_reasons: Mapping[int, str]
    ) -> Iterator[Settings]:
        """Yield the ranks' settings. The caller fills `exit_reasons` before the block ends."""
        if not self._folder and self._server is None:
            yield replace(settings, collector="")
            return
        job, host = (layout.size, settings.job, settings.attempt), socket.gethostname()
        expected = [
            Process(
                each.rank, *job, each.server_id, each.device_id, host, started_ns=time.time_ns()
            )
            for each in layout.local
        ]
        collector = self._collector = Collector(
            self._folder, settings.trace_period_s, for_launcher=True
        )
        try:
            yield replace(settings, trace=self._folder, collector=collector.address)
        finally:
            collector.close(exit_reasons, expected)

    def _metrics(self) -> list[Any]:
        if (collector := self._collector) is None:
            return []
        with collector.lock:
            return ring_metrics(collector.rings)
