// A lock for sections of a few instructions that threads rarely enter at the same time.
//
// To lock and unlock it takes one atomic instruction. A `std::mutex` takes two, and two calls.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "base/wait.hpp"

namespace hixl {

class SpinLock {
 public:
  void lock() {
    for (int tries = 1; is_locked_.exchange(true, std::memory_order_acquire); ++tries) {
      // After many tries the holder has probably lost its core, and may need this one.
      tries < kMaxSpins ? relax() : std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  void unlock() { is_locked_.store(false, std::memory_order_release); }

 private:
  static constexpr int kMaxSpins = 100;

  std::atomic<bool> is_locked_ = false;
};

}  // namespace hixl
