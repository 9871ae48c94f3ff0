// Autocast for NPU tensors. ../dispatch.py lists the operators.
#include <algorithm>

#include "device.hpp"
#include "operators.hpp"

// From <ATen/autocast_mode.h>, which includes every operator and would double the time to compile.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace npu {
namespace {

constexpr auto kAutocast = c10::DispatchKey::AutocastPrivateUse1;

enum class Precision { kLower, kFull, kWidest };

template <Precision precision>
void cast_and_run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(kAutocast);
  auto first = stack->end() - op.schema().arguments().size();
  auto is_float32 = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().is_privateuseone() &&
           value.toTensor().scalar_type() == at::kFloat;
  };
  bool is_full = precision == Precision::kFull ||
                 (precision == Precision::kWidest && std::any_of(first, stack->end(), is_float32));
  at::ScalarType dtype = is_full ? at::kFloat : at::autocast::get_autocast_dtype(kNpu);

  for (auto value = first; value != stack->end(); ++value) {
    if (value->isTensor()) {
      *value = at::autocast::cached_cast(dtype, value->toTensor(), kNpu);
    } else if (value->isTensorList()) {
      std::vector<at::Tensor> tensors = value->toTensorVector();
      for (at::Tensor& tensor : tensors) tensor = at::autocast::cached_cast(dtype, tensor, kNpu);
      *value = std::move(tensors);
    }
  }
  op.callBoxed(stack);
}

}  // namespace

void register_autocast(const std::vector<std::string>& lower, const std::vector<std::string>& full,
                       const std::vector<std::string>& widest) {
  new_library("_", kAutocast).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = new_library("aten", kAutocast);
  for (const auto& name : lower) aten.impl(name.c_str(), boxed<cast_and_run<Precision::kLower>>());
  for (const auto& name : full) aten.impl(name.c_str(), boxed<cast_and_run<Precision::kFull>>());
  for (const auto& name : widest)
    aten.impl(name.c_str(), boxed<cast_and_run<Precision::kWidest>>());
}

}  // namespace npu
