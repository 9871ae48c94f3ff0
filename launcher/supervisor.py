"""Runs a job: connects to the other hosts' launchers, starts the ranks, and restarts them."""

import errno
import math
import os
import resource
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from collectives.bootstrap.coordinator import Coordinator
from collectives.bootstrap.messages import Gather, Missing
from collectives.bootstrap.session import Session
from hixl.base.clock import running_s
from hixl.base.codec import Codec
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import HixlError, PeerLostError, UsageError, WaitTimeoutError
from hixl.trace.faults import parse_faults
from hixl.transport.addresses import LOOPBACK, Address, resolve_rendezvous
from hixl.transport.network import Network
from hixl.transport.secret import shared_secret
from launcher.attempt import Attempt
from launcher.events import EventQueue
from launcher.job import Job
from launcher.layout import Layout
from launcher.on_ray import Supervise, run_on_ray
from launcher.outcome import TIMEOUT_STATUS, Outcome
from launcher.output import open_log, print_message
from launcher.tracing import Tracing

_MAX_WARNINGS = 3
_BASE_FDS = 40  # that a launcher holds whatever the number of ranks, with a few to start one


class LauncherInfo(NamedTuple):
    """What each launcher sends to the others before an attempt."""

    options: str  # must be equal on all launchers
    master_port: int  # only the first launcher's port and name are used
    job_name: str


_CODEC = Codec(LauncherInfo)


def run(job: Job) -> Outcome:
    """Run a job as `hixl run` does, and block until all its ranks have ended.

    The ranks' output goes to this process's stdout and stderr. In the main thread, SIGINT, SIGTERM
    and SIGHUP are forwarded to the ranks while they run, and SIGTSTP (Ctrl-Z) pauses the job.

    Args:
        job: The program and its options.

    Returns:
        How the job ended. A rank that fails does not raise an error here: check `status`.

    Raises:
        UsageError: An option or the rank table is invalid, the program cannot be started, or the
            launchers of several hosts have different options or secrets.
        WaitTimeoutError: Another host's launcher did not connect in time, or Ray had no room.
        PeerLostError: Another host's launcher or a Ray actor was lost before a rank had failed.
        HixlError: The limit on open files is too low for the job.
    """
    return run_here_or_on_ray(job, _run_command)[0]


def run_here_or_on_ray(job: Job, run_here: Supervise) -> tuple[Outcome, list[bytes]]:
    """Call `run_here` in this process, or in each of Ray's actors."""
    with closing(EventQueue()) as events:
        if job.ray is None:
            outcome, results = run_here(job, None, events)
            return outcome, [results]
        return run_on_ray(job, run_here, events)


def _run_command(job: Job, only_rank: int | None, events: EventQueue) -> tuple[Outcome, bytes]:
    return supervise(job, only_rank, events, pass_fds=()), b""


def supervise(
    job: Job, only_rank: int | None, events: EventQueue, pass_fds: Sequence[int]
) -> Outcome:
    """Run this launcher's ranks, which inherit `pass_fds`, and restart them after a failure."""
    if isinstance(job.command, str) or not job.command:
        raise UsageError("a job's command is a list: the program, then its arguments")
    limit_s = math.inf if job.timeout_s is None else parse_seconds(job.timeout_s)
    deadline = running_s() + limit_s
    timed_out = Outcome(TIMEOUT_STATUS, None, f"hixl: the job exceeded its limit of {limit_s:g} s")
    env = {**os.environ, **job.env}

    with ExitStack() as stack:
        layout = stack.enter_context(closing(Layout(job, only_rank)))
        _prepare_host(job, layout)
        settings = _with_faults(job, layout, Settings.from_environment(env))
        tracing = stack.enter_context(closing(Tracing(job, settings)))
        settings, session = _connect(job, layout, settings, events, limit_s, stack)
        for number in count():
            with ExitStack() as per_attempt:
                wait_s = min(settings.join_timeout_s, max(deadline - running_s(), 1))
                master, name = _sync_launchers(job, layout, session, wait_s, per_attempt)
                per_attempt.enter_context(events.catching_signals())
                exit_reasons: dict[int, str] = {}
                rank_settings = replace(settings, attempt=number, job=name)
                rank_settings = per_attempt.enter_context(
                    tracing.attempt(rank_settings, layout, exit_reasons)
                )
                attempt = Attempt(job, layout, session, events, number, exit_reasons)
                per_attempt.enter_context(closing(attempt))
                for placement in layout.local:
                    rank_env = layout.environment(placement, env, rank_settings, master)
                    attempt.start(placement, rank_env, pass_fds)
                outcome = attempt.supervise(deadline, timed_out)
                deadline += attempt.paused_s
            if outcome.status == 0 or attempt.interruption or number >= job.max_restarts:
                break
            print_message(
                f"restart {number + 1} of {job.max_restarts}, after this failure:{outcome.report}"
            )
    return outcome


