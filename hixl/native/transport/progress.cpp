#include "transport/progress.hpp"

#include <sys/eventfd.h>

#include <algorithm>

#include "base/thread.hpp"

namespace hixl {
namespace {

constexpr double kSpinS = 5e-6;
constexpr double kYieldS = 1e-3;
constexpr double kSweepEveryS = 200e-6;
// The progress thread never yields: on a core that also computes, it would lose a whole time slice.
constexpr double kThreadSpinS = 30e-6;
constexpr double kIdleSleepS = 1;

// How often the idle progress thread checks whether callers have stopped waiting. It uses the short
// period if there has been background work recently.
constexpr timespec kShortPeriod = {0, 500'000}, kLongPeriod = {0, 10'000'000};
constexpr int kNumShortPeriods = 20;

int new_eventfd() { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); }

// Only the lock's holder writes these, so no atomic read-modify-write is needed.
template <class T>
void add_to_hint(std::atomic<T>& hint, int amount) {
  hint.store(hint.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

}  // namespace

Progress::Lock::Lock(Progress& progress, Caller& caller) : progress_(progress), caller_(caller) {
  acquire();
}

Progress::Lock::~Lock() { release(); }

// The lock's holder may need the GIL for a callback, so a thread releases the GIL before it blocks.
void Progress::Lock::acquire() {
  if (!progress_.mutex_.try_lock()) {
    caller_.will_block();
    ++progress_.num_contenders_;
    progress_.mutex_.lock();
    --progress_.num_contenders_;
  }
  progress_.owner_.store(this_thread(), std::memory_order_relaxed);
  seen_ = progress_.activity;
}

// Progress may be what a sleeping thread waits for, or may change what it must watch, so wake it.
void Progress::Lock::release() {
  if (seen_ != progress_.activity) progress_.wake_sleepers();
  progress_.owner_.store(0, std::memory_order_relaxed);
  progress_.mutex_.unlock();
}

void Progress::wake_sleepers() {
  for (int fd : sleepers_) eventfd_write(fd, 1);
  sleepers_.clear();
}

bool Progress::advance(bool sweeps) {
  if (is_sweep_due_.load(std::memory_order_relaxed)) sweeps = true, is_sweep_due_ = false;
  const Activity before = activity;
  client_.advance(sweeps);
  return activity != before;
}

void Progress::wait(Lock& lock, const Task& task, double seconds, bool eager) {
  add_to_hint(num_waits_, 1);
  // The count above keeps the progress thread idle while calls keep coming, even calls that have
  // already ended.
  if (task.state() == Task::kRunning || is_sweep_due_) advance(false);
  if (task.state() != Task::kRunning) return;

  add_to_hint(num_waiters_, 1);
  const Ticks began = ticks();
  bool has_moved = false;
  double moved_s = eager ? 0 : -kYieldS, swept_s = 0;
  for (double now_s = 0; task.state() == Task::kRunning && now_s < seconds;) {
    const double quiet_s = now_s - moved_s;
    bool sweeps = now_s - swept_s > kSweepEveryS;
    if (now_s > kSpinS) lock.caller_.will_block();
    if (quiet_s >= kYieldS) {
      const Activity before = activity;
      sleep(lock, seconds - now_s);
      if (activity != before) moved_s = (ticks() - began) * tick_s_;
      sweeps = true;
    } else if (num_contenders_.load() != 0 || (quiet_s >= kSpinS) ||
               (!has_moved && !client_.should_spin())) {
      lock.caller_.will_block();
      lock.release();
      sched_yield();
      lock.acquire();
    } else {
      relax();
    }
    has_moved = advance(sweeps);
    if (task.state() != Task::kRunning) break;
    now_s = (ticks() - began) * tick_s_;
    if (has_moved) moved_s = now_s;
    if (sweeps) swept_s = now_s;
  }
  add_to_hint(num_waiters_, -1);
  add_to_hint(num_waits_, 1);
}

void Progress::sleep(Lock& lock, double seconds) {
  lock.caller_.will_block();
  const Activity before = activity;
  Watchlist list;
  client_.watch(list);
  advance(true);
  if (activity != before || list.is_ready) return;

  Descriptor eventfd;
  if (!spare_eventfds_.empty()) {
    eventfd = std::move(spare_eventfds_.back());
    spare_eventfds_.pop_back();
  } else if (const int fd = new_eventfd(); fd >= 0) {
    eventfd = Descriptor(fd, "eventfd");
  } else {
    seconds = std::min(seconds, kYieldS);  // no descriptor, so no thread can wake this one
  }
  list.add(eventfd, POLLIN);
  list.add(doorbell_, POLLIN);
  if (lock.seen_ != activity) wake_sleepers(), lock.seen_ = activity;
  sleepers_.push_back(eventfd);

  const timespec limit = {time_t(seconds), long((seconds - time_t(seconds)) * 1e9)};
  lock.release();
  ppoll(list.fds.data(), list.fds.size(), &limit, nullptr);
  lock.acquire();

  if (eventfd_t count; std::erase(sleepers_, int(eventfd)) == 0) eventfd_read(eventfd, &count);
  if (eventfd >= 0) spare_eventfds_.push_back(std::move(eventfd));
  if (list.fds.back().revents & POLLIN) {
    while (read(doorbell_, &seconds, 1) >= 0) continue;
    wake_sleepers();  // the doorbell may have been rung for another thread
  }
}

void Progress::continue_in_background() {
  if (!has_background_work_.load(std::memory_order_relaxed)) has_background_work_ = true;
  wake_sleepers();
  if (standby_.load() == kLongStandby && standby_.exchange(kAwake) == kLongStandby) {
    syscall(SYS_futex, &standby_, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
  }
}

void Progress::start() {
  // One for the progress thread and one for a caller, so that an idle process always has the same
  // descriptors.
  while (spare_eventfds_.size() < 2) spare_eventfds_.emplace_back(new_eventfd(), "eventfd");
  thread_ = start_thread("hixl-progress", [this] { serve(); });
}

void Progress::stop() {
  if (!thread_.joinable()) return;
  is_stopping_ = true;
  {
    Caller plain;
    const Lock lock(*this, plain);
    wake_sleepers();
  }
  standby_ = kAwake;
  syscall(SYS_futex, &standby_, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
  thread_.join();
}

void Progress::serve() {
  uint64_t num_waits = 0;
  int num_short_periods = 0;
  while (!is_stopping_) {
    const bool has_waited = std::exchange(num_waits, num_waits_.load()) != num_waits_.load();
    if (!has_waited && num_waiters_ == 0) {
      drive(num_waits);
      continue;
    }
    is_sweep_due_ = true;
    // Store this first. A caller that leaves work after the check below then sees it, and wakes
    // this thread.
    standby_ = kLongStandby;
    if (has_background_work_.exchange(false)) num_short_periods = kNumShortPeriods;
    const bool is_short = num_short_periods > 0;
    if (is_short) standby_ = kShortStandby, --num_short_periods;
    if (is_stopping_) return;
    syscall(SYS_futex, &standby_, FUTEX_WAIT_PRIVATE, is_short ? kShortStandby : kLongStandby,
            is_short ? &kShortPeriod : &kLongPeriod, nullptr, 0);
    standby_ = kAwake;
  }
}

// Makes progress on the progress thread, until a caller starts to wait.
void Progress::drive(uint64_t num_waits) {
  Caller plain;
  Lock lock(*this, plain);
  Ticks moved = 0, swept = 0;
  while (!is_stopping_ && num_waits_ == num_waits) {
    const Ticks now = ticks();
    const bool sweeps = (now - swept) * tick_s_ > kSweepEveryS;
    if (sweeps) swept = now;
    if (num_contenders_ != 0) {
      lock.release();
      while (num_contenders_ != 0) sched_yield();
      lock.acquire();
    } else if (advance(sweeps)) {
      moved = ticks();
      wake_sleepers();
    } else if (client_.is_busy() && (now - moved) * tick_s_ < kThreadSpinS &&
               client_.should_spin()) {
      relax();
    } else {
      const Activity before = activity;
      sleep(lock, kIdleSleepS);
      if (activity != before) moved = ticks();
      swept = 0;
    }
  }
}

}  // namespace hixl
