"""Ascend's tuning switches. They choose kernels and memory formats, so they have no effect here."""

from types import SimpleNamespace
from typing import Any

import torch

config = SimpleNamespace(allow_internal_format=False)
matmul = SimpleNamespace(allow_hf32=False)
conv = SimpleNamespace(allow_hf32=True)

_jit_compile = False


def set_compile_mode(jit_compile: bool = False) -> None:
    global _jit_compile
    _jit_compile = jit_compile


def is_jit_compile_false() -> bool:
    return not _jit_compile


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"the options must be a dict, not {type(option).__name__}")


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    """Every tensor has the plain format ND."""


def npu_format_cast(tensor: torch.Tensor, acl_format: Any) -> torch.Tensor:
    """Every tensor has the plain format ND."""
    return tensor


def ipc_collect() -> None:
    """Shared memory is freed as soon as its last user is gone."""
