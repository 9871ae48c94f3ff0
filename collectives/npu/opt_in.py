"""`enable`, which does from Python what `HIXL_NPU=1` does when Python starts."""

import os
import sys

from _hixl_autoload.npu import install, load_device
from hixl.base.settings import Settings


def enable() -> None:
    """Make the stand-ins for Ascend's modules, such as `torch_npu`, importable. Idempotent.

    A module that is really installed is never replaced. This sets `HIXL_NPU`, so it also applies
    to the processes that this one starts. Call it before the first backward pass.

    Raises:
        CompileError: PyTorch is already imported, and the device's extension cannot be compiled.
    """
    if Settings.from_environment().npu == "0":
        os.environ.update(HIXL_NPU="1")
    install()
    if "torch" in sys.modules:
        load_device()
