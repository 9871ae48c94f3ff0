"""RMS normalization, SwiGLU and rotary embedding. Each computes in float32, and rounds once."""

import torch
from torch import Tensor

from collectives.npu.coverage import not_covered
from collectives.npu.torch_npu.operators.library import (
    composite,
    require,
    require_dtype,
    require_shape,
)

FLOATS = torch.float16, torch.bfloat16, torch.float32


@composite("npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Normalize over the axes of `gamma`. Also returns the reciprocal of the root mean square."""
    require_dtype("input", input, *FLOATS)
    require_shape("gamma", gamma, tuple(input.shape[-gamma.dim() :]))
    values = input.float()
    factor = (values.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (values * factor * gamma).to(input.dtype), factor


@composite("npu_swiglu(Tensor input, int dim=-1) -> Tensor")
def npu_swiglu(input: Tensor, dim: int) -> Tensor:
    require_dtype("input", input, *FLOATS)
    require(input.size(dim) % 2 == 0, f"npu_swiglu halves axis {dim}, but its length is odd")
    gate, value = input.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * value).to(input.dtype)


@composite('npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode="half") -> Tensor')
def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Tensor:
    """`r1` holds the cosines, and `r2` the sines."""
    require_dtype("input", input, *FLOATS)
    require(input.size(-1) % 2 == 0, "npu_rotary_mul needs a last axis of even length")
    values = input.float()
    if rotary_mode == "half":
        first, second = values.chunk(2, -1)
        rotated = torch.cat([-second, first], -1)
    elif rotary_mode == "interleave":
        rotated = torch.stack([-values[..., 1::2], values[..., ::2]], -1).flatten(-2)
    else:
        raise not_covered(f"npu_rotary_mul with rotary_mode={rotary_mode!r}")
    return (values * r1 + rotated * r2).to(input.dtype)
