// Tells PyTorch's dispatcher which kernel runs each operator on NPU tensors.
#pragma once

#include <torch/library.h>

#include <string>
#include <vector>

namespace npu {

// Never destroyed, because that would remove its kernels.
inline torch::Library& new_library(const char* name, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name, key, __FILE__, __LINE__);
}

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

// Every operator that has a CPU kernel runs that kernel. So does every composite operator whose
// name starts with one of `composites`. The others are decomposed, as on any device.
// The operators in `widened` compute in float32 if their inputs are float16.
void register_operators(const std::vector<std::string>& composites,
                        const std::vector<std::string>& widened);

// Under autocast, the operators with these names cast their inputs to the lower precision, to
// float32, or to the widest dtype among them.
void register_autocast(const std::vector<std::string>& lower, const std::vector<std::string>& full,
                       const std::vector<std::string>& widest);

}  // namespace npu
