// The kernels of one instruction set. The build names the result through HIXL_KERNELS.
#include <type_traits>

#include "kernels/casts.hpp"
#include "kernels/formats.hpp"
#include "kernels/kernels.hpp"
#include "kernels/read_ahead.hpp"
#include "kernels/row_kernels.hpp"

namespace hixl {
namespace {

// How many bytes at the start of an array are processed with explicit prefetching. None of a short
// array are, since it is likely to be in the cache.
size_t prefetched_bytes(size_t nbytes) {
  const bool prefetches = kVectorBytes == 64 && kNeedsExplicitPrefetch;
  return prefetches && nbytes >= 4 * kAheadBytes ? nbytes - kAheadBytes : 0;
}

template <Op op, class V>
V combine(V a, V b) {
  if constexpr (op == Op::sum || op == Op::avg) return a + b;
  if constexpr (op == Op::prod) return a * b;
  if constexpr (op == Op::min) return (a < b) | (a != a) ? a : b;  // NaN propagates, as in NumPy
  if constexpr (op == Op::max) return (a > b) | (a != a) ? a : b;
  if constexpr (op == Op::band) return a & b;
  if constexpr (op == Op::bor) return a | b;
  if constexpr (op == Op::bxor) return a ^ b;
}

template <class V>
V divide(V total, size_t divisor) {
  if constexpr (requires { total[0]; }) {
    return total / static_cast<std::remove_reference_t<decltype(total[0])>>(divisor);
  } else {
    return total / static_cast<V>(divisor);
  }
}

template <class In, class Out, Op op, bool averages>
void reduce(std::byte* target, const std::byte* const* sources, size_t num_sources, size_t count,
            size_t num_ranks) {
  const auto fold = [=](auto load) __attribute__((always_inline)) {
    auto total = load(sources[0]);
    for (size_t source = 1; source < num_sources; ++source) {
      const auto next = load(sources[source]);
      for (size_t i = 0; i < kTileDepth; ++i) total.at[i] = combine<op>(total.at[i], next.at[i]);
    }
    if constexpr (averages) {
      for (auto& value : total.at) value = divide(value, num_ranks);
    }
    return total;
  };

  const size_t prefetched = prefetched_bytes(count * In::kItemsize) / In::kItemsize;
  size_t done = 0;
  for (; done + In::kTileCount <= count; done += In::kTileCount) {
    if (done + In::kTileCount <= prefetched) {
      const size_t ahead = done + kAheadBytes / In::kItemsize;
      prefetch<true>(target + ahead * Out::kItemsize, In::kTileCount * Out::kItemsize);
      for (size_t source = 0; source < num_sources; ++source) {
        prefetch<false>(sources[source] + ahead * In::kItemsize, In::kTileCount * In::kItemsize);
      }
    }
    Out::store(target + done * Out::kItemsize,
               fold([=](const std::byte* from) { return In::load(from + done * In::kItemsize); }));
  }
  if (done == count) return;

  // The tail takes the same instructions as the rest, so no result depends on its position.
  std::byte padded[sizeof(In::load(nullptr))] = {};
  Out::store(padded, fold([&](const std::byte* from) {
               std::memcpy(padded, from + done * In::kItemsize, (count - done) * In::kItemsize);
               return In::load(padded);
             }));
  std::memcpy(target + done * Out::kItemsize, padded, (count - done) * Out::kItemsize);
}

template <class In, class Out, Op op, bool averages = op == Op::avg>
constexpr Kernel kKernel = {reduce<In, Out, op, averages>, In::kItemsize, Out::kItemsize};

template <Op op, class Stored, class Partial = Stored, class Whole = Stored>
Kernel staged(Stage stage) {
  if (stage == Stage::to_partial) return kKernel<Stored, Partial, op, false>;
  if (stage == Stage::from_partials) return kKernel<Partial, Stored, op>;
  return kKernel<Whole, Whole, op>;
}

template <class... Formats>
Kernel floating(Op op, Stage stage) {
  switch (op) {
    case Op::sum: return staged<Op::sum, Formats...>(stage);
    case Op::prod: return staged<Op::prod, Formats...>(stage);
    case Op::min: return staged<Op::min, Formats...>(stage);
    case Op::max: return staged<Op::max, Formats...>(stage);
    case Op::avg: return staged<Op::avg, Formats...>(stage);
    default: return {};
  }
}

template <class T>
Kernel integer(Op op, Stage stage) {
  using Wrapping = Vectors<std::make_unsigned_t<T>>;
  using Wide = std::conditional_t<sizeof(T) < 8, int64_t, __int128>;  // an average never overflows
  switch (op) {
    case Op::sum: return staged<Op::sum, Wrapping>(stage);
    case Op::prod: return staged<Op::prod, Wrapping>(stage);
    case Op::min: return staged<Op::min, Vectors<T>>(stage);
    case Op::max: return staged<Op::max, Vectors<T>>(stage);
    case Op::avg: return staged<Op::avg, Scalars<T, Wide>, Scalars<Wide>>(stage);
    case Op::band: return staged<Op::band, Wrapping>(stage);
    case Op::bor: return staged<Op::bor, Wrapping>(stage);
    case Op::bxor: return staged<Op::bxor, Wrapping>(stage);
  }
  return {};
}

Kernel boolean(Op op, Stage stage) {
  if (op == Op::avg) return {};
  return integer<uint8_t>(op == Op::sum ? Op::bor : op, stage);
}

Kernel find(Type type, Op op, Stage stage) {
  switch (type) {
    case Type::boolean: return boolean(op, stage);
    case Type::int8: return integer<int8_t>(op, stage);
    case Type::int16: return integer<int16_t>(op, stage);
    case Type::int32: return integer<int32_t>(op, stage);
    case Type::int64: return integer<int64_t>(op, stage);
    case Type::uint8: return integer<uint8_t>(op, stage);
    case Type::uint16: return integer<uint16_t>(op, stage);
    case Type::uint32: return integer<uint32_t>(op, stage);
    case Type::uint64: return integer<uint64_t>(op, stage);
    case Type::bfloat16: return floating<Bfloat16, Vectors<float>, Bfloat16Pairs>(op, stage);
    case Type::float16: return floating<Float16, Vectors<float>>(op, stage);
    case Type::float32: return floating<Vectors<float>>(op, stage);
    case Type::float64: return floating<Vectors<double>>(op, stage);
    case Type::longdouble: return floating<Scalars<long double>>(op, stage);
  }
  return {};
}

// glibc's memcpy uses `rep movsb`, which on AMD's Zen is several times slower when the target's
// offset in its page is just above the source's. That is common: NumPy's arrays start 16 bytes into
// a page.
void copy(std::byte* target, const std::byte* source, size_t nbytes) {
  using Bytes = Vectors<uint8_t>;
  size_t done = 0;
  if (nbytes >= 2048) {
    const size_t prefetched = prefetched_bytes(nbytes);
    if (prefetched) prefetch<true>(target, kAheadBytes);
    done = -reinterpret_cast<uintptr_t>(target) % kVectorBytes;
    std::memcpy(target, source, kVectorBytes);
    for (; done + Bytes::kTileCount <= nbytes; done += Bytes::kTileCount) {
      if (done + Bytes::kTileCount <= prefetched) {
        prefetch<true>(target + done + kAheadBytes, Bytes::kTileCount);
        prefetch<false>(source + done + kAheadBytes, Bytes::kTileCount);
      }
      Bytes::store(target + done, Bytes::load(source + done));
      asm volatile("");  // otherwise the compiler turns this loop back into memcpy
    }
  }
  std::memcpy(target + done, source + done, nbytes - done);
}

template <class... Later>  // one pointer, or none
void stream(std::byte* target, const std::byte* source, size_t nbytes,
            [[maybe_unused]] Later... later) {
  if (prefetched_bytes(nbytes)) return copy(target, source, nbytes);
  size_t done = 0;
#if defined(__x86_64__)
  done = -reinterpret_cast<uintptr_t>(target) % kLine;
  if (done > nbytes) done = nbytes;
  std::memcpy(target, source, done);
  for (; done + kLine <= nbytes; done += kLine) {
    (__builtin_prefetch(later + done, 0, 2), ...);
    for (size_t at = done; at < done + kLine; at += kVectorBytes) {
      float* const to = reinterpret_cast<float*>(target + at);
#if defined(__AVX512F__)
      _mm512_stream_ps(to, read<Floats>(source + at, 0));
#elif defined(__AVX2__)
      _mm256_stream_ps(to, read<Floats>(source + at, 0));
#else
      _mm_stream_ps(to, read<Floats>(source + at, 0));
#endif
    }
  }
#endif
  std::memcpy(target + done, source + done, nbytes - done);
}

#if defined(__AVX512F__)
constexpr char kName[] = "avx512";
#elif defined(__AVX2__)
constexpr char kName[] = "avx2";
#elif defined(__aarch64__)
constexpr char kName[] = "neon";
#else
constexpr char kName[] = "portable";
#endif

}  // namespace

constinit const Kernels HIXL_KERNELS = {kName, find,   find_for_rows, find_cast,
                                        copy,  stream, stream};

}  // namespace hixl
