"""Runs programs that were written for Ascend: stand-ins for `torch_npu` and its relatives."""

from collectives.npu.coverage import NotCoveredError
from collectives.npu.opt_in import enable

__all__ = ["NotCoveredError", "enable"]
