// Bytes of this process, and what kind of memory they lie in.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hixl {

// Where bytes lie, in terms that another process of the host can use: an offset into a device
// segment, or with segment 0, an address in the owner's ordinary memory.
struct Loan {
  uint64_t segment = 0;
  uint64_t offset = 0;
};

struct Span {
  std::byte* data = nullptr;
  size_t nbytes = 0;
  Loan device = {};  // of `data`, if that is device memory

  bool is_on_device() const { return device.segment != 0; }
  Loan loan_at(const std::byte* part) const {
    if (is_on_device()) return {device.segment, device.offset + (part - data)};
    return {0, reinterpret_cast<uintptr_t>(part)};
  }
};

constexpr size_t round_up(size_t number, size_t unit) { return (number + unit - 1) / unit * unit; }

}  // namespace hixl
