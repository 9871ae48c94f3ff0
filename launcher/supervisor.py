"""A job from start to end: meet the other hosts, then attempt it until it succeeds or may not."""

import math
import os
import resource
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from collectives.bootstrap.coordinator import Coordinator
from collectives.bootstrap.messages import Absent, Meet
from collectives.bootstrap.session import Session
from hixl.base.codec import Codec
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import PeerLostError, UsageError, WaitTimeoutError
from hixl.trace.faults import parse_faults
from hixl.transport.addresses import LOOPBACK, Address
from hixl.transport.network import Network
from hixl.transport.secret import shared_secret
from launcher.attempt import Attempt
from launcher.inbox import Inbox
from launcher.job import Job
from launcher.layout import Layout
from launcher.on_ray import Supervise, run_on_ray
from launcher.outcome import TIMEOUT_STATUS, Outcome
from launcher.output import open_log, say
from launcher.tracing import Tracing

_MAX_WARNINGS = 3


class Terms(NamedTuple):
    """What a launcher brings to the others."""

    shared: str  # must be the same on all
    master_port: int
    name: str


_CODEC = Codec(Terms)


def run(job: Job) -> Outcome:
    """Run the job, passing on its output. A job that cannot start raises `HixlError`."""
    return wherever(job, _run_command)[0]


def wherever(job: Job, run_here: Supervise) -> tuple[Outcome, list[bytes]]:
    """Call `run_here` in this process, or in each of Ray's actors."""
    with closing(Inbox()) as inbox:
        if job.ray is None:
            outcome, left = run_here(job, None, inbox)
            return outcome, [left]
        return run_on_ray(job, run_here, inbox)


def _run_command(job: Job, only_rank: int | None, inbox: Inbox) -> tuple[Outcome, bytes]:
    return supervise(job, only_rank, inbox, pass_fds=()), b""


def supervise(job: Job, only_rank: int | None, inbox: Inbox, pass_fds: Sequence[int]) -> Outcome:
    if isinstance(job.command, str) or not job.command:
        raise UsageError("a job's command is a list: the program, then its arguments")
    limit_s = math.inf if job.timeout_s is None else parse_seconds(job.timeout_s)
    deadline = time.monotonic() + limit_s
    late = Outcome(TIMEOUT_STATUS, None, f"hixl: the job passed its limit of {limit_s:g} s")
    env = {**os.environ, **job.env}

    with ExitStack() as stack:
        layout = stack.enter_context(closing(Layout(job, only_rank)))
        _prepare_host(job, layout)
        settings = _with_faults(job, layout, Settings.from_environment(env))
        tracing = stack.enter_context(closing(Tracing(job, settings)))
        settings, session = _join(job, layout, settings, inbox, limit_s, stack)
        for number in count():
            with ExitStack() as held:
                wait_s = min(settings.join_timeout_s, max(deadline - time.monotonic(), 1))
                master, name = _meet_launchers(job, layout, session, wait_s, held)
                held.enter_context(inbox.taking_signals())
                fates: dict[int, str] = {}
                own = replace(settings, attempt=number, job=name)
                own = held.enter_context(tracing.attempt(own, layout, fates))
                attempt = Attempt(job, layout, session, inbox, number, fates)
                held.enter_context(closing(attempt))
                for placement in layout.local:
                    attempt.start(
                        placement, layout.environment(placement, env, own, master), pass_fds
                    )
                outcome = attempt.supervise(deadline, late)
            if outcome.status == 0 or attempt.cut_short or number >= job.max_restarts:
                break
            say(f"restart {number + 1} of {job.max_restarts}, after this:{outcome.report}")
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
        say(f"warning: {warning}")
    if (more := len(warnings) - _MAX_WARNINGS) > 0:
        say(f"warning: {more} more, which `hixl ranktable check` lists")
    if job.log_dir is not None:
        try:
            open_log(job.log_dir, layout.local[0].rank, 0).close()
        except OSError as error:
            raise UsageError(f"cannot write logs to {job.log_dir}: {error.strerror}") from None
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, 256 + 10 * layout.size)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _join(
    job: Job, layout: Layout, settings: Settings, inbox: Inbox, limit_s: float, stack: ExitStack
) -> tuple[Settings, Session]:
    if job.rendezvous is None:
        address, secret = Address(LOOPBACK, 0), secrets.token_hex(32)
    else:
        address, secret = Address.resolve(job.rendezvous), shared_secret(settings.secret)
        if address.port == 0 or address.ip in ("0.0.0.0", "::"):
            raise UsageError(
                f"--rendezvous must be an address that all hosts can dial, not {address}"
            )
    settings = replace(settings, secret=secret)
    if layout.is_first:
        address = stack.enter_context(closing(Coordinator(address, settings))).address
    if job.server_id is not None:
        say(f"server {job.server_id!r} is meeting the others at {address}")
    network = stack.enter_context(closing(Network(address, settings)))
    hosted = [placement.rank for placement in layout.local]
    session = Session(
        network, layout.party, min(settings.join_timeout_s, limit_s), 0, hosted, inbox.put
    )
    stack.callback(session.close)
    return replace(settings, rendezvous=str(address)), session


def _meet_launchers(
    job: Job, layout: Layout, session: Session, timeout_s: float, held: ExitStack
) -> tuple[Address, str]:
    """Returns MASTER_ADDR and MASTER_PORT, and a name that no other attempt at any job has."""
    rendezvous, port = session.network.rendezvous, 0
    if layout.is_first:
        # Bound but not listening: no other socket is given the port, yet rank 0 can take it.
        holder = held.enter_context(socket.socket(rendezvous.family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((rendezvous.ip, 0))
        port = holder.getsockname()[1]
    shared = (
        f"table {layout.fingerprint()}, {job.max_restarts} restarts, keep going {job.keep_going}"
    )
    own = Terms(shared, port, secrets.token_hex(4))
    meeting = Meet("launchers", layout.launchers, _CODEC.encode(own))
    answer = session.meet(meeting, timeout_s)

    def servers(parties: Sequence[int]) -> str:
        return ", ".join(repr(layout.server_of(party)) for party in parties)

    if isinstance(answer, Absent):
        absent = servers(answer.parties)
        raise WaitTimeoutError(f"no launcher came for server {absent} within {timeout_s:.0f} s")
    terms = dict(zip(answer.parties, map(_CODEC.decode, answer.values), strict=True))
    if other := next((each.shared for each in terms.values() if each.shared != shared), None):
        raise UsageError(f"the hosts' jobs differ: this has {shared}; another has {other}")
    if gone := [party for party in layout.launchers if party not in terms]:
        raise PeerLostError(f"the launcher of server {servers(gone)} is gone")
    return Address(rendezvous.ip, terms[-1].master_port), terms[-1].name
