"""The collectives and sends of one of vLLM's groups."""

from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from collectives.torch import communicator_of
from collectives.vllm.workarounds import apply_workarounds
from hixl.base.arrays import as_array
from hixl.base.work import Work

Tensor = Any

_Header = dict[str, tuple[str, list[int]]]  # the dtype and shape of each tensor, by its name


class HixlCommunicator(CpuCommunicator):
    """The inherited methods call `torch.distributed` on `device_group`, whose backend is hixl."""

    supports_tensor_dict = True  # or vLLM would send a pipeline's activations over Gloo
    dist_module = dist

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # `CpuCommunicator.__init__` is left out, because it sets up vLLM's own shared memory.
        DeviceCommunicatorBase.__init__(self, *args, **kwargs)
        apply_workarounds()
        self._comm = communicator_of(self.device_group)
        self._sends: list[Work] = []
        self._blocking = dist.AllreduceOptions()
        self._blocking.asyncOp = False
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def all_reduce(self, input_: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return super().all_reduce(input_)
        # This runs twice per layer, and `dist.all_reduce`'s checks take longer than the reduction.
        if work := self.device_group.allreduce([input_], self._blocking):
            work.wait()
        return input_

    # Data-parallel ranks gather their tokens before an MoE layer, and scatter its sums after it.

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(input_, list):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        if sizes is None:
            return self.all_gather(input_, dim)
        rows = input_.movedim(dim, 0).contiguous()
        gathered = rows.new_empty(sum(sizes), *rows.shape[1:])
        dist.all_gather(list(gathered.split(sizes)), rows, self.device_group)
        return gathered.movedim(0, dim)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if sizes is None:
            return self.reduce_scatter(input_, dim)
        shares = list(input_.movedim(dim, 0).contiguous().split(sizes))
        summed = torch.empty_like(shares[self.rank_in_group])
        dist.reduce_scatter(summed, shares, group=self.device_group)
        return summed.movedim(0, dim)

    # A pipeline stage sends the length of a header, the header, and then each tensor.

    def send_tensor_dict(self, tensor_dict: dict[str, Tensor], dst: int) -> None:
        """Send copies without waiting, so that this stage can begin its next batch."""
        for send in self._sends:
            send.wait()
        header: _Header = {
            name: (str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
            for name, tensor in tensor_dict.items()
        }
        encoded = np.frombuffer(msgspec.msgpack.encode(header), np.uint8)
        copies = [as_array(tensor).copy() for tensor in tensor_dict.values()]
        arrays = np.array([len(encoded)]), encoded, *copies
        self._sends = [self._comm.nonblocking.send(array, dst) for array in arrays]

    def recv_tensor_dict(self, src: int) -> dict[str, Tensor]:
        self._comm.recv(length := np.zeros(1, int), src)
        self._comm.recv(encoded := np.empty(length[0], np.uint8), src)
        tensors = {}
        for name, (dtype, shape) in msgspec.msgpack.decode(encoded.data, type=_Header).items():
            tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype))
            self._comm.recv(tensors[name], src)
        return tensors
