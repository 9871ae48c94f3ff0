// One launch of a kernel, or of a copy, over its blocks.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/parallel.hpp"
#include "kernels/kernels.hpp"

namespace hixl {

// An argument is a pointer, an integer or a double, in one word.
using BlockFunction = void(int64_t block, int64_t num_blocks, const uint64_t* arguments);

// What a tiling function decides. It is `hixl_tiling` in streams/entries.py.
struct Tiling {
  int64_t num_blocks, key;
};
using TilingFunction = void(Tiling* tiling, const uint64_t* arguments);

struct BadTiling : std::runtime_error {
  explicit BadTiling(const std::string& what) : runtime_error("the tiling function " + what) {}
};

struct Launch {
  static constexpr int64_t kMaxBlocks = int64_t{1} << 40;

  BlockFunction* entry;  // null if the tiling function chooses among `variants`
  int64_t num_blocks;
  std::vector<uint64_t> arguments;
  TilingFunction* tile = nullptr;
  std::vector<BlockFunction*> variants = {};  // by tiling key

  static Launch copy(std::byte* target, const std::byte* source, size_t nbytes) {
    constexpr size_t kBlockBytes = 256 << 10, kPastCacheFromBytes = 2 << 20;
    const auto entry = [](int64_t block, int64_t, const uint64_t* words) {
      const Kernels& kernels = fastest_kernels();
      const size_t nbytes = words[2], offset = block * kBlockBytes;
      (nbytes >= kPastCacheFromBytes ? kernels.stream : kernels.copy)(
          reinterpret_cast<std::byte*>(words[0]) + offset,
          reinterpret_cast<std::byte*>(words[1]) + offset,
          std::min(nbytes - offset, size_t{kBlockBytes}));
      end_streams();
    };
    return {entry,
            int64_t((nbytes + kBlockBytes - 1) / kBlockBytes),
            {reinterpret_cast<uintptr_t>(target), reinterpret_cast<uintptr_t>(source), nbytes}};
  }

  void run() const {
    if (tile == nullptr) return run(entry, num_blocks);
    Tiling tiling = {num_blocks, 0};
    tile(&tiling, arguments.data());
    if (tiling.key < 0 || tiling.key >= std::ssize(variants)) {
      throw BadTiling("chose a key that no variant has; check the values given to TILING_KEY");
    }
    if (tiling.num_blocks < 0 || tiling.num_blocks > kMaxBlocks) {
      throw BadTiling("chose " + std::to_string(tiling.num_blocks) + " blocks, not 0 to 2^40");
    }
    run(variants[tiling.key], tiling.num_blocks);
  }

  void run(BlockFunction* function, int64_t count) const {
    parallel_for(count, [&](int64_t block) { function(block, count, arguments.data()); });
  }
};

}  // namespace hixl
