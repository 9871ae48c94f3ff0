// Runs an operator on NPU tensors with its CPU kernel, and copies no data.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace npu {

// A boxed kernel: it replaces the operator's arguments on the stack with its results.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace npu
