"""Ends a pool's work in order, so that a planned stop fails no call and breaks no lease."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable

from hixl.base.clock import running_s
from hixl.base.work import Promise, join
from kvpool.pool import messages
from kvpool.pool.messages import KEYS_PER_COPY
from kvpool.pool.pins import PinKind
from kvpool.pool.replication import Replication
from kvpool.pool.service import Service
from kvpool.pool.tiers import Tiers

_POLL_S = 0.01

_log = logging.getLogger("hixl")


def drain(tiers: Tiers, service: Service, timeout_s: float) -> bool:
    """Returns whether all work has ended in time."""
    store, deadline = tiers.store, running_s() + timeout_s

    def wait_until(has_ended: Callable[[], bool]) -> bool:
        while not has_ended() and running_s() < deadline:
            time.sleep(_POLL_S)
        return has_ended()

    tiers.is_draining = True
    service.refused |= {messages.Lookup, messages.Contains, messages.LeasePrefix, messages.Reserve}
    if (replication := service.replication) is not None:
        copying = Promise().run_in_thread(lambda: _copy_pinned(tiers, replication), "hixl-drain")
        join(copying, timeout_s)
    # The get that a lease is for may come from any client, so all gets go on until these end.
    earlier = store.open_holds()
    wait_until(lambda: earlier.isdisjoint(store.open_holds()))
    have_leases_ended = wait_until(lambda: not store.with_pin(PinKind.READ))
    service.refused |= {messages.Pin}
    return wait_until(lambda: not store.open_holds()) and have_leases_ended


def _copy_pinned(tiers: Tiers, replication: Replication) -> None:
    by_tenant, num_left = defaultdict(list), 0
    for entry in tiers.store.with_pin(PinKind.HARD):
        by_tenant[entry.tenant].append(entry.key)
    for tenant, keys in by_tenant.items():
        for start in range(0, len(keys), KEYS_PER_COPY):
            part = keys[start : start + KEYS_PER_COPY]
            num_left += len(replication.hand_over(part, tenant))
    if num_left:
        _log.warning("hixl: no other pool has taken %d of the pinned values", num_left)
