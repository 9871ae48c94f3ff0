"""The trace that every process keeps of its operations, in a bounded ring."""

from hixl.trace.live import DeviceStatus, devices, dump_job
from hixl.trace.marks import dump, serve_metrics, span, step

__all__ = ["DeviceStatus", "devices", "dump", "dump_job", "serve_metrics", "span", "step"]
