// Conversions between float32, bfloat16 and float16. They round to nearest, ties to even.
#pragma once

#include "kernels/formats.hpp"
#include "kernels/kernels.hpp"

namespace hixl {
namespace {

// Unlike a sum of bfloat16 values, an arbitrary NaN may have bits in its lower half.
struct AnyToBfloat16 : Bfloat16Codec {
  static Halves narrow(Floats f) {
    return Bfloat16Codec::narrow(f != f ? (Floats)(Words{} + 0x7fc00000) : f);
  }
};

template <class In, class Out>
void cast(std::byte* target, const std::byte* source, size_t count) {
  size_t done = 0;
  for (; done + In::kTileCount <= count; done += In::kTileCount) {
    Out::store(target + done * Out::kItemsize, In::load(source + done * In::kItemsize));
  }
  if (done == count) return;
  std::byte padded[sizeof(Tile<Floats>)] = {};
  std::memcpy(padded, source + done * In::kItemsize, (count - done) * In::kItemsize);
  Out::store(padded, In::load(padded));
  std::memcpy(target + done * Out::kItemsize, padded, (count - done) * Out::kItemsize);
}

template <class In>
CastFn* cast_from(Type target) {
  switch (target) {
    case Type::bfloat16: return cast<In, Format<uint16_t, Halves, AnyToBfloat16>>;
    case Type::float16: return cast<In, Float16>;
    case Type::float32: return cast<In, Vectors<float>>;
    default: return nullptr;
  }
}

CastFn* find_cast(Type target, Type source) {
  switch (source) {
    case Type::bfloat16: return cast_from<Bfloat16>(target);
    case Type::float16: return cast_from<Float16>(target);
    case Type::float32: return cast_from<Vectors<float>>(target);
    default: return nullptr;
  }
}

}  // namespace
}  // namespace hixl
