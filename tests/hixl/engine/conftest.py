"""A target in another process, reached by each of the three paths."""

import zlib

import numpy as np
import pytest

import hixl
from tests.support import OtherProcess

PATHS = ("mapped", "process_vm", "zmq")


def noise(seed, nbytes):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


class Target:
    """Its process has `engine`, and for the latest region, `memory` and `region`."""

    def __init__(self, process, path, **options):
        self.process, self.path = process, path
        options["transport"] = "zmq" if path == "zmq" else "auto"
        process.run(f"engine = hixl.Engine('target', **{options!r}); import zlib")

    def register(self, nbytes, seed=0, **options):
        self.process.run(f"memory = np.random.default_rng({seed}).integers(0, 256, {nbytes}, 'u1')")
        if self.path == "mapped":
            self.process.run("memory = device.array(memory).numpy()")
        return self.process(f"(region := engine.register(memory, **{options!r})).descriptor")

    def holds(self, expected):
        return self.process("zlib.crc32(memory)") == zlib.crc32(expected)


@pytest.fixture(scope="module", params=PATHS)
def shared_target(request):
    """For tests that neither kill nor pause the target."""
    with OtherProcess() as process:
        yield Target(process, request.param)
        process.kill()


@pytest.fixture(params=PATHS)
def target(request, start_process):
    return Target(start_process(), request.param)


@pytest.fixture
def engine():
    with hixl.Engine("initiator") as started:
        yield started
