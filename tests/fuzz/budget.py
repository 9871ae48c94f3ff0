"""Limits on the CPU time and the memory of a piece of code. The host's load affects neither."""

import resource
import signal
from contextlib import contextmanager

import psutil

from hixl.base.units import MiB


class OverBudget(BaseException):
    """Not an `Exception`, so that no parser catches it as an error in its input."""


@contextmanager
def budget(cpu_s=5, nbytes=512 * MiB):
    """`nbytes` is address space beyond what the process has. Past it, allocations fail."""

    def interrupt(*_):
        raise OverBudget(f"it took more than {cpu_s} s of processor time")

    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, interrupt)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + nbytes, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGPROF, handler)
