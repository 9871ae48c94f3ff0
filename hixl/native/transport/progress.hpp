// Moves the bytes of one communicator or engine: its lock, its waiting, and its progress thread.
//
// A thread that waits does the work itself. It spins for a few microseconds, yields for up to a
// millisecond, and then sleeps in `poll`. The progress thread takes over only when nobody has
// waited for a while. It finds that out from a timer, because waking it for each non-blocking call
// would cost more than most calls do.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "base/wait.hpp"
#include "trace/ticks.hpp"
#include "transport/channel.hpp"
#include "transport/descriptor.hpp"

namespace hixl {

// The thread that has called in. A Python thread lets go of the GIL only when this tells it to.
class Caller {
 public:
  virtual void will_block() {}
};

// Tells a thread outside the lock that work in the background needs its attention.
class Signal {
 public:
  void raise() { ++count_, wake(count_, sleepers_); }
  // Says that there is work to look after. Unlike `raise`, this makes no system call.
  void note_work() { has_work_ = true; }
  // Sleeps until it is raised, or was since the last wait. If there is work, or `has_work`, it
  // sleeps for one nap at most. For one thread.
  void wait(bool has_work) {
    while (count_ == seen_ && !nap(count_, sleepers_, seen_) && !has_work && !has_work_) continue;
    seen_ = count_, has_work_ = false;
  }

 private:
  Word count_ = 0, sleepers_ = 0;
  uint32_t seen_ = 0;
  std::atomic<bool> has_work_ = false;
};

// Anything that a caller starts and then waits for.
class Task {
 public:
  enum State : uint8_t { kRunning, kSucceeded, kFailed };

  Task() = default;
  Task(const Task&) {}  // a copy has yet to run

  // For any thread. Once it is not `kRunning`, nothing touches the task or its memory.
  State state() const { return state_.load(); }
  // Under the lock. A failure always raises `signal`. A success does so only after
  // `signal_success`.
  void signal_end(Signal& signal) { on_end_ = &signal; }
  void signal_success() { signals_success_ = true; }

  void end(State state) {
    Signal* const signal = state == kFailed || signals_success_ ? on_end_ : nullptr;
    state_.store(state);
    if (signal) signal->raise();
  }

 private:
  std::atomic<State> state_ = kRunning;
  Signal* on_end_ = nullptr;
  bool signals_success_ = false;
};

class Progress {
 public:
  // What is driven. All of it is called under the lock, and none of it blocks or throws.
  class Client {
   public:
    // Does a bounded amount of what is pending. A *sweep* also looks for what nobody waits for:
    // new connections, and messages from any peer.
    virtual void advance(bool sweeps) = 0;
    // Adds whatever would give a sweep something to do.
    virtual void watch(Watchlist& list) = 0;
    virtual bool is_busy() const = 0;
    // False if the awaited peer probably needs this core.
    virtual bool should_spin() const = 0;
  };

  class Lock {
   public:
    Lock(Progress& progress, Caller& caller);
    Lock(const Lock&) = delete;
    ~Lock();

   private:
    friend Progress;
    void acquire();
    void release();

    Progress& progress_;
    Caller& caller_;
    Activity seen_ = 0;
  };

  // `doorbell` is the descriptor of a `Doorbell` that peers ring, or -1.
  Progress(Client& client, int doorbell) : client_(client), doorbell_(doorbell) {}
  ~Progress() { stop(); }

  void start();
  void stop();  // call it without the lock
  void close_descriptors() { doorbell_ = -1, spare_eventfds_.clear(); }

  // Works until `task` has ended, or for `seconds`. Only an `eager` wait spins and yields before
  // anything has moved.
  void wait(Lock& lock, const Task& task, double seconds, bool eager);
  // Call before leaving work unfinished.
  void continue_in_background();
  // Whether this thread holds the lock, as it does in a callback, or a signal handler within one.
  bool is_mine() const { return owner_.load(std::memory_order_relaxed) == this_thread(); }

  Activity activity = 0;

 private:
  enum Standby : uint32_t { kAwake, kShortStandby, kLongStandby };

  static uintptr_t this_thread() { return reinterpret_cast<uintptr_t>(__builtin_thread_pointer()); }

  bool advance(bool sweeps);
  void sleep(Lock& lock, double seconds);
  void wake_sleepers();
  void serve();
  void drive(uint64_t num_waits);

  Client& client_;
  int doorbell_;
  const double tick_s_ = seconds_per_tick();

  std::mutex mutex_;
  std::atomic<uintptr_t> owner_ = 0;
  std::atomic<int> num_contenders_ = 0;
  std::vector<int> sleepers_;  // the eventfd of each
  std::vector<Descriptor> spare_eventfds_;

  // Hints between callers and the progress thread. A stale one costs only time.
  std::atomic<uint64_t> num_waits_ = 0;  // begun, and ended
  std::atomic<int> num_waiters_ = 0;
  std::atomic<bool> is_sweep_due_ = false, has_background_work_ = false, is_stopping_ = false;
  Word standby_ = kAwake;
  std::thread thread_;
};

}  // namespace hixl
