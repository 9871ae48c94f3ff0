"""A checkpoint engine for verl. Importing this module registers it as the backend "hixl"."""

import asyncio
import importlib
import secrets
import socket
from collections.abc import AsyncIterator, Iterable
from typing import Any

from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from hixl.errors import PeerLostError, UsageError, WaitTimeoutError
from hixl.transport.addresses import Address
from hixl.weights.publisher import Publisher
from hixl.weights.reader import Weights, attach


@CheckpointEngineRegistry.register("hixl")
class HixlCheckpointEngine(CheckpointEngine):
    """Sends the actor's weights to the rollout workers through a `Publisher`.

    verl gives every actor rank all tensors, one at a time. Each rank keeps and publishes only its
    share. The publisher and the last version outlive `finalize`, so that other hosts get only the
    changes in the next update.

    Args:
        bucket_size: Unused. verl passes it to every engine.
        is_master: Whether this is rank 0 of the actor.
        listen: The master's `HOST:PORT`. The default is a free port on Ray's address of its node.
    """

    def __init__(self, bucket_size: int, is_master: bool = False, listen: str | None = None):
        self._is_master, self._listen = is_master, listen
        self._name, self._source, self._version = f"verl/{secrets.token_hex(8)}", "", 0
        self._rank, self._num_actors = 0, 1
        self._port: socket.socket | None = None
        self._publisher: Publisher | None = None
        self._weights: Weights | None = None

    def prepare(self) -> dict[str, Any]:
        if not self._is_master:
            return {}
        if self._port is None:
            self._port = _reserve_port(self._listen)
            self._source = str(Address(*self._port.getsockname()[:2]))
        return {"name": self._name, "source": self._source, "version": self._version + 1}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        def arguments(ranks: list[int | None]) -> dict[str, list[Any]]:
            shared = {**metadata[0], "num_actors": actor_wg_world_size}
            return {"rank": ranks, **{key: [value] * len(ranks) for key, value in shared.items()}}

        return arguments([*range(actor_wg_world_size)]), arguments([None] * rollout_world_size)

    def init_process_group(
        self, rank: int | None, num_actors: int, name: str, source: str, version: int
    ) -> None:
        """`rank` is None in a rollout worker."""
        self._name, self._source, self._version = name, source, version
        if rank is not None and self._publisher is None:
            self._rank, self._num_actors = rank, num_actors
            world = importlib.import_module("torch.distributed").group.WORLD
            group = world if num_actors > 1 else None
            if num_actors > 1 and (group is None or group.size() != num_actors):
                raise UsageError(
                    f"the default process group must have the {num_actors} actor ranks"
                )
            self._publisher = Publisher(name, listen=source, group=group)

    def finalize(self) -> None:
        pass

    async def send_weights(
        self, weights: Iterable[tuple[str, Any]], global_steps: int | None = None
    ) -> None:
        if self._publisher is None:
            raise UsageError("send_weights needs init_process_group on an actor rank first")
        share, nbytes = {}, [0] * self._num_actors
        for name, tensor in weights:  # every rank must take them all: each one is a collective
            owner = nbytes.index(min(nbytes))
            nbytes[owner] += tensor.nbytes
            if owner == self._rank:
                share[name] = tensor.detach().to("cpu", copy=True)
        try:
            await asyncio.to_thread(self._publisher.publish, share, version=self._version)
        except (PeerLostError, WaitTimeoutError):  # on all ranks, so all make a new publisher
            self._publisher.close()
            self._publisher = None
            raise

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, Any]]:
        # The previous version is held until then, as the base for the changes.
        self._weights = await asyncio.to_thread(
            attach, self._name, source=self._source, version=self._version
        )
        for item in self._weights.tensors().items():
            yield item


def _reserve_port(listen: str | None) -> socket.socket:
    """verl asks for the port before the publisher starts. No process is given it meanwhile."""
    if listen is None:
        import ray

        address = Address(ray.util.get_node_ip_address().strip("[]"), 0)
    else:
        address = Address.resolve(listen)
    reserved = socket.socket(address.family)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # the publisher can bind it too
    try:
        reserved.bind(tuple(address))
    except OSError as error:
        reserved.close()
        raise UsageError(f"cannot listen on {address}: {error.strerror}") from None
    return reserved
