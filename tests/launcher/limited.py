"""Runs a `hixl` command under ever higher limits, until it succeeds. Prints each outcome as JSON.

    python -m tests.launcher.limited descriptors|threads|memory ARGUMENTS...

Each run is a fork of this process, so it starts at once, and the limit does not hit the imports.
A server counts as a success when it prints its first line.
"""

import ctypes
import json
import os
import resource
import signal
import sys
import tempfile

import psutil

from hixl.base.units import GiB, MiB
from launcher.cli import hixl, main


def limit_descriptors(step):
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 + step, 4 + step))


def limit_memory(step):
    limit_growth(MiB * 2**step)


def limit_threads(step):
    """Huge stacks do this without root, for whom `RLIMIT_NPROC` has no effect."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(GiB))
    libc.pthread_setattr_default_np(attributes)
    limit_growth(step * GiB + 900 * MiB)


def limit_growth(nbytes):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + nbytes,) * 2)


def run(limit, step, is_server):
    with tempfile.TemporaryFile("w+") as errors:
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            os.dup2(writer, 1), os.dup2(errors.fileno(), 2)
            os.close(reader), os.close(writer), errors.close()
            limit(step)
            main()
        os.close(writer)
        with open(reader) as output:
            text = output.readline()
            if text and is_server:
                os.kill(pid, signal.SIGTERM)
            text += output.read()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        errors.seek(0)
        return status, text, errors.read()


if __name__ == "__main__":
    list(hixl.commands.values())  # imports them
    limit = globals()[f"limit_{sys.argv.pop(1)}"]
    for step in range(100):
        outcome = run(limit, step, "serve" in sys.argv)
        print(json.dumps(outcome), flush=True)
        if outcome[0] == 0:
            break
