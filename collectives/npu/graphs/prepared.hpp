// Elementwise operators whose preparation is done once, at the capture. On small tensors, checking
// the arguments and planning the loop takes PyTorch several times as long as the loop itself.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/ops/add_native.h>
#include <ATen/ops/div_native.h>
#include <ATen/ops/exp_native.h>
#include <ATen/ops/mul_native.h>
#include <ATen/ops/neg_native.h>
#include <ATen/ops/pow_native.h>
#include <ATen/ops/rsqrt_native.h>
#include <ATen/ops/sigmoid_native.h>
#include <ATen/ops/silu_native.h>
#include <ATen/ops/sqrt_native.h>
#include <ATen/ops/sub_native.h>
#include <ATen/ops/tanh_native.h>

#include <functional>

namespace graphs {

using Prepared = std::function<void()>;  // empty if the call cannot be prepared

// `Kernel` is one of PyTorch's structured kernels: `meta` plans the loop, and `impl` runs it.
template <class Kernel, class... Arguments>
Prepared plan(const at::Tensor& out, Arguments... arguments) {
  struct Bound final : Kernel {
    const at::Tensor& maybe_get_output(int64_t) override { return out; }
    at::Tensor out;
  };
  const auto kernel = std::make_shared<Bound>();
  kernel->out = out;
  kernel->meta(arguments...);
  // For 16-bit floats, a kernel takes a scalar operand out of its plan, so it can run only once.
  for (int operand = 1; operand < kernel->ntensors(); ++operand) {
    if (at::isReducedFloatingType(out.scalar_type()) && kernel->is_scalar(operand)) return {};
  }
  return [=] { kernel->impl(arguments..., kernel->out); };
}

// `name` is an overload whose last argument is `out`, and `arguments` are on the CPU.
inline Prepared prepare(const std::string& name, std::vector<c10::IValue> arguments) {
  if (arguments.empty() || !arguments.back().isTensor()) return {};
  const at::Tensor out = arguments.back().toTensor();
  if (!out.defined() || !out.is_floating_point()) return {};
  // A plan holds a converted copy of an operand with another dtype, which is right only for a
  // constant. It ignores the flags that stand for a negation.
  for (c10::IValue& each : arguments) {
    if (!each.isTensor()) continue;
    const at::Tensor tensor = each.toTensor();
    if (!tensor.defined() || tensor.is_neg()) return {};
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number() && !tensor.is_complex()) {
      each = tensor.to(out.scalar_type());
    } else if (tensor.dtype() != out.dtype()) {
      return {};
    }
  }

  using namespace at::native;
  const auto tensor = [&](size_t index) { return arguments[index].toTensor(); };
  const auto scalar = [&](size_t index) { return arguments[index].toScalar(); };
  if (name == "aten::add.out")
    return plan<structured_ufunc_add_CPU>(out, tensor(0), tensor(1), scalar(2));
  if (name == "aten::sub.out")
    return plan<structured_sub_out>(out, tensor(0), tensor(1), scalar(2));
  if (name == "aten::mul.out") return plan<structured_mul_out>(out, tensor(0), tensor(1));
  if (name == "aten::div.out") return plan<structured_div_out>(out, tensor(0), tensor(1));
  if (name == "aten::pow.Tensor_Scalar_out") {
    return plan<structured_pow_Tensor_Scalar_out>(out, tensor(0), scalar(1));
  }
  if (name == "aten::exp.out") return plan<structured_exp_out>(out, tensor(0));
  if (name == "aten::neg.out") return plan<structured_neg_out>(out, tensor(0));
  if (name == "aten::rsqrt.out") return plan<structured_rsqrt_out>(out, tensor(0));
  if (name == "aten::sigmoid.out") return plan<structured_sigmoid_out>(out, tensor(0));
  if (name == "aten::silu.out") return plan<structured_silu_out>(out, tensor(0));
  if (name == "aten::sqrt.out") return plan<structured_sqrt_out>(out, tensor(0));
  if (name == "aten::tanh.out") return plan<structured_tanh_out>(out, tensor(0));
  return {};
}

}  // namespace graphs
