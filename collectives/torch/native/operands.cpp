#include "operands.hpp"

#include <ATen/ops/from_blob.h>

namespace hixl_torch {
namespace {

// The simulated NPU's tensors, of the device type PrivateUse1, are in host memory too.
void check_tensor(const at::Tensor& tensor, bool is_written) {
  if (tensor.layout() != at::kStrided) {
    throw_usage_error(c10::str("only dense tensors can be sent, and this is ", tensor.layout()));
  }
  if (!tensor.is_cpu() && !tensor.is_privateuseone()) {
    throw_usage_error("this tensor is not in this host's memory, but on " + tensor.device().str());
  }
  if (tensor.is_conj() || tensor.is_neg()) {
    throw_usage_error(
        "this tensor's sign is yet to be applied; call resolve_conj() and resolve_neg()");
  }
  size_t end = tensor.storage_offset() + 1;
  for (int axis = 0; axis < tensor.dim() && tensor.numel() != 0; ++axis) {
    end += (tensor.size(axis) - 1) * tensor.stride(axis);
    if (is_written && tensor.stride(axis) == 0 && tensor.size(axis) > 1) {
      throw_usage_error("the output tensor is expanded: its elements share memory");
    }
  }
  if (tensor.numel() != 0 && (!tensor.has_storage() || !tensor.storage().data() ||
                              tensor.storage().nbytes() < end * tensor.itemsize())) {
    throw_usage_error("this tensor's storage has been freed, or it only wraps others");
  }
}

std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
}

}  // namespace

Operand::Operand(Tensors tensors, bool is_written) {
  if (!tensors.empty()) dtype_ = tensors[0].scalar_type();
  for (const at::Tensor& tensor : tensors) {
    check_tensor(tensor, is_written);
    if (tensor.scalar_type() != dtype()) {
      throw_usage_error(
          c10::str("one list has tensors of ", dtype(), " and of ", tensor.scalar_type()));
    }
    counts.push_back(tensor.numel());
    if (tensor.numel() == 0) continue;
    if (is_written) tensor.mutable_data_ptr();  // ends a copy-on-write
    if (count == 0) data_ = bytes_of(tensor);
    is_contiguous_ &= tensor.is_contiguous() && bytes_of(tensor) == data_ + nbytes();
    count += tensor.numel();
    Part& part = parts_.emplace_back(Part{tensor.storage(), bytes_of(tensor), tensor.nbytes()});
    if (tensor.is_contiguous()) continue;
    part.sizes = tensor.sizes().vec(), part.strides = tensor.strides().vec();
  }
}

// The new views are plain CPU tensors, whatever the device and the autograd state of the originals.
// No `TorchDispatchMode` may see them: it needs the GIL, whose holder may be waiting for this copy.
void Operand::copy(bool is_in) const {
  const c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
  std::byte* next = data_;
  for (const Part& part : parts_) {
    std::byte *const own = part.data, *const copied = next;
    next += part.nbytes;
    if (part.sizes.empty()) {
      std::memcpy(is_in ? copied : own, is_in ? own : copied, part.nbytes);
      continue;
    }
    const auto options = at::TensorOptions(at::kCPU).dtype(dtype());
    const at::Tensor strided = at::from_blob(own, part.sizes, part.strides, options);
    const at::Tensor dense = at::from_blob(copied, part.sizes, options);
    is_in ? dense.copy_(strided) : strided.copy_(dense);
  }
}

void Operand::scale_copy(double factor) const {
  const c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
  const auto options = at::TensorOptions(at::kCPU).dtype(dtype());
  const at::Tensor values = at::from_blob(data_, {int64_t(count)}, options);
  at::isIntegralType(dtype(), true) ? values.copy_(values.to(at::kDouble).mul_(factor))
                                    : values.mul_(factor);
}

Operands::~Operands() {
  group->give_back(std::move(input_copy)), group->give_back(std::move(output_copy));
}

void Operands::hand_over(std::unique_ptr<Operands> operands, HixlRequest& request) {
  const auto use_copy = [&](Operand& operand, Group::Block& block) {
    block = operands->group->take_block(operand.nbytes());
    operand.use_copy_at(block.bytes.get());
  };
  Operand &input = operands->input, &output = operands->output;
  if (input.needs_copy() || operands->factor) use_copy(input, operands->input_copy);
  if (output.needs_copy()) use_copy(output, operands->output_copy);
  request.input = input.array(), request.output = output.array();
  request.owner = {
      .context = operands.release(),
      .fill_input =
          [](void* context) {
            const Operands& self = *static_cast<Operands*>(context);
            if (self.input.needs_copy()) self.input.copy_in();
            if (self.factor) self.input.scale_copy(*self.factor);
          },
      .take_output =
          [](void* context) {
            const Operands& self = *static_cast<Operands*>(context);
            if (self.output.needs_copy()) self.output.copy_out();
          },
      .release = [](void* context) { delete static_cast<Operands*>(context); },
  };
}

}  // namespace hixl_torch
