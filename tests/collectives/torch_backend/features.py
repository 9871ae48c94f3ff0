"""Checks for the four ranks of `suite` that need the compiled backend."""

import json
import os
import pickle
import signal
import sys
import tempfile
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import hixl
from collectives.torch import communicator_of
from tests.collectives.torch_backend.suite import COMPILED_CHECKS, data, gloo, model, train
from tests.support import ROOT, caught

check = COMPILED_CHECKS.add


@check
def a_pending_send_keeps_the_storage_and_layout_of_its_tensor(rank):
    for view in (torch.clone, torch.t):
        if rank % 2 == 0:
            work = dist.isend(sent := view(data(0, 512, 512)), rank + 1)
            sent.data, _reused = torch.empty(1), [torch.zeros(512, 512) for _ in range(4)]
        dist.barrier()
        if rank % 2 == 0:
            work.wait()
        else:
            dist.recv(got := torch.zeros(512, 512), rank - 1)
            assert torch.equal(got, view(data(0, 512, 512)))


@check
def a_dispatch_mode_does_not_see_the_copy_of_a_strided_tensor(rank):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    seen, got, work = [], torch.zeros(4, 4).T, dist.isend(data(0, 4, 4), rank ^ 1)
    with Recorder():
        dist.recv(got, rank ^ 1)
    assert work.wait() and torch.equal(got, data(0, 4, 4)) and seen == ["c10d.recv_.default"]


@check
def a_forked_child_cannot_wait_for_its_parents_operation(rank):
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if (child := os.fork()) == 0:
            try:
                signal.alarm(20)
                calls = work.wait, partial(dist.barrier, async_op=True)
                os._exit(not all("forked process" in str(caught(each)) for each in calls))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    dist.barrier(*gloo)
    work.wait() if rank == 0 else dist.all_reduce(torch.ones(1))


@check
def quick_calls_run_none_of_our_python_code(rank):
    x, ys, counts = torch.ones(8), [torch.ones(8) for _ in range(4)], []

    def calls():
        dist.all_reduce(x), dist.all_gather(ys, x), dist.barrier()
        dist.all_reduce(x[::2], async_op=True).get_future().wait()
        sent = dist.isend(x, (rank + 1) % 4)
        dist.recv(ys[0], (rank - 1) % 4), sent.wait()

    def count(frame, *_):
        counts[-1] += frame.f_code.co_filename.startswith((f"{ROOT}/coll", f"{ROOT}/hixl"))

    for _ in range(20):  # a call that takes over 50 ms does run some
        counts.append(0)
        sys.setprofile(count), calls(), sys.setprofile(None)
    assert min(counts) == 0


@check
def the_profiler_and_comm_debug_mode_see_operations(rank):
    with torch.profiler.profile(record_shapes=True) as profile, CommDebugMode() as mode:
        dist.all_reduce(torch.ones(3, 5))
        dist.broadcast(torch.ones(2), 0, async_op=True).wait()
    events = [(e.name, e.input_shapes) for e in profile.events() if e.name.startswith("hixl:")]
    assert events == [("hixl:all_reduce", [[3, 5]]), ("hixl:broadcast", [[2]])]
    assert mode.get_total_counts() == 2


@check
def backend_strings_and_the_debug_wrapper(rank):
    for backend in ("cpu:hixl", "cpu:hixl,cuda:gloo"):
        group = dist.new_group(backend=backend)
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total == 4 and group.name() == "hixl" and communicator_of(group).rank == rank
        dist.destroy_process_group(group)
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group()
    dist.set_debug_level(dist.DebugLevel.OFF)
    dist.all_reduce(total, group=group)
    assert total == 16 and communicator_of(group).size == 4
    error = caught(dist.all_reduce, torch.ones(1 + (rank == 3)), group=group)
    assert "CollectiveFingerPrint" in str(error)


