"""A coordinator in a process of its own, for ranks that no hixl launcher has started.

Rank 0 starts it. It outlives rank 0, so that the other ranks still learn how that one ended, and
exits after the last rank.
"""

import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

from collectives.bootstrap.coordinator import Coordinator
from collectives.bootstrap.discovery import JoinInfo, serve_join_info
from hixl import rpc
from hixl.base.settings import Settings
from hixl.errors import HixlError, PeerLostError, UsageError, WaitTimeoutError
from hixl.transport.addresses import Address

_START_TIMEOUT_S = 60.0
_REAP_S = 0.1
_POLL_S = 0.02


class Start(rpc.Request[JoinInfo]):
    """The reply has the port that the coordinator listens on."""

    info: JoinInfo
    job: str = ""  # the name under which `num_ranks` ranks of this host can ask for the info
    num_ranks: int = 0


def start_coordinator(request: Start, resources: ExitStack) -> Address:
    """The process runs at least until `resources` is closed, or this process exits."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    command = [sys.executable, "-P", "-m", "collectives.bootstrap"]
    with theirs:  # it gets none of the rank's pipes, because a launcher would wait for those
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet)
    resources.callback(_reap, process)
    endpoint = resources.enter_context(rpc.Endpoint("starter", {}))
    try:
        info = endpoint.adopt(ours, "the coordinator").call(request, _START_TIMEOUT_S)
    except (PeerLostError, WaitTimeoutError):
        raise HixlError(f"the job's coordinator did not start: try {' '.join(command)}") from None
    except UsageError as error:
        raise type(error)(f"{error}; HIXL_RENDEZVOUS can name another address") from None
    return Address(info.ip, info.port)


def _reap(process: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_REAP_S)
    process.returncode = process.returncode or 0  # it keeps running for the other ranks


def main() -> None:
    """Standard input is the connection to rank 0."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C, the ranks still notify each other
    coordinators: list[Coordinator] = []
    starter_is_gone = threading.Event()

    def start(starter: rpc.Connection, request: Start) -> JoinInfo:
        ip, port, secret = request.info.ip, request.info.port, request.info.secret
        settings = replace(Settings.from_environment(), secret=secret)
        coordinators.append(Coordinator(Address(ip, port), settings))
        info = JoinInfo(ip, coordinators[0].address.port, secret)
        if request.num_ranks:
            serve_join_info(request.job, info, request.num_ranks)
        return info

    endpoint = rpc.Endpoint("starter", {Start: start}, lambda _: starter_is_gone.set())
    endpoint.adopt(socket.socket(fileno=0), "rank 0")
    starter_is_gone.wait()
    for coordinator in coordinators:
        while not coordinator.all_have_left():
            time.sleep(_POLL_S)
        coordinator.close()
