// The table that chooses how an operation runs, by its size. `collectives/runtime/tuning.py` fills
// it.
#pragma once

#include <array>
#include <bit>

#include "base/span.hpp"

namespace hixl {

// clang-format off
enum class Operation : uint8_t {
  all_reduce, reduce, broadcast, all_gather, gather, scatter, reduce_scatter, all_to_all, send,
};
// clang-format on
constexpr size_t kNumOperations = size_t(Operation::send) + 1;

enum class Algorithm : uint8_t {
  bandwidth,  // the fewest bytes
  latency,    // the fewest rounds and messages
};

struct Choice {
  Algorithm algorithm = Algorithm::bandwidth;
  // Whether local peers read arrays in this kind of memory in place, which saves one copy.
  bool lends_device = false, lends_ordinary = false;
  // Whether a copy into shared memory bypasses the cache. Otherwise, between cores that share no
  // cache, each cache line moves twice (for the write and for the read), which is up to four times
  // as slow.
  bool past_cache = false;

  bool lends(const Span& span) const { return span.is_on_device() ? lends_device : lends_ordinary; }
};

struct Table {
  // Size class n holds more than 2^(n-1) bytes, and up to 2^n. The last has no upper limit.
  static constexpr size_t kNumSizeClasses = 32;

  static size_t size_class(size_t nbytes) {
    return std::min<size_t>(std::bit_width(nbytes - (nbytes > 0)), kNumSizeClasses - 1);
  }
  Choice choose(Operation operation, size_t nbytes) const {
    return choices[size_t(operation)][size_class(nbytes)];
  }

  std::array<std::array<Choice, kNumSizeClasses>, kNumOperations> choices = {};
};

}  // namespace hixl
