#include "operators.hpp"

#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/native_dropout_native.h>
#include <ATen/ops/view_native.h>

#include <algorithm>
#include <ranges>

#include "cpu_call.hpp"
#include "host.hpp"

namespace npu {
namespace {

using Key = c10::DispatchKey;

// The dispatcher prefers an operator's generic (composite) kernel to a device's fallback, even if
// the CPU has a faster kernel of its own.
bool hides_cpu_kernel(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(Key::CPU) &&
         (op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
          op.hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional) ||
          op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd));
}

// Without this, attention on an unknown device takes the slow path that stores all scores.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                         std::optional<double> scale, bool enable_gqa) {
  return at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, is_causal, scale,
                                           enable_gqa);
}

// Without instructions for float16, a CPU multiplies such matrices up to 25 times as slowly as in
// float32. A card accumulates in float32 too. A few rows are not worth converting a whole weight.
void run_in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  constexpr int64_t kFewRows = 4;
  const size_t first = stack->size() - op.schema().arguments().size();
  auto tensors = [&] {
    return *stack | std::views::drop(first) | std::views::filter([](const c10::IValue& value) {
      return value.isTensor() && value.toTensor().defined();
    });
  };
  auto is_worth_it = [](const c10::IValue& value) {
    const at::Tensor& tensor = value.toTensor();
    return tensor.scalar_type() == at::kHalf && (tensor.dim() != 2 || tensor.size(0) > kFewRows);
  };
  if (!std::ranges::all_of(tensors(), is_worth_it)) return run_on_cpu(op, stack);
  for (c10::IValue& value : tensors()) value = value.toTensor().to(at::kFloat);
  run_on_cpu(op, stack);
  for (c10::IValue& value : tensors()) value = value.toTensor().to(at::kHalf);
}

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack*) {
  host::refuse(op.schema().name() + " on a sparse, quantized or nested tensor");
}

// Memory can be reused at once, since no operator is still running on any stream.
void record_stream(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, 2);
}

}  // namespace

void register_operators(const std::vector<std::string>& composites,
                        const std::vector<std::string>& widened) {
  new_library("_", Key::PrivateUse1).fallback(boxed<run_on_cpu>());
  for (Key key : {Key::SparsePrivateUse1, Key::SparseCsrPrivateUse1, Key::QuantizedPrivateUse1,
                  Key::NestedTensorPrivateUse1}) {
    new_library("_", key).fallback(boxed<refuse_layout>());
  }

  // These CPU kernels work on the tensors of any device.
  torch::Library& aten = new_library("aten", Key::PrivateUse1);
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  // It has no argument for a generator, so on twins it would use the CPU's.
  aten.impl("native_dropout", TORCH_FN(at::native::native_dropout_cpu));
  aten.impl("record_stream", boxed<record_stream>());
  for (const std::string& name : widened) aten.impl(name.c_str(), boxed<run_in_float32>());
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    auto is_named = [&](const std::string& prefix) { return name.name.starts_with(prefix); };
    if (hides_cpu_kernel(*op) || (op->hasKernelForDispatchKey(Key::CompositeExplicitAutograd) &&
                                  std::ranges::any_of(composites, is_named))) {
      if (op->hasKernelForDispatchKey(Key::PrivateUse1)) continue;
      aten.impl(c10::toString(name).c_str(), boxed<run_on_cpu>());
    }
  }
}

}  // namespace npu
