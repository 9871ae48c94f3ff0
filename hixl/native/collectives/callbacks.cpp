#include "collectives/callbacks.hpp"

#include "base/gil.hpp"
#include "base/thread.hpp"

namespace hixl {

void OrderedCallbacks::add(std::function<void()> callback, int64_t place, Caller& caller) {
  auto queued = std::make_unique<Queued>();
  queued->pause.is_pause = true, queued->callback = std::move(callback), queued->place = place;
  {
    const Progress::Lock locked(communicator_.progress, caller);
    const std::lock_guard lock(mutex_);
    start_thread_if_needed();
    communicator_.post(queued->pause);
    queue_.push_back(std::move(queued)), ++num_pending_;
  }
  changed_.notify_all();
}

bool OrderedCallbacks::wait() {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, kCheckInterval, [&] { return num_pending_ == 0; });
}

void OrderedCallbacks::skip_running(Caller& caller) {
  const Progress::Lock locked(communicator_.progress, caller);
  const std::lock_guard lock(mutex_);
  if (steps_.callback_thread == 0) return;
  has_thread_ = false;
  start_thread_if_needed();
  end_turn();
}

double OrderedCallbacks::asleep_s() {
  const std::lock_guard lock(mutex_);
  clockid_t clock;
  timespec used;
  const pthread_t thread = steps_.callback_thread;
  if (thread == 0 || steps_.holder != 0 || pthread_getcpuclockid(thread, &clock) != 0 ||
      clock_gettime(clock, &used) != 0) {
    return cpu_ns_ = -1, 0;
  }
  // The limit leaves out the time in which the whole process was paused.
  const auto now = Clock::now(), before = std::exchange(checked_, now);
  const std::chrono::duration<double> passed =
      std::min<Clock::duration>(now - before, 2 * kCheckInterval);
  const int64_t cpu_ns = used.tv_sec * 1'000'000'000 + used.tv_nsec;
  return asleep_s_ = std::exchange(cpu_ns_, cpu_ns) == cpu_ns ? asleep_s_ + passed.count() : 0;
}

bool OrderedCallbacks::stop() {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  changed_.notify_all();
  return !steps_.is_in_callback() &&
         changed_.wait_for(lock, std::chrono::seconds(1), [&] { return num_threads_ == 0; });
}

void OrderedCallbacks::start_thread_if_needed() {
  if (has_thread_) return;
  start_thread("hixl-callbacks", [this] { serve(); }).detach();
  has_thread_ = true, ++num_threads_;
}

void OrderedCallbacks::serve() {
  Caller plain;
  std::unique_lock lock(mutex_);
  for (bool is_skipped = false; !is_skipped;) {
    changed_.wait(lock, [&] { return !queue_.empty() || is_stopping_; });
    if (queue_.empty()) {
      has_thread_ = false;
      break;
    }
    std::unique_ptr<Queued> queued = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    wait_for_turn(queued->pause);
    steps_.callback_thread = pthread_self();
    running_callback = {&steps_, queued->place};
    in_python([&] { queued->callback(), queued.reset(); });
    running_callback = {};
    const Progress::Lock locked(communicator_.progress, plain);
    lock.lock();
    is_skipped = !steps_.is_in_callback();
    if (!is_skipped) end_turn();
  }
  --num_threads_;
  changed_.notify_all();
}

// This thread moves the bytes of the collectives before the pause.
void OrderedCallbacks::wait_for_turn(Step& pause) {
  Caller plain;
  Progress::Lock locked(communicator_.progress, plain);
  while (pause.state() == Task::kRunning && !steps_.has_failed) {
    communicator_.progress.wait(locked, pause, kCheckIntervalS, false);
  }
  communicator_.cancel(pause);
  if (communicator_.is_busy()) communicator_.progress.continue_in_background();
}

void OrderedCallbacks::end_turn() {
  steps_.callback_thread = 0, cpu_ns_ = -1;
  communicator_.end_pause();
  if (communicator_.is_busy()) communicator_.progress.continue_in_background();
  --num_pending_;
  changed_.notify_all();
}

}  // namespace hixl
