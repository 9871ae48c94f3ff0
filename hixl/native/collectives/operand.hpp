// The arrays that a call reads and writes. Everything here needs the GIL.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/span.hpp"
#include "base/view.hpp"

namespace hixl {

using Shape = std::span<const intptr_t>;

class Operand {
 public:
  Operand() = default;  // none

  // Both take whatever `hixl.base.arrays.as_array` does, and raise `UsageError`.
  static Operand readable(nb::handle value);
  static Operand writable(nb::handle value);
  // A new array. With `memory`, it views that.
  static Operand make(nb::handle dtype, Shape shape, std::shared_ptr<std::byte[]> memory = {});
  // This array as a tensor, if `model` is one.
  nb::object like(nb::handle model) const;

  explicit operator bool() const { return array_.is_valid(); }
  nb::handle array() const { return array_; }
  nb::handle dtype() const { return dtype_; }
  bool has_dtype_of(const Operand& other) const;
  Shape shape() const;
  size_t size() const { return size_; }
  size_t itemsize() const { return itemsize_; }

  // An array that is not C-contiguous is *staged*: a temporary one stands in for it.
  bool needs_staging() const { return !is_contiguous_; }
  void stage(bool copies_in);
  void unstage() const;  // copies out
  // Of a contiguous or a staged array.
  Span span() const;

 private:
  explicit Operand(nb::object array);

  nb::object array_, staged_;
  nb::handle dtype_;
  std::byte* data_ = nullptr;
  size_t size_ = 0, itemsize_ = 0;
  bool is_contiguous_ = true;
};

// An array's int64 values, if it is a plain row of them.
std::optional<std::span<const int64_t>> as_int64_row(nb::handle value);

}  // namespace hixl
