"""The operators that do not simply run their CPU kernel, and the lists for autocast."""

from typing import Any

import torch
from torch import Tensor

from collectives.npu.torch_npu.runtime import native

# The composite operators that run on the CPU as a whole, by the start of their names. They choose a
# kernel by the device. `_foreach_` does not, but an optimizer's step is faster that way.
_WHOLE = "_convolution", "_foreach_", "conj_physical_", "convolution", "copy_", "mode"
_MATRIX_PRODUCTS = "addmm", "baddbmm", "bmm", "convolution", "convolution_backward", "mm"

# Autocast treats the operators as it does on a GPU. See PyTorch's "Autocast Op Reference".
_LOWER_PRECISION = """
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell
    linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
"""
_FLOAT32 = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    cumprod cumsum dist erfinv exp expm1 frobenius_norm.dim group_norm hinge_embedding_loss
    huber_loss kl_div l1_loss layer_norm linalg_matrix_norm linalg_matrix_norm.str_ord
    linalg_vector_norm log log10 log1p log2 log_softmax.int logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm.Scalar
    norm.ScalarOpt_dim nuclear_norm nuclear_norm.dim pdist poisson_nll_loss pow.Scalar
    pow.Tensor_Scalar pow.Tensor_Tensor prod prod.dim_int reciprocal renorm rms_norm rsqrt sinh
    smooth_l1_loss soft_margin_loss softmax.int softplus sum sum.dim_IntList tan triplet_margin_loss
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""

_library = torch.library.Library("aten", "IMPL")


def register_kernels() -> None:
    has_float16 = getattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", lambda: False)()
    widened = () if has_float16 else _MATRIX_PRODUCTS
    native.register_operators([f"aten::{name}" for name in _WHOLE], widened)
    native.register_autocast(_LOWER_PRECISION.split(), _FLOAT32.split(), _WIDEST.split())
    _library.impl("binary_cross_entropy", _refuse_to_autocast, "AutocastPrivateUse1")
    for key in "PrivateUse1", "AutogradPrivateUse1":
        _library.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)
        # PyTorch calls these on every accelerator, and has no CPU kernels for them.
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    # TransformerEncoder asks this before it packs its input into a nested tensor.
    _library.impl("_nested_tensor_from_mask_left_aligned", lambda *_: False, "PrivateUse1")


def _can_swap_data(*tensors: Tensor) -> bool:
    """If this were false, `module.npu()` would replace the parameters, and untie shared ones."""
    return all(
        each.device.type in ("cpu", "npu")
        and each.layout is torch.strided
        and not each.is_quantized
        for each in tensors
    )


def _refuse_to_autocast(*_: Any) -> None:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast; "
        "use binary_cross_entropy_with_logits or BCEWithLogitsLoss"
    )


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(from_input, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, dim=1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), hidden.new_empty(0)
