"""The backend `hccl` is the backend `hixl` under another name, with torch_npu's extra calls."""

import time
from collections.abc import Callable

from collectives.api.communicator import Communicator, runtime_of
from collectives.npu.torch_npu.distributed.strict import enable_strict_mode
from collectives.npu.torch_npu.runtime import host
from collectives.torch.control import GroupControl
from collectives.torch.work import for_torch
from hixl.base.clock import running_s
from hixl.errors import HixlError, WaitTimeoutError

_POLL_S = 50e-6


class HcclControl(GroupControl):
    backend_name = "hccl"

    def __init__(self, comm: Communicator, group_name: str, leave: Callable[[], None]) -> None:
        super().__init__(comm, group_name, leave)
        host.process_groups.add(self)
        if runtime_of(comm).settings.hccl_strict:
            enable_strict_mode()

    def get_hccl_comm_name(self, rank: int, init_comm: bool = True) -> str:
        """The name by which the fused operators find this group."""
        return self.group_name

    def synchronize(self) -> None:
        """Wait for the pending collectives, and as a card does, for sends and receives too."""
        try:
            super().synchronize()
            self._wait_for_sends_and_receives()
        except HixlError as error:
            raise for_torch(error) from None

    def _wait_for_sends_and_receives(self) -> None:
        runtime = runtime_of(self.comm)
        if not runtime.is_open() or runtime.group.steps.is_in_callback():
            return
        deadline = running_s() + self.comm.timeout_s
        while runtime.core.is_busy():
            if running_s() > deadline:
                raise WaitTimeoutError(
                    f"synchronize() has waited {self.comm.timeout_s:g} s for a send or a receive "
                    f"of the process group {self.group_name}"
                )
            time.sleep(_POLL_S)
        runtime.group.raise_if_failed()
