"""More checks for the four ranks of `suite`: the order of collectives, futures and callbacks."""

import random
import threading
import time
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import hixl
from collectives.api.communicator import runtime_of
from collectives.torch import communicator_of
from collectives.torch.control import control_of
from tests.collectives.torch_backend.suite import check, data, gloo, model, train
from tests.support import caught


def start_sum(value, group=None):
    return dist.all_reduce(torch.tensor([float(value)]), group=group, async_op=True)


@check
def a_callbacks_collectives_run_before_the_programs_later_ones(rank):
    """All calls have one shape, so only their values can show that the ranks' orders differed."""
    delays, order, futures = random.Random(rank), [], []

    def follow_up(future):
        order.append(first := future.value()[0].item())
        time.sleep(delays.uniform(0, 0.002))
        return start_sum(first + 1).get_future().wait()[0].item()

    for index in range(30):
        time.sleep(delays.uniform(0, 0.002))
        futures.append(start_sum(100 * index).get_future().then(follow_up))
        if index % 7 == 3:
            assert communicator_of().all_reduce(np.array([-1], np.float32)) == -4
        if index % 7 == 5:  # which goes through the backlog
            communicator_of().nonblocking.all_reduce(np.zeros(4, np.float32)[::2])
    assert [each.wait() for each in futures] == [1600 * index + 4 for index in range(30)]
    assert order == [400 * index for index in range(30)]


@check
def a_callback_may_wait_for_a_later_operation_or_its_future(rank):
    for wait in (lambda work, _: work.wait(), lambda _, future: future.wait()):
        if rank == 0:
            time.sleep(0.05)  # so that the others' first future is still pending
            assert [start_sum(value).wait() for value in (1, 2)]
            continue
        first, second = start_sum(1).get_future(), start_sum(2)
        later = second.get_future()
        first.then(lambda _, wait=wait, pair=(second, later): wait(*pair)).wait()
        assert later.wait()[0] == 8


@check
def powersgd_over_many_buckets_keeps_the_replicas_equal(rank):
    net = DistributedDataParallel(model(), bucket_cap_mb=0.0001)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    net.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(net, [rank], num_steps=10)
    own = torch.nn.utils.parameters_to_vector(net.parameters()).detach()
    dist.broadcast(first := own.clone(), 0, *gloo)
    assert torch.equal(first, own)


@check
def each_pending_collective_reads_the_result_of_the_one_before(rank):
    time.sleep(0.02 * (rank == 1))
    whole, parts = data(rank, 6, 4), [torch.zeros(6) for _ in range(4)]
    dist.all_reduce(whole, async_op=True)  # its handle is dropped
    dist.all_gather(parts, whole[:, rank], async_op=True)
    dist.all_reduce(parts[2], dist._make_nccl_premul_sum(0.5), async_op=True)
    control_of(dist.group.WORLD).synchronize()
    wanted = sum(data(peer, 6, 4) for peer in range(4)) * torch.tensor([1, 1, 2, 1])
    assert torch.equal(torch.stack(parts, 1), wanted)


@check
def a_mismatch_fails_one_operation_and_its_future_but_not_the_next(rank):
    wrong = dist.all_reduce(torch.zeros(2 + (rank == 1)), async_op=True)
    failed, right = wrong.get_future(), start_sum(1).get_future()
    assert right.wait()[0] == 4
    assert isinstance(caught(wrong.wait), hixl.MismatchError)
    for _ in range(2):
        assert "count" in str(error := caught(failed.wait)) and isinstance(error, RuntimeError)


@check
def a_future_of_a_message_does_not_hold_back_collectives(rank):
    got = torch.zeros(3, 2)
    future = dist.irecv(got[:, 1], (rank + 1) % 4).get_future()
    dist.barrier()
    dist.send(data(rank, 3, 2)[:, 0], (rank - 1) % 4)
    assert torch.equal(future.wait()[0], data((rank + 1) % 4, 3, 2)[:, 0]) and not got[:, 0].any()


@check
def an_abort_fails_all_pending_futures(rank):
    group = dist.new_group()
    futures = [start_sum(1, group).get_future() for _ in range(3 * (rank != 2))]
    dist.barrier()
    if rank == 2:
        group.abort()
    assert all("rank 2 aborted" in str(caught(each.wait)) for each in futures)
    dist.destroy_process_group(group)


