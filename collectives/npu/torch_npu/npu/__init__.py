"""`torch.npu`, which is also `torch_npu.npu`."""

from collectives.npu.coverage import missing_names

__getattr__ = missing_names("torch.npu")
