"""How the ranks on rank 0's host find the job's coordinator and secret from its name alone."""

import os
import socket
import time
from contextlib import suppress

from hixl import rpc
from hixl.base.clock import running_s
from hixl.base.work import Promise, join
from hixl.errors import PeerLostError, WaitTimeoutError
from hixl.transport import unix

_RETRY_S = 0.02


class JoinInfo(rpc.Message):
    ip: str
    port: int
    secret: str


class GetJoinInfo(rpc.Request[JoinInfo]):
    pass


def _address(job: str) -> str:
    return f"\0hixl-job/{os.geteuid()}/{job}"


def _bind(job: str) -> socket.socket:
    try:
        return unix.bind(_address(job))
    except OSError as error:
        raise rpc.InUseError(
            f"another job on this host has the same name or MASTER_PORT ({error.strerror})"
        ) from None


def wait_for_local_ranks(job: str, num_ranks: int, timeout_s: float) -> bool:
    """Return whether `num_ranks` ranks ask for the info in time. They get none, and ask again."""
    waiting: set[rpc.Connection] = set()
    all_are_waiting = Promise()

    def count(rank: rpc.Connection, request: GetJoinInfo) -> Promise:
        waiting.add(rank)
        if len(waiting) >= num_ranks:
            all_are_waiting.succeed()
        return Promise()

    with rpc.Endpoint("discovery", {GetJoinInfo: count}, waiting.discard) as endpoint:
        endpoint.listen_unix(_bind(job))
        return join(all_are_waiting, timeout_s)


def serve_join_info(job: str, info: JoinInfo, num_ranks: int) -> None:
    """Answer `num_ranks` requests. After those, the name is free for the next job."""
    bound = _bind(job)

    def get_join_info(rank: rpc.Connection, request: GetJoinInfo) -> JoinInfo:
        nonlocal num_ranks
        if (num_ranks := num_ranks - 1) <= 0:
            endpoint.stop_listening()
        if num_ranks < 0:
            raise PeerLostError("all ranks of this job have joined")
        return info

    endpoint = rpc.Endpoint("discovery", {GetJoinInfo: get_join_info})
    endpoint.listen_unix(bound)


def request_join_info(job: str, timeout_s: float) -> JoinInfo:
    """Wait until rank 0 has started the job's coordinator."""
    deadline = running_s() + timeout_s
    while (left_s := deadline - running_s()) > 0:
        with suppress(PeerLostError, WaitTimeoutError):
            connection = rpc.BlockingConnection(_address(job), "the coordinator", left_s)
            return connection.call(GetJoinInfo(), left_s + _RETRY_S)
        time.sleep(_RETRY_S)
    raise WaitTimeoutError(f"rank 0 did not join the job on this host within {timeout_s:g} s", [0])
