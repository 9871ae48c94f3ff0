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
        self._publisher: Publisher | None = None
        self._weights: Weights | None = None

    def prepare(self) -> dict[str, Any]:
        if not self._is_master:
            return {}
        if self._publisher is None:
            self._source = _choose_address(self._listen)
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
        for item in (await asyncio.to_thread(self._wait_for_version)).tensors().items():
            yield item

    def _wait_for_version(self) -> Weights:
        # The previous version is the base for the changes, so it is held until this returns.
        self._weights = attach(self._name, source=self._source, version=self._version)
        return self._weights


def _choose_address(listen: str | None) -> str:
    """The port must be known before the publisher starts, since verl asks for it first."""
    if listen is None:
        import ray

        address = Address(ray.util.get_node_ip_address().strip("[]"), 0)
    else:
        address = Address.resolve(listen)
    if address.port:
        return str(address)
    with socket.socket(address.family) as probe:
        probe.bind(tuple(address))
        return str(Address(address.ip, probe.getsockname()[1]))
