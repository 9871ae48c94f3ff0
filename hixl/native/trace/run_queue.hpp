// How long one thread has been ready to run, but has had no core. Linux keeps the count.
//
// Where a job's ranks outnumber the cores, that time is no rank's fault and no link's.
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
  struct Lap {
    double seconds = 0, queued_s = 0;
  };

  // From now on, and for as long as the process lives. Other threads' laps are empty.
  void watch_this_thread() {
    if (fd_ >= 0) return;
    thread_ = pthread_self(), tick_s_ = seconds_per_tick();
    fd_ = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    lap(ticks());
  }

  // Since the last one. Reading the count takes a microsecond, so a short lap is mostly spared it.
  Lap lap(Ticks now) {
    constexpr double kShortS = 100e-6, kStaleS = 1e-3;
    if (fd_ < 0 || !pthread_equal(thread_, pthread_self())) return {};
    const double seconds = (now - std::exchange(lapped_, now)) * tick_s_;
    if (seconds < kShortS && (now - read_) * tick_s_ < kStaleS) return {};
    char text[96] = {};  // nanoseconds on a core, nanoseconds queued, turns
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
  Ticks lapped_ = 0, read_ = 0;
  int64_t queued_ns_ = 0;
};

}  // namespace hixl