def _with_faults(job: Job, layout: Layout, settings: Settings) -> Settings:
    inject = (
        " ".join([job.inject] if isinstance(job.inject, str) else job.inject) or settings.inject
    )
    parse_faults(inject, layout.size)
    return replace(settings, inject=inject)


def _prepare_host(job: Job, layout: Layout) -> None:
    warnings = layout.table.warnings if job.rank_table else ()
    for warning in warnings[:_MAX_WARNINGS]:
        print_message(f"warning: {warning}")
    if (more := len(warnings) - _MAX_WARNINGS) > 0:
        print_message(f"warning: {more} more, which `hixl ranktable check` lists")
    if job.log_dir is not None:
        try:
            open_log(job.log_dir, layout.local[0].rank, 0).close()
        except OSError as error:
            raise UsageError(f"cannot write logs to {job.log_dir}: {error.strerror}") from None
    _raise_file_limit(job, layout)


def _raise_file_limit(job: Job, layout: Layout) -> None:
    """Fail now if the limit is too low. Later, a rank would wait in vain to be accepted."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    per_rank = 3 + (job.log_dir is not None) + 2 * bool(job.trace or job.metrics is not None)
    needed = _BASE_FDS + per_rank * len(layout.local) + layout.size * layout.is_first
    if hard < needed:
        raise HixlError(
            f"the job needs {needed} file descriptors, and may have {hard}: "
            + os.strerror(errno.EMFILE)
        )
    if soft < (wanted := min(hard, 256 + 10 * layout.size)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _connect(
    job: Job,
    layout: Layout,
    settings: Settings,
    events: EventQueue,
    limit_s: float,
    stack: ExitStack,
) -> tuple[Settings, Session]:
    timeout_s = min(settings.join_timeout_s, limit_s)
    if job.rendezvous is None:
        address, secret = Address(LOOPBACK, 0), secrets.token_hex(32)
    else:
        address = resolve_rendezvous(job.rendezvous, settings, timeout_s)
        secret = shared_secret(settings.secret)
        if address.port == 0 or address.ip in ("0.0.0.0", "::"):
            raise UsageError(
                f"--rendezvous must be an address that all hosts can connect to, not {address}"
            )
    settings = replace(settings, secret=secret)
    if layout.is_first:
        address = stack.enter_context(closing(Coordinator(address, settings))).address
    if job.server_id is not None:
        print_message(f"server {job.server_id!r} is waiting for the other hosts at {address}")
    network = stack.enter_context(closing(Network(address, settings)))
    hosted = [placement.rank for placement in layout.local]
    session = Session(network, layout.party, timeout_s, 0, hosted, events.put)
    stack.callback(session.close)
    return replace(settings, rendezvous=str(address)), session


def _sync_launchers(
    job: Job, layout: Layout, session: Session, timeout_s: float, per_attempt: ExitStack
) -> tuple[Address, str]:
    """Wait for all launchers. Returns MASTER_ADDR:MASTER_PORT and a unique job name."""
    rendezvous, port = session.network.rendezvous, 0
    if layout.is_first:
        # Bind without listening: the kernel then gives the port to nobody else, but rank 0 can
        # still bind it.
        holder = per_attempt.enter_context(socket.socket(rendezvous.family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((rendezvous.ip, 0))
        port = holder.getsockname()[1]
    options = (
        f"table {layout.fingerprint()}, {job.max_restarts} restarts, keep going {job.keep_going}"
    )
    own = LauncherInfo(options, port, secrets.token_hex(4))
    reply = session.gather(Gather("launchers", layout.launchers, _CODEC.encode(own)), timeout_s)

    def servers(parties: Sequence[int]) -> str:
        return ", ".join(repr(layout.server_of(party)) for party in parties)

    if isinstance(reply, Missing):
        absent = servers(reply.parties)
        raise WaitTimeoutError(
            f"the launcher of server {absent} did not connect within {timeout_s:.0f} s"
        )
    infos = dict(zip(reply.parties, map(_CODEC.decode, reply.values), strict=True))
    if other := next((each.options for each in infos.values() if each.options != options), None):
        raise UsageError(f"the hosts' jobs differ: this one has {options}; another has {other}")
    if gone := [party for party in layout.launchers if party not in infos]:
        raise PeerLostError(f"the launcher of server {servers(gone)} is gone")
    return Address(rendezvous.ip, infos[-1].master_port), infos[-1].job_name
