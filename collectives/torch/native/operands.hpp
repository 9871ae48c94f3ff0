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

  bool is_used() const { return dtype_ != at::ScalarType::Undefined; }
  at::ScalarType dtype() const { return dtype_; }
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
  // A tensor as it was at the call. The program may give it another storage or shape afterwards.
  struct Part {
    c10::Storage storage;
    std::byte* data;
    size_t nbytes;
    std::vector<int64_t> sizes, strides;  // empty if it is contiguous
  };

  void copy(bool is_in) const;

  c10::SmallVector<Part, 1> parts_;  // without the empty tensors
  at::ScalarType dtype_ = at::ScalarType::Undefined;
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
