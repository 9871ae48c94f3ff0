// Presents tensors to the core as contiguous arrays.
#pragma once

#include "group.hpp"

namespace hixl_torch {

// One tensor, or a list that counts as its tensors' concatenation. The core uses the tensors' own
// memory if it has that layout, and otherwise a copy.
class Operand {
 public:
  Operand() = default;
  Operand(Tensors tensors, bool is_written);  // throws if the core cannot use them

  bool is_used() const { return !tensors_.empty(); }
  at::ScalarType dtype() const { return tensors_[0].scalar_type(); }
  HixlArray array() const { return {is_used(), data_, count, counts.data()}; }

  bool needs_copy() const { return is_used() && !is_contiguous_; }
  void use_copy_at(std::byte* data) { data_ = data, is_contiguous_ = false; }
  size_t nbytes() const { return count * c10::elementSize(dtype()); }
  void copy_in() const { copy(true); }
  void copy_out() const { copy(false); }
  void scale_copy(double factor) const;

  size_t count = 0;
  c10::SmallVector<size_t, 8> counts;  // of each tensor

 private:
  void copy(bool is_in) const;

  c10::SmallVector<at::Tensor, 1> tensors_;
  std::byte* data_ = nullptr;
  bool is_contiguous_ = true;
};

// The operands of one call of the core, which owns this object until the call has ended.
struct Operands {
  ~Operands();

  // Allocates the copies, and describes the arrays in `request`, which then owns `operands`.
  static void hand_over(std::unique_ptr<Operands> operands, HixlRequest& request);

  const std::shared_ptr<Group> group;
  Operand input, output;
  std::optional<double> factor;  // multiplies the input
  Group::Block input_copy, output_copy;
};

}  // namespace hixl_torch
