// Asking for cache lines that the processor would fetch too late. Nothing here dereferences a
// pointer. The functions are static because each instruction set compiles its own.
#pragma once

#include <cstddef>

namespace hixl {

constexpr size_t kLine = 64, kAheadBytes = 2048;  // measured with `hixl bench`

template <bool to_write>
static inline void ask_for(const std::byte* data, size_t nbytes) {
  for (size_t line = 0; line < nbytes; line += kLine) __builtin_prefetch(data + line, to_write);
}

// Rows lie scattered, and the processor cannot guess where the next one begins. Asks for what
// comes a little after bytes [at, at + nbytes) of `row`, going on into `next`.
static inline void read_ahead(const std::byte* row, const std::byte* next, size_t row_bytes,
                              size_t at, size_t nbytes) {
  at += row_bytes < kAheadBytes ? row_bytes : kAheadBytes;
  const std::byte* const ahead = at < row_bytes ? row + at : next + (at - row_bytes);
  for (size_t line = 0; line < nbytes; line += kLine) __builtin_prefetch(ahead + line, 0, 2);
}

}  // namespace hixl
