// Sleeps on a futex until a word in shared memory changes.
//
// tests/native/models/wakeups.py is a separate model of this protocol: change the two together.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace hixl {

using Word = std::atomic<uint32_t>;
using Clock = std::chrono::steady_clock;

constexpr size_t kCacheLine = 64;

// The longest time that a waiting thread sleeps before it checks deadlines, signals and lost peers.
constexpr auto kCheckInterval = std::chrono::milliseconds(50);
constexpr double kCheckIntervalS = std::chrono::duration<double>(kCheckInterval).count();

// Call this after a sequentially consistent write to `word`. Then either this function sees the
// sleeper's count, or the sleeper's futex call sees the new value.
inline void wake(Word& word, const Word& sleepers) {
  if (sleepers.load() != 0) syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Sleeps while `word` holds `old`, for one check interval at most. Returns whether `word` changed.
inline bool futex_wait(Word& word, Word& sleepers, uint32_t old) {
  const timespec limit = {0, std::chrono::nanoseconds(kCheckInterval).count()};
  sleepers.fetch_add(1);
  syscall(SYS_futex, &word, FUTEX_WAIT, old, &limit, nullptr, 0);
  sleepers.fetch_sub(1);
  return word.load(std::memory_order_acquire) != old;
}

// Pauses the processor briefly. Call it in each iteration of a loop that polls memory.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace hixl
