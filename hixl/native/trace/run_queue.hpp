// Measures how long one thread was ready to run but had no core, from Linux's scheduler statistics.
//
// The job's own ranks or other programs may hold the cores. Diagnosis must not blame a link for
// that time.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "trace/ticks.hpp"

namespace hixl {

class RunQueue {
 public:
  struct Interval {
    double seconds = 0, queued_s = 0;
  };

  // Measures the calling thread for the rest of the process's life. Only the first call chooses
  // the thread. In any other thread, `measure` returns zeros.
  void watch_this_thread(bool is_crowded) {
    if (is_crowded) short_s_ = kCrowdedShortS;
    if (fd_ >= 0) return;
    thread_ = pthread_self(), tick_s_ = seconds_per_tick();
    fd_ = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    measure(ticks());
  }

  // Returns the time since the previous call, and how much of it the thread was queued. Reading the
  // statistics takes a microsecond, so a short interval usually skips it and returns zeros.
  Interval measure(Ticks now) {
    if (fd_ < 0 || !pthread_equal(thread_, pthread_self())) return {};
    const double seconds = (now - std::exchange(measured_, now)) * tick_s_;
    const double short_s = short_s_.load(std::memory_order_relaxed);
    if (seconds < short_s && (now - read_) * tick_s_ < 10 * short_s) return {};
    char text[96] = {};  // "<ns running> <ns queued> <time slices>"
    const char* const space =
        pread(fd_, text, sizeof text - 1, 0) > 0 ? strchr(text, ' ') : nullptr;
    const int64_t queued_ns = space ? atoll(space) : queued_ns_;
    read_ = now;
    return {seconds, std::min(seconds, 1e-9 * (queued_ns - std::exchange(queued_ns_, queued_ns)))};
  }

 private:
  // Another program keeps a core for a whole time slice. Ranks that share a core take shorter
  // turns.
  static constexpr double kShortS = 500e-6, kCrowdedShortS = 100e-6;

  std::atomic<double> short_s_ = kShortS;
  std::atomic<int> fd_ = -1;
  pthread_t thread_ = {};
  double tick_s_ = 0;
  Ticks measured_ = 0, read_ = 0;
  int64_t queued_ns_ = 0;
};

}  // namespace hixl