@check
def a_collective_of_a_callback_that_was_attached_late_fails_the_group(rank):
    for num_links in (0, 1):
        group = dist.new_group()
        if rank != 0:
            future = start_sum(1, group).get_future()
            future = future.then(lambda _: None) if num_links else future
            later = start_sum(10, group)
            future = future.then(lambda _, group=group: start_sum(1000, group).wait())
        dist.barrier()
        if rank == 0:  # which would get another order, since its future is already complete
            caught(lambda group=group: [start_sum(value, group).wait() for value in (1, 10)])
        else:
            assert "attached after a later collective" in str(caught(future.wait))
            assert isinstance(caught(later.wait), hixl.AbortedError)
        dist.destroy_process_group(group)


@check
def a_callback_of_a_message_may_wait_for_the_future_of_another(rank):
    got, peer = torch.zeros(1), rank ^ 1
    if rank % 2 == 0:
        future = dist.irecv(got, peer).get_future()
        future = future.then(lambda _: dist.isend(got + 1, peer).get_future().wait())
    dist.barrier()
    if rank % 2 == 0:
        future.wait()
    else:
        dist.send(torch.ones(1), peer), dist.recv(got, peer)
        assert got == 2


@check
def the_future_of_a_receive_times_out(rank):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.1))
    future = dist.irecv(torch.zeros(1), rank ^ 1, group).get_future()
    assert "timed out after 0.1 s" in str(caught(future.wait))
    dist.barrier()
    dist.destroy_process_group(group)


def wait_for_seconds():
    """Run by two ranks, with `PYTHONMALLOC=debug`, which checks that the allocator has the GIL."""
    dist.init_process_group("hixl", timeout=timedelta(seconds=60))
    rank = dist.get_rank()
    time.sleep(0.3 * rank)
    dist.all_reduce(total := torch.ones(1))
    assert total == 2
    a_barriers_timeout_does_not_apply_to_a_receive(rank)
    a_collective_of_a_skipped_callback_fails_the_group(rank)
    a_callback_does_not_wait_forever_for_another_threads_collective(rank)

    def poll(_):
        is_running.set()
        while True:
            time.sleep(0.001)

    is_running = threading.Event()  # this callback still runs when the process exits
    if rank == 0:
        start_sum(1).get_future().then(poll)
        dist.send(total, 1), is_running.wait()
    else:
        dist.recv(total, 0), start_sum(1).wait()


def a_barriers_timeout_does_not_apply_to_a_receive(rank):
    got = torch.zeros(1)
    receiver = threading.Thread(target=dist.recv, args=[got, 1 - rank])
    dist.barrier(), receiver.start(), time.sleep(2.2 + 0.3 * rank)
    dist.monitored_barrier(timeout=timedelta(seconds=2))
    dist.send(torch.ones(1), 1 - rank), receiver.join()
    assert got == 1


def a_collective_of_a_skipped_callback_fails_the_group(rank):
    group, is_skipped = dist.new_group(), threading.Event()
    if rank == 0:
        future = start_sum(1, group).get_future()
        future = future.then(lambda _: is_skipped.wait() and start_sum(1000, group).wait())
    dist.barrier()
    if rank == 1:
        start_sum(1, group)
    start_sum(10, group).wait(), is_skipped.set()
    error = caught(future.wait if rank == 0 else start_sum(1, group).wait)
    assert "after it had been blocked" in str(error)


def a_callback_does_not_wait_forever_for_another_threads_collective(rank):
    group, errors = dist.new_group(), []

    def call():
        errors.append(caught(communicator_of(group).barrier))

    if rank == 0:
        first = start_sum(1, group)
        (thread := threading.Thread(target=call)).start()
        while not runtime_of(communicator_of(group)).group.steps.holder:
            time.sleep(0.01)
        future = first.get_future().then(lambda _: start_sum(2, group).wait())
    dist.barrier()
    if rank == 0:
        assert "another thread" in str(caught(future.wait))
        thread.join()
    else:
        start_sum(1, group), call()
    assert "another thread" in str(errors[0])
