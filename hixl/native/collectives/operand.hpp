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
  Operand() = default;  // no array

  // Both accept whatever `hixl.base.arrays.as_array` accepts, and raise `UsageError` otherwise.
  static Operand readable(nb::handle value);
  static Operand writable(nb::handle value);
  // Makes a new array. If `memory` is given, the array is a view of it.
  static Operand make(nb::handle dtype, Shape shape, std::shared_ptr<std::byte[]> memory = {});
  // Returns this array, as a tensor if `model` is a tensor.
  nb::object like(nb::handle model) const;

  explicit operator bool() const { return array_.is_valid(); }
  nb::handle array() const { return array_; }
  nb::handle dtype() const { return dtype_; }
  bool has_dtype_of(const Operand& other) const;
  Shape shape() const;
  size_t size() const { return size_; }
  size_t itemsize() const { return itemsize_; }

  // An array that is not C-contiguous is *staged*: the call uses a temporary contiguous copy.
  bool needs_staging() const { return !is_contiguous_; }
  void stage(bool copies_in);
  void unstage() const;  // copies the temporary array back
  // The array must be contiguous or staged.
  Span span() const;

 private:
  explicit Operand(nb::object array);

  nb::object array_, staged_;
  nb::handle dtype_;
  std::byte* data_ = nullptr;
  size_t size_ = 0, itemsize_ = 0;
  bool is_contiguous_ = true;
};

// Returns the values of a contiguous, one-dimensional NumPy array of int64, and nothing otherwise.
std::optional<std::span<const int64_t>> as_int64_row(nb::handle value);

}  // namespace hixl
