"""Run by four ranks. Most checks make the same calls on the hixl group and on a Gloo group."""

import copy
import os
import time
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import hixl
from collectives.torch import communicator_of
from tests.collectives.checklist import Checklist
from tests.support import caught

CHECKS, COMPILED_CHECKS, Op = Checklist(), Checklist(), dist.ReduceOp
check, gloo = CHECKS.add, []


def run(python_ranks):
    """The `python_ranks` have no compiler, and an empty cache."""
    from tests.collectives.torch_backend import features, ordering  # noqa: F401

    if is_python := int(os.environ["RANK"]) in python_ranks:
        os.environ.update(CXX="no-such-compiler", HIXL_TORCH_CACHE=os.environ["FOLDER"])
    warnings.simplefilter("ignore")
    dist.init_process_group("hixl", timeout=timedelta(seconds=60))
    gloo.append(dist.new_group(backend="gloo"))
    assert (type(dist.group.WORLD) is dist.ProcessGroup) != is_python
    outcomes = {}
    for name, each in (CHECKS if python_ranks else CHECKS | COMPILED_CHECKS).items():
        try:
            each(dist.get_rank())
            dist.barrier()
        except Exception:
            outcomes[name] = traceback.format_exc()
            dist.group.WORLD.abort()
            return outcomes
        outcomes[name] = "passed"
    dist.destroy_process_group()
    return outcomes


def like_gloo(calls):
    """`calls(rank, options)` yields tensors, which must equal Gloo's exactly."""

    def compare(rank):
        for is_async in (False, True):
            ours, theirs = (
                [*calls(rank, {"group": group, "async_op": is_async})] for group in (None, *gloo)
            )
            assert ours
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    compare.__name__ = calls.__name__
    return check(compare)


