"""The initiator or target process of one library. It runs the methods that the driver requests."""

import json
import socket
import sys
from functools import lru_cache

import numpy as np

import hixl
from hixl.base.units import MiB
from launcher.bench.transfer import REGION_BYTES, Scatter, contents


class Hixl:
    def __init__(self, name, memory, transport=None):
        self.engine = hixl.Engine(name, transport=transport)
        self.local = self.engine.register(memory)

    def describe(self):
        return self.local.descriptor.hex()

    def connect(self, description):
        self.remote = self.engine.open(bytes.fromhex(description))

    def read(self, here, there, nbytes):
        self.engine.read(self.local, here, self.remote, there, nbytes).wait()

    def write(self, here, there, nbytes):
        self.engine.write(self.local, here, self.remote, there, nbytes).wait()


class Nixl:
    """Descriptors are passed as arrays, which is NIXL's fastest form."""

    def __init__(self, name, memory, progress_thread=True, **backend):
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(name, nixl_agent_config(progress_thread, backends=[]))
        self.agent.create_backend("UCX", backend)
        self.here = memory.ctypes.data
        self.agent.register_memory([(self.here, memory.nbytes, 0, "")], "DRAM")

    def describe(self):
        return self.agent.get_agent_metadata().hex(), self.here

    def connect(self, description):
        self.peer = self.agent.add_remote_agent(bytes.fromhex(description[0]))
        self.there = description[1]

    def read(self, here, there, nbytes):
        self._move("READ", here, there, nbytes)

    def write(self, here, there, nbytes):
        self._move("WRITE", here, there, nbytes)

    def _move(self, operation, here, there, nbytes):
        agent = self.agent
        sides = self._list(self.here + here, nbytes), self._list(self.there + there, nbytes)
        handle = agent.initialize_xfer(operation, *sides, self.peer)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        agent.release_xfer_handle(handle)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended as {state}")

    def _list(self, addresses, nbytes):
        if isinstance(addresses, int):
            return self.agent.get_xfer_descs([(addresses, nbytes, 0)], "DRAM")
        rows = np.zeros((len(addresses), 3), np.uint64)
        rows[:, 0], rows[:, 1] = addresses, nbytes
        return self.agent.get_xfer_descs(rows, "DRAM")


class Mooncake:
    """Mooncake fails batches of more than 512 blocks or 16 MiB, so they are split."""

    def __init__(self, name, memory):
        from mooncake.engine import TransferEngine

        self.engine, self.here = TransferEngine(), memory.ctypes.data
        self._check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        self._check(self.engine.register_memory(self.here, memory.nbytes))

    def describe(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.here

    def connect(self, description):
        self.peer, self.there = description

    def read(self, here, there, nbytes):
        self._move(self.engine.batch_transfer_sync_read, here, there, nbytes)

    def write(self, here, there, nbytes):
        self._move(self.engine.batch_transfer_sync_write, here, there, nbytes)

    def _move(self, call, here, there, nbytes):
        here, there = (np.ravel(each).tolist() for each in (self.here + here, self.there + there))
        step = min(512, 16 * MiB // nbytes)
        for start in range(0, len(here), step):
            part = slice(start, start + step)
            self._check(call(self.peer, here[part], there[part], [nbytes] * len(here[part])))

    @staticmethod
    def _check(status):
        if status != 0:
            raise RuntimeError(f"Mooncake returned {status}")


class Endpoint:
    def __init__(self, name, library, on_device=False, **options):
        self._sent = contents(0, REGION_BYTES)
        allocate = hixl.current_device().empty if on_device else np.empty
        self._memory = np.asarray(allocate(REGION_BYTES, "uint8"))
        self._is_initiator = name == "initiator"
        self._library = {"hixl": Hixl, "nixl": Nixl, "mooncake": Mooncake}[library](
            name, self._memory, **options
        )
        self.describe, self.connect = self._library.describe, self._library.connect
        self._scatter = lru_cache(Scatter)

    def reset(self, sends):
        self._memory[:] = self._sent if sends else 0

    def time(self, direction, case, iterations):
        return self._scatter(*case).time(getattr(self._library, direction), iterations)

    def count_wrong(self, case, iterations):
        sides = (self._memory, self._sent)[:: 1 if self._is_initiator else -1]
        return self._scatter(*case).count_wrong(*sides, iterations)


if __name__ == "__main__":
    endpoint = Endpoint(**json.loads(sys.argv[2]))
    with socket.socket(fileno=int(sys.argv[1])) as driver:
        for line in driver.makefile():
            method, *arguments = json.loads(line)
            driver.sendall(json.dumps(getattr(endpoint, method)(*arguments)).encode() + b"\n")
