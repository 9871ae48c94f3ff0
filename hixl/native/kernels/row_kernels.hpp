// The MoE kernels: they quantise a token's row for dispatch, and sum the experts' rows in combine.
// Like formats.hpp, this file is compiled once per instruction set.
#pragma once

#include <cfloat>

#include "kernels/formats.hpp"
#include "kernels/kernels.hpp"
#include "kernels/read_ahead.hpp"

namespace hixl {
namespace {

// Calls `body(first, count, load)` for each tile of a row, where `load(row)` returns that tile. The
// last tile is padded with zeros.
template <class In, class Body>
void for_each_tile(size_t count, Body body) {
  size_t at = 0;
  for (; at + In::kTileCount <= count; at += In::kTileCount) {
    body(at, In::kTileCount,
         [=](const std::byte* row) { return In::load(row + at * In::kItemsize); });
  }
  if (at == count) return;
  body(at, count - at, [=](const std::byte* row) {
    std::byte padded[In::kTileCount * In::kItemsize] = {};
    std::memcpy(padded, row + at * In::kItemsize, (count - at) * In::kItemsize);
    return In::load(padded);
  });
}

template <class F>
void weighted_sum(std::byte* target, const std::byte* const* rows, const float* weights,
                  size_t num_rows, size_t count) {
  for_each_tile<F>(count, [=](size_t first, size_t length, auto load) __attribute__((flatten)) {
    Tile<Floats> total = {};
    for (size_t row = 0; row < num_rows; ++row) {
      read_ahead(rows[row], rows[num_rows + row], count * F::kItemsize, first * F::kItemsize,
                 F::kTileCount * F::kItemsize);
      const Tile<Floats> next = load(rows[row]);
      for (size_t i = 0; i < kTileDepth; ++i) total.at[i] += next.at[i] * weights[row];
    }
    if (length == F::kTileCount) return F::store(target + first * F::kItemsize, total);
    std::byte padded[F::kTileCount * F::kItemsize];
    F::store(padded, total);
    std::memcpy(target + first * F::kItemsize, padded, length * F::kItemsize);
  });
}

struct Int8 {
  static constexpr float kLargest = 127;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low byte as two's complement.
  static Words encode(Floats f) { return (Words)(f + 0x1.8p23f); }
};

struct Float8E4m3 {
  static constexpr float kLargest = 448;
  static Words encode(Floats f) {
    const Words magnitude = (Words)f & 0x7fffffff;
    // Adding 2^14 gives the float's last bit the value 2^-9, the unit of a subnormal fp8.
    const Words subnormal = (Words)((Floats)magnitude + 0x1p14f) - 0x46800000;
    const Words normal = (magnitude - 0x3c000000 + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
    return (magnitude < 0x3c800000 ? subnormal : normal) | ((Words)f >> 24 & 0x80);
  }
};

template <class In, class Code>
float quantize(std::byte* target, const std::byte* values, size_t count) {
  Words peaks = {};  // compared as integers, so that a NaN is the largest
  for_each_tile<In>(count, [&](size_t, size_t, auto load) {
    for (const Floats value : load(values).at) {
      const Words magnitude = (Words)value & 0x7fffffff;
      peaks = magnitude > peaks ? magnitude : peaks;
    }
  });
  uint32_t peak = 0;
  for (size_t i = 0; i < kVectorBytes / sizeof peak; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
  if (peak >= 0x7f800000) {
    std::memset(target, 0, count);
    return __builtin_nanf("");
  }

  peak -= peak == 0x7f7fffff;  // otherwise code times scale would overflow for the largest float
  const float exact = __builtin_bit_cast(float, peak) / Code::kLargest;
  const float scale = exact < FLT_MIN ? FLT_MIN : exact, inverse = 1 / scale;
  for_each_tile<In>(count, [=](size_t first, size_t length, auto load) {
    using Codes = VectorOf<uint8_t, kVectorBytes / 4>::type;
    const Tile<Floats> tile = load(values);
    Codes codes[kTileDepth];
    for (size_t i = 0; i < kTileDepth; ++i) {
      codes[i] = __builtin_convertvector(Code::encode(tile.at[i] * inverse), Codes);
    }
    std::memcpy(target + first, codes, length);
  });
  return scale;
}

template <class InOrder, class Whole = InOrder>
constexpr RowKernels kRowKernels = {InOrder::kItemsize, weighted_sum<Whole>,
                                    quantize<InOrder, Int8>, quantize<InOrder, Float8E4m3>};

RowKernels find_for_rows(Type type) {
  switch (type) {
    case Type::bfloat16: return kRowKernels<Bfloat16, Bfloat16Pairs>;
    case Type::float16: return kRowKernels<Float16>;
    case Type::float32: return kRowKernels<Vectors<float>>;
    default: return {};
  }
}

}  // namespace
}  // namespace hixl
