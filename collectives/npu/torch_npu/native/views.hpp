// Tensors that show the same memory under another device's name.
#pragma once

#include <ATen/core/Tensor.h>

namespace npu {

// A storage on the memory of `storage`, labelled with `device`. It keeps that memory allocated.
c10::Storage relabel(const c10::Storage& storage, c10::Device device);

// A tensor on `storage`, with the dtype and the layout of `model`, and without autograd history.
at::Tensor tensor_like(const at::Tensor& model, c10::Storage storage);

}  // namespace npu
