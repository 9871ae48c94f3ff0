// Measures how long one thread was ready to run but had no core, from Linux's scheduler statistics.
//
// When a job has more ranks than cores, diagnosis must not blame a rank or a link for that time.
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

  // Measures the calling thread for the rest of the process's life. Only the first call counts. In
  // any other thread, `measure` returns zeros.
  void watch_this_thread() {
    if (fd_ >= 0) return;
    thread_ = pthread_self(), tick_s_ = seconds_per_tick();
    fd_ = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    measure(ticks());
  }

  // Returns the time since the previous call, and how much of it the thread was queued. Reading the
  // statistics takes a microsecond, so a short interval usually skips it and returns zeros.
  Interval measure(Ticks now) {
    constexpr double kShortS = 100e-6, kStaleS = 1e-3;
    if (fd_ < 0 || !pthread_equal(thread_, pthread_self())) return {};
    const double seconds = (now - std::exchange(measured_, now)) * tick_s_;
    if (seconds < kShortS && (now - read_) * tick_s_ < kStaleS) return {};
    char text[96] = {};  // "<ns running> <ns queued> <time slices>"
    const char* const space =
        pread(fd_, text, sizeof text - 1, 0) > 0 ? strchr(text, ' ') : nullptr;
    const int64_t queued_ns = space ? atoll(space) : queued_ns_;
    read_ = now;
    return {seconds, std::min(seconds, 1e-9 * (queued_ns - std::exchange(queued_ns_, queued_ns)))};
  }

 private:
  std::atomic<int> fd_ = -1;
  pthread_t thread_ = {};
  double tick_s_ = 0;
  Ticks measured_ = 0, read_ = 0;
  int64_t queued_ns_ = 0;
};

}  // namespace hixl
