// One launch of a kernel, or of a copy, over its blocks.
#pragma once

#include <algorithm>
#include <vector>

#include "base/parallel.hpp"
#include "kernels/kernels.hpp"

namespace hixl {

// An argument is a pointer, an integer or a double, in one word.
using BlockFunction = void(int64_t block, int64_t num_blocks, const uint64_t* arguments);

struct Launch {
  BlockFunction* entry;
  int64_t num_blocks;
  std::vector<uint64_t> arguments;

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
    parallel_for(num_blocks, [&](int64_t block) { entry(block, num_blocks, arguments.data()); });
  }
};

}  // namespace hixl