@check
def the_direct_forms_and_their_timeouts(rank):
    world = dist.group.WORLD
    world.allreduce(x := torch.tensor([rank])).wait()
    world.allreduce([y := torch.tensor([rank])], dist.ReduceOp.MAX).wait()
    world.broadcast(z := torch.tensor([rank]), 2).wait()
    world.allgather(ranks := [torch.tensor([0]) for _ in range(4)], torch.tensor([rank])).wait()
    assert torch.cat([x, y, z, *ranks]).tolist() == [6, 3, 2, 0, 1, 2, 3]
    if rank == 0:
        work = world.allreduce(x, timeout=timedelta(seconds=0.01))
        assert isinstance(caught(work.wait), hixl.WaitTimeoutError)
        dist.send(y, 1)
        work.wait(timedelta(seconds=60))
    else:
        rank == 1 and dist.recv(y, 0)
        world.allreduce(x).wait()
    assert x == 24


@check
def split_and_merged_groups(rank):
    group = dist.split_group(split_ranks=[[3, 0], [1]], timeout=timedelta(seconds=33))
    assert (group is None) == (rank == 2)
    if group is not None:
        dist.all_reduce(total := torch.tensor([rank]), group=group)
        assert dist.get_process_group_ranks(group) == ([1] if rank == 1 else [0, 3])
        assert total == (1 if rank == 1 else 3) and communicator_of(group).timeout_s == 33
        dist.destroy_process_group(group)
    half = dist.group.WORLD.split_group([rank // 2 * 2, rank // 2 * 2 + 1])
    store = dist.PrefixStore("merge", dist.group.WORLD.get_group_store())
    (merged := half.merge_remote_group(store, 4)).allreduce(total := torch.ones(1)).wait()
    assert total == 4
    merged.shutdown(), half.shutdown()


@check
def distributed_checkpoints(rank):
    dist.broadcast_object_list(folder := [rank or tempfile.mkdtemp(dir=os.environ["FOLDER"])])
    mesh = init_device_mesh("cpu", (4,))
    saved = {"w": distribute_tensor(data(0, 8, 4), mesh, [Shard(0)]), "step": 7}
    dcp.save(saved, checkpoint_id=f"{folder[0]}/now")
    dcp.async_save(saved, checkpoint_id=f"{folder[0]}/later").result()
    for name in ("now", "later"):
        loaded = {"w": distribute_tensor(torch.zeros(8, 4), mesh, [Shard(1)]), "step": 0}
        dcp.load(loaded, checkpoint_id=f"{folder[0]}/{name}")
        assert torch.equal(loaded["w"].full_tensor(), data(0, 8, 4)) and loaded["step"] == 7


@check
def a_compiled_ddp_model_trains(rank):
    net = torch.compile(DistributedDataParallel(model()), backend="aot_eager")
    torch.testing.assert_close(train(net, [rank])[:, 0], train(model(), range(4))[:, rank])


@check
def bad_arguments_are_refused_before_any_data_moves(rank):
    x, freed = torch.ones(4), torch.ones(4)
    freed.untyped_storage().resize_(0)
    world = dist.group.WORLD
    for cause, call in {
        "freed": partial(dist.all_reduce, freed),
        "16 elements in the output": partial(dist.all_gather_single, torch.ones(15), x),
        "4 tensors": partial(dist.all_gather, [x], x),
        "dtype": partial(dist.reduce_scatter_single, torch.ones(1).double(), x),
        "root is 4": partial(world.broadcast, x, 4),
        "peer is 9": partial(world.send, [x], 9, 0),
        "split size is -1": partial(dist.all_to_all_single, x, x, [1] * 4, [-1, 3, 1, 1]),
        "do not split": partial(dist.all_to_all_single, torch.ones(5), torch.ones(5)),
    }.items():
        assert cause in str(error := caught(call)) and isinstance(error, hixl.UsageError)


def record_a_hang(folder):
    """A job of its own, of two ranks, with the Flight Recorder on."""
    from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json

    dist.init_process_group("hixl")
    rank, x = dist.get_rank(), torch.ones(2, 3)
    dist.all_reduce(x), dist.all_gather([torch.ones(2, 3), torch.ones(2, 3)], x)
    dist.recv(x, 0) if rank else dist.send(x, 1)
    pending = rank == 0 and dist.all_reduce(x, async_op=True)
    (folder / f"trace_{rank}").write_bytes(dump := _dump_fr_trace())
    active = json.loads(_dump_fr_trace_json(onlyActive=True))["entries"]
    if pending:
        dist.send(x, 1), pending.wait()
    else:
        dist.recv(x, 0), dist.all_reduce(x)
    dist.destroy_process_group()
    return pickle.loads(dump)["entries"], active
