"""The stand-in for `torch_npu`. Importing it adds the device `npu` to PyTorch."""

import torch as torch  # first, because `import torch` may import this package

from collectives.npu.coverage import missing_names
from collectives.npu.torch_npu import npu as npu

__getattr__ = missing_names("torch_npu")
