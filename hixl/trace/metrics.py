"""Serves counters to Prometheus. They are read only during a scrape, and cost a job nothing."""

import logging
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from hixl import _native
from hixl.base.closable import Closable
from hixl.base.locks import new_lock, signal_safe
from hixl.base.shortage import find_shortage
from hixl.errors import UsageError
from hixl.trace.records import Kind
from hixl.trace.ring import RingReader
from hixl.transport.addresses import LOOPBACK, Address

_RETRY_S = 0.1


class _Source(NamedTuple):
    collect: Callable[[], Iterable[Any]]


class MetricsServer(Closable):
    """An HTTP server for Prometheus, which runs until it is closed. It has no authentication.

    Attributes:
        url: The URL to scrape.
    """

    def __init__(self, where: int | str, collect: Callable[[], Iterable[Any]]) -> None:
        try:
            import prometheus_client
        except ImportError:
            raise UsageError("metrics need prometheus_client: install hixl[metrics]") from None
        text = str(where)
        address = Address.resolve(text if ":" in text else f"{LOOPBACK}:{text}")
        registry = prometheus_client.CollectorRegistry()
        registry.register(_Source(collect))
        try:
            self._server, self._thread = prometheus_client.start_http_server(
                address.port, address.ip, registry
            )
        except OSError as error:
            raise UsageError(f"cannot serve metrics at {address}: {error.strerror}") from None
        self.url = f"http://{Address(address.ip, self._server.server_port)}/metrics"
        self._close_lock = new_lock()
        _wait_out_shortages(self._server)

    @signal_safe
    def close(self) -> None:
        """Stop the server. Idempotent."""
        with self._close_lock:
            self._server.shutdown()
            self._server.server_close()
            self._thread.join()


def _wait_out_shortages(server: Any) -> None:
    """`socketserver` spins without a descriptor, and prints a traceback without a thread."""
    accept, print_error = server.get_request, server.handle_error

    def get_request() -> Any:
        try:
            return accept()
        except OSError:
            time.sleep(_RETRY_S)
            raise

    def handle_error(*request: Any) -> None:
        if shortage := find_shortage(cast(BaseException, sys.exception())):
            logging.getLogger("hixl").warning("hixl: a request for metrics failed: %s", shortage)
        else:
            print_error(*request)

    server.get_request, server.handle_error = get_request, handle_error


def family(name: str, meaning: str, *labels: str) -> Any:
    """Create a metric family: a counter if its name ends in `_total`, and otherwise a gauge."""
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"hixl_{name}", meaning, labels=labels)


def ring_metrics(readers: Iterable[RingReader]) -> list[Any]:
    """Read the metric families of some processes from their trace rings."""
    who = "rank", "server", "pid"
    totals = [
        family("operations_total", "Operations that have ended", *who, "kind"),
        family("operation_bytes_total", "Bytes of the operations that succeeded", *who, "kind"),
        family("operation_seconds_total", "Time in operations, waits included", *who, "kind"),
    ]
    waits = family("wait_seconds_total", "Time spent waiting for a peer", *who, "peer")
    memory = [
        family("device_used_bytes", "Device memory in use", *who),
        family("device_capacity_bytes", "Capacity of the device", *who),
    ]
    for reader in readers:
        process, head = reader.process, reader.head()
        labels = [str(process.rank), process.server_id, str(process.pid)]
        for kind, values in zip(
            Kind, head["totals"] * (1, 1, _native.seconds_per_tick()), strict=True
        ):
            for total, value in zip(totals, values, strict=True):
                total.add_metric([*labels, kind.name.lower()], value)
        for peer in np.flatnonzero(waited_s := reader.waited_s()):
            waits.add_metric([*labels, str(peer)], waited_s[peer])
        for gauge, nbytes in zip(memory, head["device_bytes"], strict=True):
            gauge.add_metric(labels, nbytes)
    return [*totals, waits, *memory]
