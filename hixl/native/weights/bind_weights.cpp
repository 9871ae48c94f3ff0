// Copies and casts the rows of a matrix of weights.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include "base/gil.hpp"
#include "base/parallel.hpp"
#include "base/view.hpp"
#include "kernels/kernels.hpp"

namespace hixl {
namespace {

template <class Byte>
using Rows = nb::ndarray<Byte, nb::ndim<2>, nb::device::cpu>;

// Calls `move(target, source, count)` for runs of elements, on several threads if
// there are many. Each run lies within one row.
template <class Move>
void for_each_run(const Rows<uint8_t>& target, const Rows<const uint8_t>& source, size_t length,
                  Move move) {
  constexpr size_t kBlockLength = 128 << 10;
  const size_t total = target.shape(0) * length;
  require(total != 0 && target.shape(0) == source.shape(0) && target.shape(1) % length == 0 &&
              source.shape(1) % length == 0,
          "the matrices are empty, or differ in shape");
  require(target.stride(1) == 1 && source.stride(1) == 1, "a row is not contiguous");
  auto* const into = reinterpret_cast<std::byte*>(target.data());
  const auto* const out_of = reinterpret_cast<const std::byte*>(source.data());
  const size_t target_itemsize = target.shape(1) / length;
  const size_t source_itemsize = source.shape(1) / length;
  const Unlocked unlocked;
  parallel_for((total + kBlockLength - 1) / kBlockLength, [&](size_t block) {
    const size_t stop = std::min(total, (block + 1) * kBlockLength);
    for (size_t at = block * kBlockLength; at < stop;) {
      const int64_t row = at / length;
      const size_t column = at % length, count = std::min(length - column, stop - at);
      const std::byte* const from = out_of + row * source.stride(0) + column * source_itemsize;
      move(into + row * target.stride(0) + column * target_itemsize, from, count);
      at += count;
    }
    end_streams();
  });
}

void copy_rows(const Rows<uint8_t>& target, const Rows<const uint8_t>& source) {
  require(target.shape(1) == source.shape(1), "the matrices differ in shape");
  // All of a model is copied, so even a small tensor would not stay in the cache. The processor
  // does not prefetch across the gap between two rows by itself.
  constexpr size_t kAheadBytes = 2 << 10;
  const int64_t ahead = source.stride(0) * (1 + kAheadBytes / std::max<size_t>(1, source.shape(1)));
  const Kernels& kernels = fastest_kernels();
  for_each_run(target, source, source.shape(1),
               [&](std::byte* into, const std::byte* from, size_t nbytes) {
                 if (source.shape(0) == 1) return kernels.stream(into, from, nbytes);
                 kernels.stream_and_fetch(into, from, nbytes, from + ahead);
               });
}

void cast_rows(const Rows<uint8_t>& target, int target_type, const Rows<const uint8_t>& source,
               int source_type, const std::string& instructions) {
  CastFn* const cast = kernels_named(instructions).find_cast(Type(target_type), Type(source_type));
  require(cast != nullptr, "there is no cast between these types");
  const auto itemsize = [](int type) { return Type(type) == Type::float32 ? 4 : 2; };
  const size_t length = source.shape(1) / itemsize(source_type);
  require(target.shape(1) == length * itemsize(target_type), "the matrices differ in shape");
  for_each_run(target, source, length, cast);
}

}  // namespace

void bind_weights(nb::module_& m) {
  using namespace nb::literals;
  m.def("copy_rows", copy_rows, "target"_a.noconvert(), "source"_a.noconvert());
  m.def("cast_rows", cast_rows, "target"_a.noconvert(), "target_type"_a, "source"_a.noconvert(),
        "source_type"_a, "instructions"_a = "");
}

}  // namespace hixl
