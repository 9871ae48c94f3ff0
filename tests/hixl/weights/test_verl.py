"""The checkpoint engine, called in the order of verl's manager. verl itself is a stand-in."""

import sys
from types import SimpleNamespace

import pytest

from launcher import spawn
from tests.support import caught


def run_updates(address):
    import asyncio

    import torch
    import torch.distributed as dist

    backends = {}
    sys.modules["verl.checkpoint_engine.base"] = SimpleNamespace(
        CheckpointEngine=object,
        CheckpointEngineRegistry=SimpleNamespace(
            register=lambda name: lambda kind: backends.setdefault(name, kind)
        ),
    )
    import hixl.weights.verl

    def tensors(step):
        buffer = torch.empty(6, dtype=torch.bfloat16)  # reused, as a gathering actor may do
        return ((f"layer{n}", buffer.fill_(10 * step + n)) for n in range(5))

    async def receive():
        return {name: x.tolist() async for name, x in rollout.receive_weights(global_steps=None)}

    async def update(step):
        return (await asyncio.gather(receive(), actor.send_weights(tensors(step))))[0]

    dist.init_process_group("gloo")
    rank, kind = dist.get_rank(), backends["hixl"]
    actor, rollout = kind(bucket_size=1, is_master=rank == 0, listen=address), kind(bucket_size=1)
    for step in range(4):
        dist.all_gather_object(of_actors := [None, None], actor.prepare())
        topology = kind.build_topology(2, 2, of_actors + 2 * [rollout.prepare()])
        for engine, arguments in zip((actor, rollout), topology, strict=True):
            assert all(len(values) == 2 for values in arguments.values())
            engine.init_process_group(**{key: values[rank] for key, values in arguments.items()})
        if step == 1:  # rank 1's publisher ends, and the next update must work again
            if rank:
                actor._publisher.close()
                actor._publisher = None
            else:
                error = caught(asyncio.run, actor.send_weights(tensors(step)))
                assert isinstance(error, hixl.PeerLostError)
            continue
        assert asyncio.run(update(step)) == {name: x.tolist() for name, x in tensors(step)}
        actor.finalize(), rollout.finalize()
    dist.barrier()


@pytest.mark.slow
def test_rollout_workers_get_each_update_of_two_actor_ranks():
    spawn(run_updates, 2, args=["127.0.0.1:0"], env={"GLOO_SOCKET_IFNAME": "lo"})