def data(rank, *shape, dtype=torch.float32):
    """Small integers, so that sums are exact in any order."""
    return torch.randint(1, 4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def after(work, *results):
    if work is not None:
        work.wait()
    return results


@like_gloo
def reductions(rank, how):
    dtypes = torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8
    cases = [(op, dtype) for op in (Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX) for dtype in dtypes]
    cases += [(op, torch.int32) for op in (Op.BAND, Op.BOR, Op.BXOR)]
    for op, dtype in [*cases, (Op.AVG, torch.float32), (Op.SUM, torch.complex64)]:
        yield after(dist.all_reduce(x := data(rank, 5, 3, dtype=dtype), op, **how), x)
    for op in (Op.SUM, Op.MAX, Op.MIN):
        yield after(dist.all_reduce(x := data(rank, 9) > 2, op, **how), x)
    for shape in [(), (0,), (300_000,)]:
        yield after(dist.all_reduce(x := data(rank, *shape), **how), x)
    after(dist.reduce(x := data(rank, 7), 2, **how))
    yield x * (rank == 2)
    yield after(dist.all_reduce_coalesced(xs := [data(rank, 3), data(rank, 2, 2)], **how), xs)


@like_gloo
def moving(rank, how):
    def empties(*shape):
        return [torch.zeros(shape) for _ in range(4)]

    x, pieces = data(rank, 4, 3), list(data(rank, 4, 2, 3))
    yield after(dist.broadcast(y := x.clone(), 1, **how), y)
    yield after(dist.all_gather(ys := empties(4, 3), x, **how), ys)
    yield after(dist.all_gather_into_tensor(y := torch.zeros(16, 3), x, **how), y)
    yield after(dist.gather(x, (ys := empties(4, 3)) if rank == 3 else None, 3, **how), x)
    yield ys if rank == 3 else x
    yield after(dist.scatter(y := torch.zeros(2, 3), pieces if rank == 1 else None, 1, **how), y)
    yield after(dist.reduce_scatter(y := torch.zeros(2, 3), pieces, **how), y)
    yield after(dist.reduce_scatter_tensor(y := torch.zeros(1, 3), x, **how), y)
    yield after(dist.all_to_all_single(y := torch.zeros(4, 3), x, **how), y)
    sent, got = [(rank + peer) % 3 for peer in range(4)], [(peer + rank) % 3 for peer in range(4)]
    y = torch.zeros(sum(got), 2)
    yield after(dist.all_to_all_single(y, data(rank, sum(sent), 2), got, sent, **how), y)
    yield after(dist.barrier(**how), x)


@check
def what_gloo_lacks(rank):
    pieces, got = (
        [data(rank, 1 + peer) for peer in range(4)],
        [torch.zeros(1 + rank) for _ in range(4)],
    )
    dist.all_to_all(got, pieces)
    torch.testing.assert_close(got, [data(peer, 1 + rank) for peer in range(4)])
    dist.all_gather(got := [torch.zeros(1 + peer) for peer in range(4)], data(rank, 1 + rank))
    torch.testing.assert_close(got, [data(peer, 1 + peer) for peer in range(4)])
    whole = data(rank, 4, 6).requires_grad_()
    dist.all_reduce(whole[:, ::2], dist._make_nccl_premul_sum(0.5))
    wanted = data(rank, 4, 6)
    wanted[:, ::2] = sum(data(peer, 4, 6) for peer in range(4))[:, ::2] / 2
    assert torch.equal(whole, wanted)


@check
def objects(rank):
    dist.all_gather_object(found := [None] * 4, {"rank": rank, "text": "x" * rank})
    assert found == [{"rank": peer, "text": "x" * peer} for peer in range(4)]
    dist.broadcast_object_list(found := [rank, {rank}], 2)
    assert found == [2, {2}]
    dist.gather_object(rank, (found := [None] * 4) if rank == 1 else None, 1)
    assert rank != 1 or found == [0, 1, 2, 3]
    dist.scatter_object_list(found := [None], [*"abcd"], 0)
    assert found == ["abcd"[rank]]
    if rank == 0:
        dist.send_object_list(["hello"], 3)
    elif rank == 3:
        assert dist.recv_object_list(found, 0) == 0 and found == ["hello"]


@check
def point_to_point(rank):
    right, left, got = (rank + 1) % 4, (rank - 1) % 4, torch.zeros(500_000)
    both = [dist.P2POp(dist.isend, data(rank, 500_000), right), dist.P2POp(dist.irecv, got, left)]
    for work in dist.batch_isend_irecv(both):
        work.wait()
    assert torch.equal(got, data(left, 500_000))
    if rank:
        dist.send(torch.tensor([rank]), 0, tag=7)
    else:
        got = torch.tensor([0])
        assert {(dist.recv(got, tag=7), got.item()) for _ in range(3)} == {(1, 1), (2, 2), (3, 3)}


@check
def work_is_pending_until_all_ranks_have_called(rank):
    x = torch.ones(2)
    if rank == 3:
        dist.recv(torch.zeros(1), 0)
    work = dist.all_reduce(x, async_op=True)
    chained = work.get_future().then(lambda future: future.value()[0] * 2)
    if rank == 0:
        assert isinstance(caught(work.wait, timedelta(seconds=0.05)), TimeoutError)
        assert not work.is_completed()
        dist.send(torch.zeros(1), 3)
    assert chained.wait().tolist() == [8, 8] and work.is_completed()


@check
def a_pending_receive_times_out_only_while_it_is_waited_for(rank):
    group = dist.new_group(timeout=timedelta(seconds=30))
    group.set_timeout(timedelta(seconds=0.2))
    source = (rank + 1) % 4 if rank % 2 else None
    matched, unmatched = (dist.irecv(torch.zeros(1), source, group, tag) for tag in (0, 1))
    time.sleep(0.5)
    dist.send(torch.ones(1), (rank - 1) % 4, group)
    dist.barrier()
    assert matched.wait() and isinstance(caught(unmatched.wait), TimeoutError)


@check
def a_wait_for_a_message_may_be_given_longer_than_the_groups_timeout(rank):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.1))
    assert communicator_of(group).timeout_s == 0.1
    if rank == 0:
        assert dist.irecv(torch.zeros(1), 1, group).wait(timedelta(seconds=60))
    elif rank == 1:
        time.sleep(0.4)
        dist.isend(torch.ones(1), 0, group).wait(timedelta(seconds=60))


@check
def a_monitored_barrier_names_all_late_ranks(rank):
    group = dist.new_group()
    group.monitored_barrier()
    dist.monitored_barrier(group)
    if rank == 1:
        error = caught(group.monitored_barrier, timedelta(seconds=0.1), wait_all_ranks=True)
        assert isinstance(error, dist.DistBackendError) and error.ranks == (0, 2, 3)
        assert str(error).startswith("Ranks 0, 2, 3 failed")


@check
def subgroups(rank):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3], [3], [2, 3])]
    for group, total in zip(groups, (2, 4, 3, 5), strict=True):
        if group is not dist.GroupMember.NON_GROUP_MEMBER:
            dist.all_reduce(x := torch.tensor(rank), group=group)
            assert x == total and dist.get_backend(group) == group.name() == "hixl"
            dist.destroy_process_group(group)


