// Runs callbacks in order with a communicator's collectives, on a thread of their own.
//
// A callback may call collectives while the program calls others. If both went into one queue as
// they came, each rank could get another order. So a callback has a place in that queue, a *pause*.
// The collectives behind it wait until the callback has returned, and its own run at once.
#pragma once

#include <condition_variable>
#include <functional>

#include "collectives/communicator.hpp"

namespace hixl {

// No method needs the GIL. Call those that wait without it.
class OrderedCallbacks {
 public:
  OrderedCallbacks(Communicator& communicator, Steps& steps)
      : communicator_(communicator), steps_(steps) {}

  // The callback also runs if the group fails. It must not throw.
  void add(std::function<void()> callback, int64_t place, Caller& caller);
  bool has_pending() const { return num_pending_ != 0; }
  // Waits for up to one check interval. Returns whether no callback is pending.
  bool wait();

  // A callback that waits for a later collective or callback would wait forever. This lets the
  // running callback go on out of order, and gives the later ones to a new thread. The skipped
  // callback can call no more collectives.
  void skip_running(Caller& caller);
  // Call this periodically. Returns for how long the running callback has used no processor time.
  double asleep_s();

  // Ends the threads once the callbacks have run. Returns false if one is still running after 1 s.
  bool stop();

 private:
  struct Queued {
    Step pause;
    std::function<void()> callback;
    int64_t place;
  };

  void start_thread_if_needed();
  void serve();
  void wait_for_turn(Step& pause);
  void end_turn();  // needs both locks

  Communicator& communicator_;
  Steps& steps_;

  std::mutex mutex_;  // take it after the lock of the `Progress`, never before
  std::condition_variable changed_;
  std::deque<std::unique_ptr<Queued>> queue_;
  std::atomic<int> num_pending_ = 0;  // queued or running
  int num_threads_ = 0;               // including those with a skipped callback
  bool has_thread_ = false, is_stopping_ = false;
  int64_t cpu_ns_ = -1;  // of the running callback's thread, at the last check
  Clock::time_point checked_;
  double asleep_s_ = 0;
};

}  // namespace hixl
