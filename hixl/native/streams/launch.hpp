// Running a kernel over its blocks, on as many cores as pay for themselves.
#pragma once

#include <algorithm>
#include <system_error>
#include <thread>
#include <vector>

#include "base/wait.hpp"
#include "kernels/kernels.hpp"

namespace hixl {

inline int num_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// Calls `run(block)` for each block. The first is timed, to see how many threads the rest merit.
template <class Run>
void spread(int64_t num_blocks, Run run) {
  constexpr auto kWorthAThread = std::chrono::microseconds(200);
  if (num_blocks == 0) return;
  if (num_blocks == 1) return run(0);

  const auto start = Clock::now();
  run(0);
  const auto rest = std::chrono::duration<double>(Clock::now() - start) * (num_blocks - 1);
  const int64_t worthwhile = std::min<double>(rest / kWorthAThread, num_blocks - 1);
  const int64_t num_threads = worthwhile > 1 ? std::min<int64_t>(worthwhile, num_cores()) : 1;

  const int64_t share = std::max<int64_t>(1, num_blocks / (16 * num_threads));
  std::atomic<int64_t> next = 1;
  const auto work = [&] {
    for (int64_t first; (first = next.fetch_add(share)) < num_blocks;) {
      for (int64_t block = first; block < std::min(first + share, num_blocks); ++block) run(block);
    }
  };
  std::vector<std::jthread> helpers;
  try {
    while (std::ssize(helpers) + 1 < num_threads) helpers.emplace_back(work);
  } catch (const std::system_error&) {  // out of threads: those that there are will do
  }
  work();
}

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
    spread(num_blocks, [&](int64_t block) { entry(block, num_blocks, arguments.data()); });
  }
};

}  // namespace hixl
