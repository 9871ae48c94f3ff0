"""A job on a Ray cluster: a placement group with an actor for each rank.

Each actor is the launcher of its one rank, and they meet as the launchers of several hosts do. So
restarts, dumps, limits and the verdict work as anywhere else, and the driver only passes on output.
"""

import os
import queue
import secrets
import signal
import socket
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, SupportsIndex

from hixl.base.settings import Settings
from hixl.base.work import Promise
from hixl.errors import HixlError, PeerLostError, UsageError, WaitTimeoutError
from hixl.transport.addresses import Address
from launcher.inbox import Inbox
from launcher.job import Job
from launcher.outcome import Outcome
from launcher.output import redirect, write

_POLL_S = 0.1
_MAX_QUEUED_WRITES = 64

# Runs a job's ranks here, or only the one given. Gives the outcome, and what they have left behind.
Supervise = Callable[[Job, int | None, Inbox], tuple[Outcome, bytes]]


class _Rank:
    """The actor."""

    def __init__(self) -> None:
        self._output: queue.Queue[tuple[str, bytes]] = queue.Queue(_MAX_QUEUED_WRITES)
        self._inbox, self._work = Inbox(), Promise()

    def node(self) -> Any:
        return _ray().get_runtime_context().get_node_id()

    def reserve_port(self) -> str:
        """Bound but not listening, so that only the coordinator can take it."""
        address = Address(_ray().util.get_node_ip_address(), 0)
        self._holder = socket.socket(address.family)
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind(address)
        return str(Address(address.ip, self._holder.getsockname()[1]))

    def start(self, supervise: Supervise, job: Job, rank: int, python: str, folder: str) -> None:
        with suppress(OSError):
            os.chdir(folder)
        job = replace(job, command=[sys.executable if x == python else x for x in job.command])
        redirect(lambda *written: self._output.put(written), speaks=rank == 0)
        action = partial(supervise, job, rank, self._inbox)
        self._work.run_in_thread(action, "hixl-rank")

    def stop(self, number: int) -> None:
        self._inbox.put(signal.Signals(number))

    def poll(self) -> tuple[list[tuple[str, bytes]], tuple[Outcome, bytes] | HixlError | None]:
        """New output, and once there is no more, how it ended."""
        is_done, written = self._work.done(), []
        with suppress(queue.Empty):
            written.append(self._output.get(timeout=0 if is_done else _POLL_S))
            while len(written) < _MAX_QUEUED_WRITES:
                written.append(self._output.get_nowait())
        if written or not is_done:
            return written, None
        error = self._work.error()
        return [], error if isinstance(error, HixlError) else self._work.wait()


def run_on_ray(job: Job, supervise: Supervise, inbox: Inbox) -> tuple[Outcome, list[bytes]]:
    """Signals that come to the `inbox` are passed on."""
    if job.rank_table or job.rendezvous or job.server_id or job.metrics is not None:
        raise UsageError("Ray lays out the job: give no rank table, rendezvous, server or metrics")
    ray = _ray()
    ours = {
        name: value for name, value in os.environ.items() if name.startswith(("HIXL_", "HCCL_"))
    }
    env = {**ours, **job.env, "HIXL_SECRET": secrets.token_hex(32)}
    with ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(job.ray, logging_level="ERROR", log_to_driver=False)
            except (ConnectionError, ValueError) as error:
                raise UsageError(f"cannot reach Ray at {job.ray}: {error}") from None
            stack.callback(ray.shutdown)
        actors = _place(job, Settings.from_environment(env).join_timeout_s, stack)
        nodes = ray.get([actor.node.remote() for actor in actors])
        order = sorted(range(len(actors)), key=lambda index: nodes.index(nodes[index]))
        actors, rendezvous = [actors[i] for i in order], ray.get(actors[0].reserve_port.remote())
        layout = {"nprocs": list(Counter(nodes).values()), "rendezvous": rendezvous}
        job = replace(job, ray=None, pin=False, env=env, **layout)
        here = sys.executable, os.getcwd()
        ray.get(
            [each.start.remote(supervise, job, rank, *here) for rank, each in enumerate(actors)]
        )
        with inbox.taking_signals():
            return _follow(actors, inbox)


def _ray() -> Any:
    try:
        import ray
    except ImportError:
        raise UsageError("running on Ray needs Ray: install hixl[ray]") from None
    return ray


def _place(job: Job, timeout_s: float, stack: ExitStack) -> list[Any]:
    """A CPU for each rank: on as few nodes as can be, or so many on each of several."""
    ray, nprocs = _ray(), job.nprocs or 1
    is_packed = isinstance(nprocs, SupportsIndex)
    counts = [1] * int(nprocs) if isinstance(nprocs, SupportsIndex) else list(nprocs)
    if not counts or min(counts) < 1:
        raise UsageError(f"nprocs must be at least 1, not {job.nprocs}")
    bundles = [{"CPU": count} for count in counts]
    group = ray.util.placement_group(bundles, "PACK" if is_packed else "STRICT_SPREAD")
    stack.callback(ray.util.remove_placement_group, group)  # which ends the actors
    if not group.wait(min(timeout_s, 1e6)):
        free = ray.available_resources().get("CPU", 0)
        raise WaitTimeoutError(
            f"Ray found no room for {sum(counts)} ranks within {timeout_s:g} s; "
            f"{free:g} CPUs are free"
        )
    within = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
    return [
        ray.remote(_Rank).options(num_cpus=1, scheduling_strategy=within(group, index)).remote()
        for index, count in enumerate(counts)
        for _ in range(count)
    ]


def _follow(actors: list[Any], inbox: Inbox) -> tuple[Outcome, list[bytes]]:
    ray, ends = _ray(), {}
    polls = {actor.poll.remote(): rank for rank, actor in enumerate(actors)}
    while polls:
        while not inbox.items.empty():
            number = inbox.items.get()
            for rank in polls.values():
                actors[rank].stop.remote(number)
        for ready in ray.wait(list(polls), timeout=_POLL_S)[0]:
            rank = polls.pop(ready)
            try:
                written, end = ray.get(ready)
            except ray.exceptions.RayActorError:
                written, end = [], PeerLostError(f"Ray lost the actor of rank {rank}", [rank])
            for stream, data in written:
                with suppress(OSError):
                    write(stream, data)
            if end is None:
                polls[actors[rank].poll.remote()] = rank
            elif isinstance(end, UsageError):  # its rank never began, so the others would wait
                raise end
            else:
                ends[rank] = end
    results = [ends[rank] for rank in sorted(ends) if not isinstance(ends[rank], HixlError)]
    lost = [end for end in ends.values() if isinstance(end, HixlError)]
    if lost and not any(outcome.failed_rank is not None for outcome, _ in results):
        raise lost[0]
    worst = max(results, key=lambda each: (each[0].failed_rank is not None, bool(each[0].status)))
    return worst[0], [left for _, left in results]
