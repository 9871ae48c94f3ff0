"""`torch_npu.distributed`: the backend `hccl`."""
