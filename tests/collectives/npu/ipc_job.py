"""A program that shares NPU tensors with a child process. It fails on any wrong observation."""

import gc
import os
import signal

import pytest
import torch
import torch.multiprocessing as mp
from torch.multiprocessing.reductions import reduce_tensor

from hixl import StaleHandleError
from tests.support import eventually


def consume(pipe, argument):
    assert argument.tolist() == [7] and isinstance(argument, torch.nn.Parameter)
    view = pipe.recv()
    assert (view.device.index, view.stride(), view.dtype) == (1, (1, 4), torch.bfloat16)
    view.add_(100)
    with pytest.raises(ValueError, match="send a clone"):
        pipe.send(view)
    pipe.send(torch.npu.memory_allocated(1))

    function, arguments = pipe.recv()  # as RL frameworks do it
    moved = function(*arguments[:6], 3, *arguments[7:])
    again = function(*arguments)
    pipe.send((str(moved.device), moved.tolist(), again.tolist()))
    event, empty = pipe.recv()
    event.wait()
    pipe.send((moved.tolist(), [*empty.shape]))
    signal.pause()


def is_freed():
    gc.collect()
    return torch.npu.memory_allocated(0) == 0


def main():
    context = mp.get_context("spawn")
    pipe, childs_pipe = context.Pipe()
    weight = torch.nn.Parameter(torch.tensor([7.0]).to("npu:2"))
    child = context.Process(target=consume, args=(childs_pipe, weight), daemon=True)
    child.start()
    childs_pipe.close()

    base = torch.arange(12, dtype=torch.bfloat16, device="npu:1").view(3, 4)
    pipe.send(base[1:].T)
    assert pipe.recv() == 0  # the child has allocated nothing
    assert base[:, 0].tolist() == [0, 104, 108]

    # The sender drops its tensor before the handle is opened, and then reuses all free memory.
    handle = reduce_tensor(torch.full([2], 5.0, device="npu"))
    others = [torch.zeros(2, device="npu") for _ in range(9)]
    pipe.send(handle)
    assert pipe.recv() == ("npu:3", [5, 5], [5, 5])
    event = torch.npu.Event(interprocess=True)
    event.record()
    pipe.send((event, torch.empty(0, 3, device="npu")))
    assert pipe.recv() == ([5, 5], [0, 3])

    del others
    assert not is_freed()
    os.kill(child.pid, signal.SIGKILL)
    eventually(is_freed)
    with pytest.raises(StaleHandleError):
        handle[0](*handle[1])

    # A storage that is resized, as FSDP does it, leaves the shared memory valid.
    tensor = torch.ones(4, device="npu")
    shared = torch.UntypedStorage._new_shared_npu(*tensor.untyped_storage()._share_npu_())
    tensor.untyped_storage().resize_(0)
    assert torch.zeros(4, device="npu").set_(shared).tolist() == [1] * 4
    del shared
    eventually(is_freed)  # although the storage still exists

    # A handle opens again while the sender has the tensor. That does not use up another handle.
    tensor = torch.ones(4, device="npu")
    rebuild, first = reduce_tensor(tensor)
    for _ in range(3):
        rebuild(*first).add_(1)
    tensor.untyped_storage().resize_(0)
    eventually(is_freed)
    with pytest.raises(StaleHandleError):
        rebuild(*first)
    tensor = torch.full([4], 3.0, device="npu")
    first, second = (reduce_tensor(tensor)[1] for _ in range(2))
    assert rebuild(*first).tolist() == rebuild(*first).tolist() == [3] * 4
    del tensor
    rebuild(*reduce_tensor(weight)[1])  # after this reply, the sender has seen those two close
    assert not is_freed() and rebuild(*second).tolist() == [3] * 4
    eventually(is_freed)
    with pytest.raises(RuntimeError, match="non-leaf"):
        reduce_tensor(weight * 2)
    print("shared")


if __name__ == "__main__":
    main()
