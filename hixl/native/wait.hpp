// Waiting for a word in shared memory to change: spin briefly, yield, then sleep on a futex.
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
constexpr auto kNap = std::chrono::milliseconds(50);

// Call after a sequentially consistent write to `word`. Either this sees the sleeper's count,
// or the sleeper's futex call sees the new value.
inline void wake(Word& word, const Word& sleepers) {
  if (sleepers.load() != 0) syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Sleeps while `word` holds `old`, for one nap at most. Returns whether it changed.
inline bool nap(Word& word, Word& sleepers, uint32_t old) {
  const timespec limit = {0, std::chrono::nanoseconds(kNap).count()};
  sleepers.fetch_add(1);
  syscall(SYS_futex, &word, FUTEX_WAIT, old, &limit, nullptr, 0);
  sleepers.fetch_sub(1);
  return word.load(std::memory_order_acquire) != old;
}

// A few microseconds, in which a peer on another core is likely to come. Returns whether it did.
inline bool spin(const Word& word, uint32_t old) {
  constexpr int kSpins = 200;
  for (int spins = 0; spins < kSpins; ++spins) {
    if (word.load(std::memory_order_acquire) != old) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  return false;
}

// Stays awake for as long as a running peer is likely to need, but lets others have the core.
inline bool yield(const Word& word, uint32_t old) {
  constexpr auto kYieldFor = std::chrono::microseconds(1000);
  const auto changed = [&] { return word.load(std::memory_order_acquire) != old; };
  if (changed()) return true;
  const auto until = Clock::now() + kYieldFor;
  do {
    sched_yield();
    if (changed()) return true;
  } while (Clock::now() < until);
  return false;
}

// On a `crowded` host, where ranks outnumber cores, the peer may be waiting for this very core.
inline bool linger(const Word& word, uint32_t old, bool crowded) {
  return (!crowded && spin(word, old)) || yield(word, old);
}

}  // namespace hixl
