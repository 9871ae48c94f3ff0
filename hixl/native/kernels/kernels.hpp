// Reductions and copies. They use the widest vector instructions that this processor has, which are
// detected at run time.
#pragma once

#include <cstddef>
#include <cstring>
#include <string_view>
#include <vector>

namespace hixl {

// clang-format off
enum class Type {
  boolean, int8, int16, int32, int64, uint8, uint16, uint32, uint64,
  bfloat16, float16, float32, float64, longdouble,
};
// clang-format on

enum class Op { sum, prod, min, max, avg, band, bor, bxor };

// A reduction over several servers has two stages. Between them lie partial results, which keep
// the accumulator's type, so that rounding and averaging happen once.
enum class Stage { whole, to_partial, from_partials };

// Combines `count` elements of each source, first to last. `target` may be one of the sources.
using ReduceFn = void(std::byte* target, const std::byte* const* sources, size_t num_sources,
                      size_t count, size_t num_ranks);

// A user-defined reduction.
struct Reducer {
  virtual void reduce(std::byte* target, const std::byte* const* sources, size_t num_sources,
                      size_t count) const = 0;
  virtual ~Reducer() = default;
};

struct Kernel {
  ReduceFn* reduce = nullptr;  // null where the operation has no meaning for the type
  size_t source_itemsize = 1;
  size_t target_itemsize = 1;
  const Reducer* custom = nullptr;

  bool reduces() const { return reduce || custom; }
  void operator()(std::byte* target, const std::vector<const std::byte*>& sources, size_t count,
                  size_t num_ranks) const {
    if (custom) return custom->reduce(target, sources.data(), sources.size(), count);
    reduce(target, sources.data(), sources.size(), count, num_ranks);
  }
};

// Sums weight times row in float32, from the first row to the last. With no rows, writes zeros.
// `rows` must hold `2 * num_rows` pointers. The second half is only prefetched: it should be the
// rows of the next call, but any addresses will do.
using WeightedSumFn = void(std::byte* target, const std::byte* const* rows, const float* weights,
                           size_t num_rows, size_t count);
// Writes one byte for each value, and returns the scale. If any value is not finite, it writes
// zeros and returns NaN.
using QuantizeFn = float(std::byte* target, const std::byte* values, size_t count);

struct RowKernels {
  size_t itemsize;
  WeightedSumFn* weighted_sum;  // null for a type that tokens cannot have
  QuantizeFn *to_int8, *to_fp8;
};

using CastFn = void(std::byte* target, const std::byte* source, size_t count);

struct Kernels {
  const char* name;
  Kernel (*find)(Type, Op, Stage);
  RowKernels (*find_for_rows)(Type);
  CastFn* (*find_cast)(Type target, Type source);  // null for other types than casts.hpp has
  void (*copy)(std::byte* target, const std::byte* source, size_t nbytes);
  // A copy that may bypass the cache, for a target too large to stay there. Call `end_streams`
  // after it.
  void (*stream)(std::byte* target, const std::byte* source, size_t nbytes);
  // Like `stream`, and also prefetches `nbytes` at `later`. It never dereferences `later`.
  void (*stream_and_fetch)(std::byte* target, const std::byte* source, size_t nbytes,
                           const std::byte* later);
};

// Orders the stores of `stream` before later stores. A release store alone does not.
inline void end_streams() {
#if defined(__x86_64__)
  __builtin_ia32_sfence();
#endif
}

// True on Skylake server cores. They prefetch too little by themselves, and non-temporal stores are
// no faster there than ordinary ones. Explicit prefetching makes collectives of 4 MiB and more a
// quarter faster on them.
extern const bool kNeedsExplicitPrefetch;

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

// The instruction sets that this processor can run, fastest first. All give the same results.
const std::vector<const Kernels*>& usable_kernels();
inline const Kernels& fastest_kernels() { return *usable_kernels()[0]; }

// The two ranges must not overlap. Either pointer may be null if `nbytes` is 0.
inline void copy_bytes(std::byte* target, const std::byte* source, size_t nbytes,
                       bool past_cache = false) {
  if (nbytes < 2048) {
    if (nbytes != 0) std::memcpy(target, source, nbytes);
  } else if (past_cache) {
    fastest_kernels().stream(target, source, nbytes);
    end_streams();
  } else {
    fastest_kernels().copy(target, source, nbytes);
  }
}

// Returns the usable instruction set with this name, or the fastest one for an empty name.
const Kernels& kernels_named(std::string_view name);

}  // namespace hixl
