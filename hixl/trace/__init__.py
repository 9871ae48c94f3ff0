"""Tracing: every process records its operations in a ring buffer in shared memory."""

from hixl.trace.live import DeviceStatus, devices, dump_job
from hixl.trace.marks import dump, serve_metrics, span, step

__all__ = ["DeviceStatus", "devices", "dump", "dump_job", "serve_metrics", "span", "step"]
