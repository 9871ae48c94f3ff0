"""Compares NPU tensors with CPU tensors on the samples of PyTorch's own operator database.

Usage: python -m tests.collectives.npu.opinfo STRIDE [OFFSET]. It checks every STRIDE-th operator,
prints each difference, and ends with the number of calls that it has compared.
"""

import itertools
import sys
import warnings

import torch
import torch_npu
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from collectives.npu import NotCoveredError

SAMPLES_PER_OPERATOR = 4
UNINITIALIZED = "empty", "new_empty", "resize"
# Arguments that PyTorch wants on the CPU, by operator and position. The input is at position 0.
ON_THE_CPU = {"tensor_split": 1}


class Copier:
    """Copies tensors to a device with their whole storage, so strides and aliasing are kept."""

    def __init__(self, device):
        self.device, self.storages = device, {}

    def __call__(self, value):
        if isinstance(value, torch.device | str) and str(value) == "cpu":
            return self.device
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        if storage not in self.storages:
            self.storages[storage] = storage.clone().to(device=torch.device(self.device))
        tensor = torch.empty(0, dtype=value.dtype, device=self.device)
        tensor.set_(self.storages[storage], value.storage_offset(), value.shape, value.stride())
        return tensor.requires_grad_(value.requires_grad)


def tensors_in(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def observe(op, variant, sample, device):
    """All that one call shows: its results, its arguments afterwards, aliasing and gradients."""
    given = [sample.input, *sample.args]
    args, kwargs = tree_map(Copier(device), (given, sample.kwargs))
    if (position := ON_THE_CPU.get(op.name)) is not None:
        args[position] = given[position]
    inputs = tensors_in((args, kwargs))
    torch.manual_seed(0)
    if variant == "plain":
        result = op.op(*args, **kwargs)
    elif variant == "in place":
        with torch.no_grad():
            result = op.inplace_variant(*args, **kwargs)
    else:
        with torch.no_grad():
            out = tree_map(lambda each: each.new_empty(0), op.op(*args, **kwargs))
            op.op(*args, **kwargs, out=out if isinstance(out, torch.Tensor) else tuple(out))
        result = out

    results = tensors_in(result)
    if any(each.layout != torch.strided for each in results):
        return None
    aliasing = [
        (a is b, a.untyped_storage() is b.untyped_storage()) for a in results for b in inputs
    ]
    gradients = []
    if losses := [each.abs().sum() for each in results if each.requires_grad]:
        leaves = [each for each in inputs if each.requires_grad]
        gradients = torch.autograd.grad(losses, leaves, allow_unused=True)
    return {
        "results": [] if op.name.startswith(UNINITIALIZED) else tree_leaves(result),
        "shapes": [[*each.shape] for each in results],
        "inputs": [] if op.name.startswith(UNINITIALIZED) else inputs,
        "aliasing": aliasing,
        "gradients": list(gradients),
        "on the device": [each.device.type == device for each in results],
    }


def compare(op, variant, sample):
    """Whether the call was compared: the CPU may refuse it, or it may need a sparse tensor."""
    try:
        expected = observe(op, variant, sample, "cpu")
    except Exception:
        return False
    if expected is None:
        return False
    actual = observe(op, variant, sample, "npu")
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)
    return True


def main(stride, offset=0):
    warnings.simplefilter("ignore")
    num_compared = 0
    for op in op_db[offset::stride]:
        variants = ["plain", *["in place"] * bool(op.inplace_variant), *["out"] * op.supports_out]
        dtypes = op.supported_dtypes("cpu")
        for dtype in [x for x in (torch.float32, torch.complex64, torch.int64) if x in dtypes][:2]:
            has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            samples = op.sample_inputs("cpu", dtype, requires_grad=has_gradient)
            for sample in itertools.islice(samples, SAMPLES_PER_OPERATOR):
                for variant in variants:
                    try:
                        num_compared += compare(op, variant, sample)
                    except NotCoveredError:
                        pass
                    except Exception as error:
                        print(op.full_name, dtype, variant, repr(error)[:300], flush=True)
    print(num_compared)


if __name__ == "__main__":
    assert torch_npu.npu.is_available()
    main(*map(int, sys.argv[1:]))
