// Counts and traces the steps of one rank in its group. A *step* is one collective call.
#pragma once

#include <pthread.h>

#include <string>

#include "trace/trace.hpp"

namespace hixl {

// The name of an operation. It lives as long as the process.
struct Name {
  std::string text;
  uint64_t hash;
};

inline const Name kSetUp = {"set-up", 0};

struct Steps;

// The callback of `OrderedCallbacks` that this thread is running, also after it has been skipped.
// A *place* is a value of `Steps::num_queued`.
struct RunningCallback {
  const Steps* steps = nullptr;
  int64_t place = 0;
  bool is_late = false;  // it has run a function that the program attached at a later place
};
inline thread_local RunningCallback running_callback;

// The thread that runs a step writes these fields. Any thread may read the atomic ones.
struct Steps {
  Steps(Entry like, std::vector<int32_t> members)
      : entry(like), wait_times(entry, std::move(members)) {}
  Steps(const Steps&) = delete;

  void begin(const Name& name, uint16_t name_in_trace, int64_t nbytes, bool is_background) {
    operation.store(&name, std::memory_order_relaxed);
    Record& record = entry.operation;
    record.sequence = begun + 1, record.name = name_in_trace, record.nbytes = nbytes;
    record.amount = record.detail = 0, record.peer = -1, record.is_background = is_background;
    begun.store(record.sequence, std::memory_order_relaxed);
    entry.begin();
  }

  void succeed() {
    wait_times.flush();
    if (entry.operation.peer >= 0) entry.operation.peer = -1;
    entry.end(kSucceeded);
    done.store(done + 1, std::memory_order_relaxed);
  }

  // Makes this thread the holder, unless there is one.
  bool try_take_turn() {
    pthread_t none = 0;
    return holder.compare_exchange_strong(none, pthread_self());
  }

  // Holds the turn for its lifetime, if it converts to true.
  class Turn {
   public:
    explicit Turn(Steps& steps) : steps_(steps.try_take_turn() ? &steps : nullptr) {}
    Turn(const Turn&) = delete;
    ~Turn() {
      if (steps_) steps_->holder.store(0, std::memory_order_release);
    }
    explicit operator bool() const { return steps_; }

   private:
    Steps* const steps_;
  };

  bool is_in_callback() const { return callback_thread == pthread_self(); }
  // Whether this thread runs a callback whose collectives may have another order on other ranks.
  bool is_out_of_order() const {
    return running_callback.steps == this && (running_callback.is_late || !is_in_callback());
  }
  // How far this thread is in the program's order.
  int64_t place() const { return is_in_callback() ? running_callback.place : num_queued.load(); }

  Entry entry;  // the trace entry of the latest step
  WaitTimes wait_times;
  std::atomic<int64_t> begun = -1, done = -1;
  std::atomic<const Name*> operation = &kSetUp;
  std::atomic<bool> has_failed = false;        // the group has failed, so no further step begins
  std::atomic<pthread_t> holder = 0;           // the thread that is making a blocking call, or 0
  std::atomic<pthread_t> callback_thread = 0;  // while one of `OrderedCallbacks` runs, its thread
  std::atomic<bool> backlogged = false;        // calls are queued in Python, and must run first
  std::atomic<int64_t> num_queued = 0;  // grows with each non-blocking collective and each callback
};

}  // namespace hixl
