#include "trace/sampler.hpp"

#include <sys/syscall.h>

#include <cstdio>
#include <random>

#include "base/thread.hpp"

namespace hixl {
namespace {

constexpr double kPeriodS = 0.01, kLongestPeriodS = 0.25;
// A rank whose operations follow each other faster than this is hardly late, and samples would
// only slow it down. So they become rare.
constexpr double kShortGapS = 100e-6;
// When no operation has begun for this long, all threads are sampled, and then ever more rarely.
constexpr double kFirstStallS = 0.5, kLongestStallGapS = 60;
// Beyond its first `kFreeCpuS`, the sampler uses at most this share of a core. A sample of a
// process whose memory is not in the caches can take 150 us.
constexpr double kMaxCpuShare = 0.005, kFreeCpuS = 0.2;
constexpr double kBusyShare = 0.25;  // of a core: another thread that uses this much is sampled too

double seconds_of(clockid_t clock) {
  timespec time = {};
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Linux's encoding of a thread's clock. Unlike `pthread_getcpuclockid`, it is safe if the thread
// has ended.
double cpu_s_of(int32_t thread) { return seconds_of(clockid_t(~uint32_t(thread) << 3 | 6)); }

std::string contents(int fd) {
  char text[1024];
  return {text, size_t(std::max<ssize_t>(0, fd < 0 ? 0 : pread(fd, text, sizeof text, 0)))};
}

double number_after(const std::string& text, std::string_view word) {
  const size_t at = text.find(word);
  return at == text.npos ? 0 : atoll(&text[at + word.size()]);
}

// Since Linux 6.12, a thread with a short time slice runs as soon as it wakes. Otherwise, on a busy
// core, it tends to run just when the main thread begins to wait, and sees too little computation.
void shorten_time_slice() {
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_ns, deadline_ns, period_ns;
  } attributes = {};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  attributes.runtime_ns = 100'000;
  if (attributes.policy == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

Sampler::Sampler(const Ring& ring, std::atomic<int64_t>& count, std::span<Sample> samples,
                 FrameTable table, const std::string& cpu_stat)
    : ring_(ring),
      count_(count),
      samples_(samples),
      stacks_(table),
      cpu_stat_fd_(open(cpu_stat.c_str(), O_RDONLY | O_CLOEXEC)) {
  watch(PythonStacks::this_thread());
  start_thread("hixl-sampler", [this] {
    try {
      run();
    } catch (const std::bad_alloc&) {  // the job matters more than its samples
    }
  }).detach();
}

void Sampler::sample_now() {
  if (ring_.is_on) sample(false);
}

void Sampler::on_collection(bool has_begun) {
  const Ticks now = ticks(), since = collecting_since_.exchange(has_begun ? now : 0);
  if (since) collected_ += now - since;
}

void Sampler::run() {
  shorten_time_slice();
  // The period varies, so that samples do not keep to one phase of a regular step.
  std::minstd_rand random(ticks());
  std::uniform_real_distribution jitter(0.5, 1.5);
  int64_t num_operations = 0;
  double period_s = kPeriodS, stalled_s = 0, next_stall_s = kFirstStallS;
  for (const double start_s = seconds_of(CLOCK_MONOTONIC);;) {
    const double slept_s = period_s * jitter(random);
    std::this_thread::sleep_for(std::chrono::duration<double>(slept_s));
    const int64_t before = std::exchange(num_operations, ring_.counts.operations);
    stalled_s += slept_s;
    if (num_operations > before) stalled_s = 0, next_stall_s = kFirstStallS;
    const bool all_threads = stalled_s >= next_stall_s;
    if (all_threads) next_stall_s += std::min(next_stall_s, kLongestStallGapS);
    if (ring_.is_on) sample(all_threads);
    const bool is_dense = (num_operations - before) * kShortGapS > slept_s;
    const double used_s = seconds_of(CLOCK_THREAD_CPUTIME_ID) - kFreeCpuS;
    const double owed_s = start_s + used_s / kMaxCpuShare - seconds_of(CLOCK_MONOTONIC);
    period_s = std::max(is_dense ? 2 * period_s : stalled_s / 16, owed_s);
    period_s = std::clamp(period_s, kPeriodS, kLongestPeriodS);
  }
}

void Sampler::watch(PythonThread thread) {
  main_ = thread;
  for (auto [fd, name] : {std::pair(&stat_fd_, "/stat"), {&schedstat_fd_, "/schedstat"}}) {
    if (*fd >= 0) close(*fd);
    *fd =
        open(("/proc/self/task/" + std::to_string(thread.id) + name).c_str(), O_RDONLY | O_CLOEXEC);
  }
  Sample::State state;
  usage_ = measure(state);
}

void Sampler::sample(bool all_threads) {
  const std::lock_guard lock(mutex_);
  Sample::State state;
  const Usage now = measure(state);
  if (now.cpu_s == 0) {  // the main thread has ended, so the process's first thread replaces it
    for (const PythonThread thread : stacks_.threads()) {
      if (thread.id == getpid()) watch(thread);
    }
    return;
  }
  const Usage before = std::exchange(usage_, now);
  const auto since = [&](double Usage::* total) {
    return float(std::max(0.0, now.*total - before.*total));
  };
  const Sample main = {.time = ticks(),
                       .thread = main_.id,
                       .seconds = since(&Usage::time_s),
                       .cpu_s = since(&Usage::cpu_s),
                       .queued_s = since(&Usage::queued_s),
                       .throttled_s = since(&Usage::throttled_s),
                       .gc_s = since(&Usage::gc_s),
                       .minor_faults = now.minor_faults - before.minor_faults,
                       .major_faults = now.major_faults - before.major_faults,
                       .state = state,
                       .is_main = true,
                       .stack = {}};
  append(main, main_);
  if (all_threads || since(&Usage::process_cpu_s) - main.cpu_s > kBusyShare * main.seconds) {
    sample_others(main, all_threads);
  }
}

void Sampler::sample_others(const Sample& main, bool all_threads) {
  std::map<int32_t, double> before = std::exchange(other_cpu_s_, {});
  for (const PythonThread thread : stacks_.threads()) {
    if (thread.id == main_.id) continue;
    const double total_s = other_cpu_s_[thread.id] = cpu_s_of(thread.id);
    Sample other = {};
    other.time = main.time, other.thread = thread.id, other.seconds = main.seconds;
    other.cpu_s = std::clamp<float>(total_s - before[thread.id], 0, main.seconds);
    const bool is_busy = other.cpu_s > kBusyShare * main.seconds;
    other.state = is_busy ? Sample::kRunning : Sample::kWaiting;
    if (is_busy || all_threads) append(other, thread);
  }
}

Sampler::Usage Sampler::measure(Sample::State& state) {
  const Ticks collected = collected_, since = collecting_since_;
  const std::string limits = contents(cpu_stat_fd_), stat = contents(stat_fd_);
  Usage usage = {.time_s = 1e-9 * steady_ns(),
                 .cpu_s = cpu_s_of(main_.id),
                 .process_cpu_s = seconds_of(CLOCK_PROCESS_CPUTIME_ID),
                 .queued_s = 1e-9 * number_after(contents(schedstat_fd_), " "),
                 .throttled_s = 1e-6 * number_after(limits, "throttled_usec ") +  // cgroup v2
                                1e-9 * number_after(limits, "throttled_time "),
                 .gc_s = (collected + (since ? ticks() - since : 0)) * seconds_per_tick()};
  char letter = 'S';
  if (const size_t at = stat.rfind(')'); at != stat.npos) {  // see proc_pid_stat(5)
    sscanf(&stat[at], ") %c %*d %*d %*d %*d %*d %*u %u %*u %u", &letter, &usage.minor_faults,
           &usage.major_faults);
  }
  state = letter == 'R' ? Sample::kRunning : letter == 'D' ? Sample::kInIo : Sample::kWaiting;
  if (since) state = Sample::kCollecting;
  return usage;
}

void Sampler::append(Sample sample, PythonThread thread) {
  stacks_.read(thread, sample.stack);
  const int64_t count = count_.load(std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_release);
  samples_[count & (samples_.size() - 1)] = sample;
  count_.store(count + 1, std::memory_order_release);
}

}  // namespace hixl
