// Moves the bytes of one communicator or engine. It has the lock, the wait loop and the progress
// thread.
//
// A thread that waits does the work itself. It spins for a few microseconds, yields for up to a
// millisecond, and then sleeps in `poll`. The progress thread takes over only when no thread has
// waited for a while. It uses a timer to detect that, because waking it for each non-blocking call
// would cost more than most calls do.
//
// tests/native/models/wakeups.py is a separate model of the sleeping: change the two together.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "base/wait.hpp"
#include "trace/ticks.hpp"
#include "transport/channel.hpp"
#include "transport/descriptor.hpp"

namespace hixl {

// The calling thread. A Python thread releases the GIL only when `will_block` is called.
class Caller {
 public:
  virtual void will_block() {}
};

// Notifies a thread that does not hold the lock (the watchdog) that background work needs
// attention.
class Signal {
 public:
  void raise() { ++count_, wake(count_, sleepers_); }
  // Records that there is background work to check. Unlike `raise`, this makes no system call.
  void note_work() { has_work_ = true; }
  // Sleeps until the signal is raised, or returns at once if it was raised since the last wait.
  // After `note_work`, or with `has_work`, it sleeps for one check interval at most. Only one
  // thread may call this.
  void wait(bool has_work) {
    while (count_ == seen_ && !futex_wait(count_, sleepers_, seen_) && !has_work && !has_work_)
      continue;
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
  Task(const Task&) {}  // a copy is a new task that has not run

  // Any thread may call this. Once the state is not `kRunning`, nothing accesses the task or its
  // memory.
  State state() const { return state_.load(); }
  // Call these under the lock. A failure always raises `signal`. A success raises it only after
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
  // The communicator or engine. All methods are called under the lock, and must not block or throw.
  class Client {
   public:
    // Does a bounded amount of the pending work. A *sweep* also handles what no call is waiting
    // for: new connections, and messages from any peer.
    virtual void advance(bool sweeps) = 0;
    // Adds the descriptors whose events would give a sweep something to do.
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

  // Makes progress until `task` has ended, or for `seconds`. An `eager` wait starts by spinning and
  // yielding. Any other wait sleeps at once, and spins only after some progress.
  void wait(Lock& lock, const Task& task, double seconds, bool eager);
  // Call this before returning with unfinished work, so that the progress thread takes it over.
  void continue_in_background();
  // Whether this thread holds the lock. It does in a callback, and in a signal handler within one.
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
  std::vector<int> sleepers_;  // the eventfd of each sleeping thread
  std::vector<Descriptor> spare_eventfds_;

  // Hints between callers and the progress thread. A stale value only causes a delay.
  std::atomic<uint64_t> num_waits_ = 0;  // increases when a wait begins and when it ends
  std::atomic<int> num_waiters_ = 0;
  std::atomic<bool> is_sweep_due_ = false, has_background_work_ = false, is_stopping_ = false;
  Word standby_ = kAwake;
  std::thread thread_;
};

}  // namespace hixl
