// Sleeping on a futex until a word in shared memory changes.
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

// No sleep lasts longer, so that the caller can look for a reason to stop waiting.
constexpr auto kCheckInterval = std::chrono::milliseconds(50);

// Call after a sequentially consistent write to `word`. Either this sees the sleeper's count,
// or the sleeper's futex call sees the new value.
inline void wake(Word& word, const Word& sleepers) {
  if (sleepers.load() != 0) syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Sleeps while `word` holds `old`, for one nap at most. Returns whether it changed.
inline bool nap(Word& word, Word& sleepers, uint32_t old) {
  const timespec limit = {0, std::chrono::nanoseconds(kCheckInterval).count()};
  sleepers.fetch_add(1);
  syscall(SYS_futex, &word, FUTEX_WAIT, old, &limit, nullptr, 0);
  sleepers.fetch_sub(1);
  return word.load(std::memory_order_acquire) != old;
}

// One turn of a loop that polls memory.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace hixl
