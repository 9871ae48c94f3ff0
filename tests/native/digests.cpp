// Prints a digest of each kernel's result for fixed inputs. All processors must print the same.
#include <cstdio>
#include <cstring>
#include <random>

#include "kernels/kernels.hpp"

using namespace hixl;

namespace {

using Bytes = std::vector<std::byte>;

constexpr size_t kNumSources = 3;
constexpr size_t kCounts[] = {1, 7, 64, 1001};

// Floats are finite, of either sign, and include subnormals. NaNs are left out, because processors
// produce different ones.
Bytes values(Type type, size_t itemsize, size_t count, std::mt19937& random) {
  Bytes bytes(count * itemsize);
  for (std::byte& each : bytes) each = std::byte(random() & (type == Type::boolean ? 1 : 0xff));
  for (size_t top = itemsize - 1; type >= Type::bfloat16 && top < bytes.size(); top += itemsize) {
    bytes[top] &= std::byte{0xbf};
  }
  return bytes;
}

void show(const char* kernel, Type type, int variant, size_t count, const Bytes& bytes) {
  uint64_t digest = 0;
  for (std::byte each : bytes) digest = (digest ^ uint8_t(each)) * 0x100000001b3 + 1;
  std::printf("%s %d of type %d, count %zu: %016lx\n", kernel, variant, int(type), count, digest);
}

void show_reductions(Type type, size_t count, std::mt19937& random) {
  for (int op = 0; op <= int(Op::bxor); ++op) {
    const auto find = [&](Stage stage) { return kernels_named("").find(type, Op(op), stage); };
    const auto apply = [&](Stage stage, const std::vector<Bytes>& sources) {
      std::vector<const std::byte*> operands;
      for (const Bytes& source : sources) operands.push_back(source.data());
      Bytes target(count * find(stage).target_itemsize);
      find(stage)(target.data(), operands, count, kNumSources);
      return target;
    };
    if (!find(Stage::whole).reduces()) continue;
    std::vector<Bytes> sources(kNumSources);
    for (Bytes& each : sources)
      each = values(type, find(Stage::whole).source_itemsize, count, random);
    const Bytes partial = apply(Stage::to_partial, sources);
    show("reduce", type, op, count, apply(Stage::whole, sources));
    show("staged", type, op, count, apply(Stage::from_partials, {partial, partial}));
  }
}

void show_rows(Type type, size_t count, std::mt19937& random) {
  const auto [itemsize, weighted_sum, to_int8, to_fp8] = kernels_named("").find_for_rows(type);
  if (!weighted_sum) return;
  const Bytes a = values(type, itemsize, count, random), b = values(type, itemsize, count, random);
  const std::byte* const rows[] = {a.data(), b.data(), a.data(), b.data()};
  const float weights[] = {0.3f, -1.7f};
  Bytes sum(a.size());
  weighted_sum(sum.data(), rows, weights, 2, count);
  show("weigh", type, 0, count, sum);
  for (QuantizeFn* quantize : {to_int8, to_fp8}) {
    Bytes wire(count + sizeof(float));
    const float scale = quantize(wire.data(), a.data(), count);
    std::memcpy(&wire[count], &scale, sizeof scale);
    show("quantize", type, quantize == to_fp8, count, wire);
  }
}

}  // namespace

int main() {
  std::mt19937 random(0);
  for (int type = 0; type < int(Type::longdouble); ++type) {  // its format varies by processor
    for (size_t count : kCounts) {
      show_reductions(Type(type), count, random);
      show_rows(Type(type), count, random);
    }
  }
}
