"""`torch.npu.npugraph_ex`, for a program that builds its own backend."""

from collectives.npu.coverage import missing_names
from collectives.npu.graphs.compiled import compile_fx as compile_fx

__getattr__ = missing_names("torch.npu.npugraph_ex")
