"""Assumptions about DLPack producers, and about PyTorch's tensors."""

import numpy as np
import pytest

import hixl
from hixl.base.arrays import as_array, to_tensor


def test_a_producer_may_not_export_a_copy():
    class Copying:
        def __dlpack__(self, *, copy=None, **options):
            if copy is False:
                raise BufferError("it would take a copy")
            return np.ones(3).__dlpack__(**options)

    with pytest.raises(hixl.UsageError, match="would take a copy"):
        as_array(Copying())


def test_a_producer_without_dlpack_versions_is_read_but_never_written():
    class Old:
        def __dlpack__(self, stream=None):
            return np.arange(3).__dlpack__()

    array = as_array(Old())
    assert array.tolist() == [0, 1, 2] and not array.flags.writeable


@pytest.mark.parametrize("kind", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_each_float8_of_pytorch_converts_both_ways(kind):
    import torch

    tensor = torch.tensor([0.5, 1, 4]).to(getattr(torch, f"float8_{kind}"))
    array = as_array(tensor)
    assert array.astype("f4").tolist() == [0.5, 1, 4]
    assert (to_tensor(array).dtype, to_tensor(array).data_ptr()) == (
        tensor.dtype,
        tensor.data_ptr(),
    )


def test_a_tensor_whose_memory_does_not_hold_its_values_is_refused():
    import torch

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    freed = torch.ones(4)
    tail = freed[2:]
    freed.untyped_storage().resize_(0)  # as FSDP does between uses
    conjugate = torch.tensor([1 + 2j]).conj()
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (4,))
    for tensor in (freed, tail, conjugate, conjugate.imag, wrapper):
        with pytest.raises(hixl.UsageError, match=r"freed|sign"):
            as_array(tensor)
    assert as_array(freed[:0]).shape == (0,)


def test_the_result_of_a_functional_collective_is_unwrapped():
    import torch
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    assert as_array(AsyncCollectiveTensor(torch.arange(3))).tolist() == [0, 1, 2]
