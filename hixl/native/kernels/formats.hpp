// How each element type is loaded into accumulators and stored again.
//
// A format moves one tile at a time: four accumulators, enough to keep the processor busy.
// This file is compiled once per instruction set, so nothing in it may have external linkage:
// the linker would be free to hand an AVX-512 copy to the baseline code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace hixl {
namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

template <class T, size_t nbytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(nbytes)));
};
using Floats = VectorOf<float>::type;
using Words = VectorOf<uint32_t>::type;
using Halves = VectorOf<uint16_t, kVectorBytes / 2>::type;

constexpr size_t kTileDepth = 4;

template <class Accumulator>
struct Tile {
  Accumulator at[kTileDepth];
};

template <class T>
T read(const std::byte* array, size_t index) {
  T value;
  std::memcpy(&value, array + index * sizeof value, sizeof value);
  return value;
}

template <class T>
void write(std::byte* array, size_t index, T value) {
  std::memcpy(array + index * sizeof value, &value, sizeof value);
}

// A format whose `Codec` widens one stored unit to one accumulator, and narrows it back.
template <class Element, class Unit, class Codec>
struct Format {
  static constexpr size_t kItemsize = sizeof(Element);
  static constexpr size_t kTileCount = kTileDepth * sizeof(Unit) / kItemsize;
  using Accumulator = decltype(Codec::widen(Unit{}));

  static Tile<Accumulator> load(const std::byte* from) {
    Tile<Accumulator> tile;
    for (size_t i = 0; i < kTileDepth; ++i) tile.at[i] = Codec::widen(read<Unit>(from, i));
    return tile;
  }
  static void store(std::byte* to, const Tile<Accumulator>& tile) {
    for (size_t i = 0; i < kTileDepth; ++i) write<Unit>(to, i, Codec::narrow(tile.at[i]));
  }
};

template <class Unit, class Accumulator = Unit>
struct Cast {
  static Accumulator widen(Unit unit) { return unit; }
  static Unit narrow(Accumulator value) { return static_cast<Unit>(value); }
};

struct Float16Codec {
#if defined(__AVX512F__)
  static Floats widen(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
  static Halves narrow(Floats f) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, f, 0); }
#elif defined(__F16C__)
  static Floats widen(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
  static Halves narrow(Floats f) { return (Halves)_mm256_cvtps_ph(f, 0); }
#elif defined(__aarch64__)
  static Floats widen(Halves h) { return (Floats)vcvt_f32_f16((float16x4_t)h); }
  static Halves narrow(Floats f) { return (Halves)vcvt_f16_f32((float32x4_t)f); }
#else
  static Floats widen(Halves h) {
    const Words bits = __builtin_convertvector(h, Words);
    const Words magnitude = (bits & 0x7fff) << 13;
    const Words finite = (Words)((Floats)magnitude * 0x1p112f);  // moves the exponent's bias
    return (Floats)((bits & 0x8000) << 16 |
                    (magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite));
  }
  static Halves narrow(Floats f) {
    const Words magnitude = (Words)f & 0x7fffffff;
    // Adding 0.5 gives the float's last bit the value 2^-24, the unit of a subnormal float16.
    const Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;
    const Words normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    Words bits = magnitude < 0x38800000 ? subnormal : normal;
    bits = magnitude >= 0x47800000 ? Words{} + 0x7c00 : bits;
    bits = magnitude > 0x7f800000 ? Words{} + 0x7e00 : bits;
    return __builtin_convertvector(bits | ((Words)f >> 16 & 0x8000), Halves);
  }
#endif
};

// Rounds the upper half of each float to nearest, ties to even. A NaN survives this because its
// lower half is zero: it is either a bfloat16 input or the processor's default NaN.
inline Words round_to_bfloat16(Floats f) { return (Words)f + 0x7fff + ((Words)f >> 16 & 1); }

struct Bfloat16Codec {
  static Floats widen(Halves h) { return (Floats)(__builtin_convertvector(h, Words) << 16); }
  static Halves narrow(Floats f) {
    return __builtin_convertvector(round_to_bfloat16(f) >> 16, Halves);
  }
};

template <class T>
using Vectors = Format<T, typename VectorOf<T>::type, Cast<typename VectorOf<T>::type>>;
template <class T, class Accumulator = T>
using Scalars = Format<T, T, Cast<T, Accumulator>>;
using Float16 = Format<uint16_t, Halves, Float16Codec>;
using Bfloat16 = Format<uint16_t, Halves, Bfloat16Codec>;

// Keeps even and odd elements in separate accumulators, which needs no shuffle instruction. Its
// order within a tile differs from other formats, so use it only for both the load and the store.
struct Bfloat16Pairs {
  static constexpr size_t kItemsize = 2;
  static constexpr size_t kTileCount = kTileDepth * kVectorBytes / sizeof(float);

  static Tile<Floats> load(const std::byte* from) {
    Tile<Floats> tile;
    for (size_t i = 0; i < kTileDepth; i += 2) {
      const Words pairs = read<Words>(from, i / 2);
      tile.at[i] = (Floats)(pairs << 16);
      tile.at[i + 1] = (Floats)(pairs & 0xffff0000);
    }
    return tile;
  }
  static void store(std::byte* to, const Tile<Floats>& tile) {
    for (size_t i = 0; i < kTileDepth; i += 2) {
      const Words even = round_to_bfloat16(tile.at[i]), odd = round_to_bfloat16(tile.at[i + 1]);
      write(to, i / 2, even >> 16 | (odd & 0xffff0000));
    }
  }
};

}  // namespace
}  // namespace hixl
