// The cheapest clock that all processes of a host share. A read costs a third of steady_clock's.
#pragma once

#include <chrono>
#include <cstdint>
#include <fstream>
#include <string>

namespace hixl {

using Ticks = int64_t;

inline int64_t steady_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Linux uses the processor's counter as its clock only if it is steady and equal on all cores.
inline const bool kCounterIsSteady = [] {
  std::string source;
  std::ifstream("/sys/devices/system/clocksource/clocksource0/current_clocksource") >> source;
  return source == "tsc" || source == "arch_sys_counter";
}();

inline Ticks ticks() {
#if defined(__x86_64__)
  if (kCounterIsSteady) return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
  if (kCounterIsSteady) {
    Ticks count;
    asm volatile("mrs %0, cntvct_el0" : "=r"(count));
    return count;
  }
#endif
  return steady_ns();
}

// A reading of both clocks at the same moment. `now` keeps the fastest of a few tries, because any
// one try may be interrupted.
struct Moment {
  Ticks count;
  int64_t ns;

  static Moment now() {
    Moment best = {};
    for (Ticks tries = 0, tightest = INT64_MAX; tries < 4; ++tries) {
      const Ticks before = ticks(), ns = steady_ns(), taken = ticks() - before;
      if (taken < tightest) tightest = taken, best = {before + taken / 2, ns};
    }
    return best;
  }
};

inline const Moment kLoaded = Moment::now();

// Measured over the time since the module was loaded, so it becomes more exact as the process runs.
inline double seconds_per_tick() {
  const Moment now = Moment::now();
  return 1e-9 * (now.ns - kLoaded.ns) / (now.count - kLoaded.count);
}

}  // namespace hixl
