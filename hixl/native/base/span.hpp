// A range of bytes in this process, and the kind of memory that holds it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hixl {

// The location of bytes that a process *lends*, so that a local peer can read them in place. It is
// an offset into a device segment or, if `segment` is 0, an address in the owner's ordinary memory.
struct Loan {
  uint64_t segment = 0;
  uint64_t offset = 0;
};

struct Span {
  std::byte* data = nullptr;
  size_t nbytes = 0;
  Loan device = {};  // the location of `data`, if it is in device memory

  bool is_on_device() const { return device.segment != 0; }
  Loan loan_at(const std::byte* part) const {
    if (is_on_device()) return {device.segment, device.offset + (part - data)};
    return {0, reinterpret_cast<uintptr_t>(part)};
  }
};

constexpr size_t round_up(size_t number, size_t unit) { return (number + unit - 1) / unit * unit; }

}  // namespace hixl
