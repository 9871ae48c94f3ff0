// A parallel loop that starts threads only if the work is long enough to gain from them.
#pragma once

#include <algorithm>
#include <system_error>
#include <thread>
#include <vector>

#include "base/wait.hpp"

namespace hixl {

inline int num_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// Calls `run(block)` for each block. It times the first block, to choose how many threads to use
// for the others.
template <class Run>
void parallel_for(int64_t num_blocks, Run run) {
  constexpr auto kMinTimePerThread = std::chrono::microseconds(200);
  if (num_blocks == 0) return;
  if (num_blocks == 1) return run(0);

  const auto start = Clock::now();
  run(0);
  const auto rest = std::chrono::duration<double>(Clock::now() - start) * (num_blocks - 1);
  const int64_t worthwhile = std::min<double>(rest / kMinTimePerThread, num_blocks - 1);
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
  } catch (const std::system_error&) {  // no more threads: continue with those that have started
  }
  work();
}

}  // namespace hixl
