"""Runs a job on a Ray cluster, as a placement group with one actor for each rank.

Each actor is the launcher of one rank. The actors connect to each other like the launchers of
several hosts, so restarts, dumps, time limits and failure reports work as they do without Ray. The
driver only prints the output and forwards signals.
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

from collectives.bootstrap.messages import Paused
from hixl.base.settings import Settings
from hixl.base.work import Promise
from hixl.errors import HixlError, PeerLostError, UsageError, WaitTimeoutError
from hixl.transport.addresses import Address
from launcher.events import EventQueue, pausing_on_ctrl_z
from launcher.job import Job
from launcher.outcome import Outcome
from launcher.output import redirect, write

_POLL_S = 0.1
_PAUSE_TIMEOUT_S = 2.0
_MAX_QUEUED_WRITES = 64

# Runs a job's local ranks, or only the given rank. Returns the outcome, and for `spawn` the ranks'
# pickled results.
Supervise = Callable[[Job, int | None, EventQueue], tuple[Outcome, bytes]]


class _RankActor:
    """The Ray actor that launches one rank."""

    def __init__(self) -> None:
        self._output: queue.Queue[tuple[str, bytes]] = queue.Queue(_MAX_QUEUED_WRITES)
        self._events, self._work = EventQueue(), Promise()

    def node(self) -> Any:
        return _ray().get_runtime_context().get_node_id()

    def reserve_port(self) -> str:
        """Bind a free port without listening, so that it stays free for the coordinator."""
        address = Address(_ray().util.get_node_ip_address(), 0)
        self._holder = socket.socket(address.family)
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind(address)
        return str(Address(address.ip, self._holder.getsockname()[1]))

    def start(self, supervise: Supervise, job: Job, rank: int, python: str, folder: str) -> None:
        with suppress(OSError):
            os.chdir(folder)
        job = replace(job, command=[sys.executable if x == python else x for x in job.command])
        redirect(lambda *written: self._output.put(written), prints_messages=rank == 0)
        action = partial(supervise, job, rank, self._events)
        self._work.run_in_thread(action, "hixl-rank")

    def stop(self, number: int) -> None:
        self._events.put(signal.Signals(number))

    def set_paused(self, is_paused: bool) -> None:
        self._events.put(Paused(is_paused))

    def poll(self) -> tuple[list[tuple[str, bytes]], tuple[Outcome, bytes] | HixlError | None]:
        """Return new output. After the last output, also return the result or the error."""
        is_done, written = self._work.done(), []
        with suppress(queue.Empty):
            written.append(self._output.get(timeout=0 if is_done else _POLL_S))
            while len(written) < _MAX_QUEUED_WRITES:
                written.append(self._output.get_nowait())
        if written or not is_done:
            return written, None
        error = self._work.error()
        return [], error if isinstance(error, HixlError) else self._work.wait()


def run_on_ray(job: Job, supervise: Supervise, events: EventQueue) -> tuple[Outcome, list[bytes]]:
    """Run `supervise` in each actor, and forward the signals in `events` to the actors."""
    if job.rank_table or job.rendezvous or job.server_id or job.metrics is not None:
        raise UsageError(
            "--ray cannot be combined with --rank-table, --rendezvous, --server-id or --metrics"
        )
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
        actors = _create_actors(job, Settings.from_environment(env).join_timeout_s, stack)
        nodes = ray.get([actor.node.remote() for actor in actors])
        order = sorted(range(len(actors)), key=lambda index: nodes.index(nodes[index]))
        actors, rendezvous = [actors[i] for i in order], ray.get(actors[0].reserve_port.remote())
        layout = {"nprocs": list(Counter(nodes).values()), "rendezvous": rendezvous}
        job = replace(job, ray=None, pin=False, env=env, **layout)
        here = sys.executable, os.getcwd()
        ray.get(
            [each.start.remote(supervise, job, rank, *here) for rank, each in enumerate(actors)]
        )
        with events.catching_signals(), pausing_on_ctrl_z(partial(_set_paused, actors)):
            return _wait_for_actors(actors, events)


def _ray() -> Any:
    try:
        import ray
    except ImportError:
        raise UsageError("running on Ray needs Ray: install hixl[ray]") from None
    return ray


def _create_actors(job: Job, timeout_s: float, stack: ExitStack) -> list[Any]:
    """Reserve one CPU for each rank. A list in `nprocs` gives the ranks of each node."""
    ray, nprocs = _ray(), job.nprocs or 1
    is_packed = isinstance(nprocs, SupportsIndex)
    counts = [1] * int(nprocs) if isinstance(nprocs, SupportsIndex) else list(nprocs)
    if not counts or min(counts) < 1:
        raise UsageError(f"nprocs must be at least 1, not {job.nprocs}")
    bundles = [{"CPU": count} for count in counts]
    group = ray.util.placement_group(bundles, "PACK" if is_packed else "STRICT_SPREAD")
    stack.callback(ray.util.remove_placement_group, group)  # this also stops the actors
    if not group.wait(min(timeout_s, 1e6)):
        free = ray.available_resources().get("CPU", 0)
        raise WaitTimeoutError(
            f"Ray found no room for {sum(counts)} ranks within {timeout_s:g} s; "
            f"{free:g} CPUs are free"
        )
    within = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
    return [
        ray.remote(_RankActor)
        .options(num_cpus=1, scheduling_strategy=within(group, index))
        .remote()
        for index, count in enumerate(counts)
        for _ in range(count)
    ]


def _set_paused(actors: list[Any], is_paused: bool) -> None:
    calls = [actor.set_paused.remote(is_paused) for actor in actors]
    _ray().wait(calls, num_returns=len(calls), timeout=_PAUSE_TIMEOUT_S)


def _wait_for_actors(actors: list[Any], events: EventQueue) -> tuple[Outcome, list[bytes]]:
    ray, ends = _ray(), {}
    polls = {actor.poll.remote(): rank for rank, actor in enumerate(actors)}
    while polls:
        while not events.items.empty():
            number = events.items.get()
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
            elif isinstance(end, UsageError):  # the rank never started; do not let others wait
                raise end
            else:
                ends[rank] = end
    results = [ends[rank] for rank in sorted(ends) if not isinstance(ends[rank], HixlError)]
    lost = [end for end in ends.values() if isinstance(end, HixlError)]
    if lost and not any(outcome.failed_rank is not None for outcome, _ in results):
        raise lost[0]
    worst = max(results, key=lambda each: (each[0].failed_rank is not None, bool(each[0].status)))
    return worst[0], [data for _, data in results]
