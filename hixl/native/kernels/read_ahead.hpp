// Prefetches cache lines that the processor would fetch too late. Nothing here dereferences a
// pointer. The functions are static so that each instruction set compiles its own copy.
#pragma once

#include <cstddef>

namespace hixl {

constexpr size_t kLine = 64, kAheadBytes = 2048;  // measured with `hixl bench`

template <bool to_write>
static inline void prefetch(const std::byte* data, size_t nbytes) {
  for (size_t line = 0; line < nbytes; line += kLine) __builtin_prefetch(data + line, to_write);
}

// Prefetches the bytes a little after [at, at + nbytes) of `row`, and continues into `next` at the
// row's end. Rows are scattered, so the processor cannot predict where the next one begins.
static inline void read_ahead(const std::byte* row, const std::byte* next, size_t row_bytes,
                              size_t at, size_t nbytes) {
  at += row_bytes < kAheadBytes ? row_bytes : kAheadBytes;
  const std::byte* const ahead = at < row_bytes ? row + at : next + (at - row_bytes);
  for (size_t line = 0; line < nbytes; line += kLine) __builtin_prefetch(ahead + line, 0, 2);
}

}  // namespace hixl
