"""A pool that is far too small for its keys, its disk tier, and the clients of two tenants."""

import time
from functools import partial

import numpy as np

import kvpool
from hixl.base.units import MiB
from soak.payloads import words
from soak.worker import DEADLINE_S, NothingToDoError

_NUM_KEYS, _BATCH = 200, 6
_NUM_WORDS = 16, 1000, 20_000, 60_000


def _pool(worker):
    def serve():
        """A round is clean only if a client got a value from the disk during it."""
        with worker.calling("stats"):
            before = pool.stats()["disk_hits"]
        time.sleep(0.02)
        with worker.calling("stats"):
            stats = pool.stats()
        assert stats["disk_failures"] == 0, "there are damaged values on disk"
        if stats["disk_hits"] == before:
            raise NothingToDoError

    def extra_usage():
        stats = pool.stats()
        return {"pinned bytes": stats["pinned_bytes"], "clients": stats["num_clients"]}

    disk = {"disk": worker.store.folder / "disk", "disk_bytes": 10 * MiB}
    tenants = {"private": kvpool.Tenant(quota_bytes=2 * MiB, share_bytes=MiB)}
    with kvpool.Pool(3 * MiB, address=worker.store.folder.name, tenants=tenants, **disk) as pool:
        worker.repeat(serve, extra_usage)


def _client(tenant, worker):
    """The tenants use the same keys for different values."""
    client = None

    def batch():
        numbers = worker.random.choice(_NUM_KEYS, _BATCH, replace=False).tolist()
        values = [
            words(_NUM_WORDS[number % len(_NUM_WORDS)], number + len(tenant)) for number in numbers
        ]
        return [str(number) for number in numbers], values

    def use():
        nonlocal client
        with worker.calling("connect"):
            client = client or kvpool.connect(worker.store.folder.name, tenant=tenant)
        with worker.calling("put", 2 * DEADLINE_S):  # waits for space, then for the reply
            stored = client.put(*batch(), wait_s=DEADLINE_S)

        keys, values = batch()
        places = [np.zeros_like(value) for value in values]
        with worker.calling("get", 2 * DEADLINE_S), client.lease(keys):
            found = client.get(keys, places)
        for position in np.flatnonzero(found):
            worker.verify("get", places[position], values[position])

        keys, values = batch()
        with worker.calling("prefetch"):
            client.prefetch(keys[:2]).wait()
        with worker.calling("borrow"), client.borrow(keys) as views:
            for view, value in zip(views, values, strict=True):
                if view is not None:
                    worker.verify("borrow", view.view(np.uint32), value)

        with worker.calling("remove"):
            client.remove(keys[:1])
        if not (any(stored) and any(found)):
            raise NothingToDoError

    worker.repeat(use)


ROLES = {"pool": _pool, "client 0": partial(_client, ""), "client 1": partial(_client, "private")}