@check
def errors_are_both_hixl_errors_and_runtime_errors(rank):
    error = caught(dist.all_reduce, torch.zeros(2 + (rank == 1)))
    assert isinstance(error, hixl.MismatchError) and isinstance(error, RuntimeError)
    assert "expanded" in str(caught(dist.all_reduce, torch.ones(1).expand(4)))


@check
def splits_that_disagree_raise_on_every_rank(rank):
    sent, expected, got = [1, 1, 1, 1], [2, 0, 1, 1] if rank == 3 else [1] * 4, torch.zeros(4)
    for error in (
        caught(dist.all_to_all_single, got, torch.ones(4), expected, sent),
        caught(dist.all_to_all, list(got.split(expected)), list(torch.ones(4).split(sent))),
    ):
        assert "rank 3 expects 2 elements from rank 0, which sends 1" in str(error)
    assert not got.any()


@like_gloo
def sparse_sums(rank, how):
    for dense in (data(rank, 6, 3) * (data(rank + 9, 6, 1) > 2), torch.zeros(6, 3) + (rank == 1)):
        for num_sparse_axes in (1, 2):
            after(dist.all_reduce(x := dense.to_sparse(num_sparse_axes), **how))
            yield x.to_dense()


@check
def sparse_tensors_of_different_shapes_raise(rank):
    error = caught(dist.all_reduce, torch.ones(2 + (rank == 0)).to_sparse())
    assert isinstance(error, hixl.MismatchError)


def model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16)
    return torch.nn.Sequential(*layers)


def train(net, ranks, num_steps=5):
    """Train on the mean gradient of the data of `ranks`. Returns the losses by step and rank."""
    optimizer, losses = torch.optim.SGD(net.parameters(), 0.05), []
    for step in range(num_steps):
        optimizer.zero_grad()
        each = torch.stack([net(data(100 * step + rank, 8, 16)).square().mean() for rank in ranks])
        each.mean().backward()
        optimizer.step()
        losses.append(each.detach())
    return torch.stack(losses)


@check
def ddp_matches_gloo_and_one_process(rank):
    ours, theirs = (
        train(DistributedDataParallel(model(), process_group=group, bucket_cap_mb=0.001), [rank])
        for group in (None, *gloo)
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(ours[:, 0], train(model(), range(4))[:, rank])


@check
def ddp_with_uneven_inputs(rank):
    net = DistributedDataParallel(model(), find_unused_parameters=True)
    with net.join():
        train(net, [rank], num_steps=1 + rank)
    dist.broadcast(first := net.module[0].weight.detach().clone(), 0)
    assert torch.equal(first, net.module[0].weight)


@check
def fsdp_and_hybrid_sharding_match_one_process(rank):
    for shape, names in (((4,), ("shard",)), ((2, 2), ("replicate", "shard"))):
        mesh, net = init_device_mesh("cpu", shape, mesh_dim_names=names), model()
        for part in (net[0], net[2], net):
            fully_shard(part, mesh=mesh)
        torch.testing.assert_close(train(net, [rank])[:, 0], train(model(), range(4))[:, rank])


@check
def dtensor(rank):
    mesh, whole = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), data(0, 7, 6)
    spread = distribute_tensor(whole + rank, mesh, [Shard(0), Shard(1)])
    assert torch.equal(spread.redistribute(mesh, [Replicate(), Shard(0)]).full_tensor(), whole)
    partial = DTensor.from_local(whole, mesh, [Partial(), Partial()])
    assert torch.equal(partial.redistribute(mesh, [Shard(1), Shard(0)]).full_tensor(), 4 * whole)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    split = parallelize_module(copy.deepcopy(net := model()), mesh["tp"], plan)
    torch.testing.assert_close(split(x := data(1, 3, 16)) + 0, net(x))


@check
def functional_collectives_compile_into_one_graph(rank):
    def chain(x, group):
        x = functional.all_gather_tensor(functional.all_reduce(x * 2, "sum", group), 0, group)
        x = functional.all_to_all_single(x + rank, None, None, group)
        return functional.reduce_scatter_tensor(x, "max", 0, group) + 1

    compiled = torch.compile(chain, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(data(rank, 3), dist.group.WORLD), chain(data(rank, 3), *gloo))
