// Rows lie scattered, and the processor cannot guess where the next one begins.
#pragma once

#include <cstddef>

namespace hixl {

// Asks for what comes a little after bytes [at, at + nbytes) of `row`, going on into `next`.
// Neither is dereferenced. It is static because each instruction set compiles its own.
static inline void read_ahead(const std::byte* row, const std::byte* next, size_t row_bytes,
                              size_t at, size_t nbytes) {
  constexpr size_t kLine = 64, kDistance = 2048;  // measured with `hixl bench moe`
  at += row_bytes < kDistance ? row_bytes : kDistance;
  const std::byte* const ahead = at < row_bytes ? row + at : next + (at - row_bytes);
  for (size_t line = 0; line < nbytes; line += kLine) __builtin_prefetch(ahead + line, 0, 2);
}

}  // namespace hixl
