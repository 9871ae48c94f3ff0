// A thread that records what the program does between its operations, so that a diagnosis can say
// why a rank is late. It shares no lock with the operations, never takes the GIL and sends no
// signal. Samples are appended as `trace.hpp` appends records.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "trace/python_stacks.hpp"
#include "trace/trace.hpp"

namespace hixl {

// docs/traces.md explains each field.
struct Sample {
  enum State : uint8_t { kRunning, kWaiting, kInIo, kCollecting };

  Ticks time;
  int32_t thread;
  float seconds, cpu_s, queued_s, throttled_s, gc_s;
  uint32_t minor_faults, major_faults;
  State state;
  bool is_main;
  uint16_t stack[43];
};
static_assert(sizeof(Sample) == 128);

// A sampler is never freed, so its thread may run until the process ends.
class Sampler {
 public:
  // The calling thread becomes the *main* thread. `cpu_stat` is the path of that file in the cgroup
  // that limits this process, or empty. Needs the GIL.
  Sampler(const Ring& ring, std::atomic<int64_t>& count, std::span<Sample> samples,
          FrameTable table, const std::string& cpu_stat);

  void sample_now();                   // only the main thread
  void on_collection(bool has_begun);  // the garbage collector calls it, with the GIL

 private:
  // Totals since the thread or its cgroup started.
  struct Usage {
    double time_s = 0, cpu_s = 0, process_cpu_s = 0, queued_s = 0, throttled_s = 0, gc_s = 0;
    uint32_t minor_faults = 0, major_faults = 0;
  };

  void run();
  void watch(PythonThread thread);
  void sample(bool all_threads);
  void sample_others(const Sample& main, bool all_threads);
  Usage measure(Sample::State& state);
  void append(Sample sample, PythonThread thread);

  const Ring& ring_;
  std::atomic<int64_t>& count_;
  const std::span<Sample> samples_;  // its length is a power of two
  std::atomic<Ticks> collecting_since_ = 0, collected_ = 0;

  std::mutex mutex_;  // guards the rest
  PythonStacks stacks_;
  PythonThread main_ = {};
  int stat_fd_ = -1, schedstat_fd_ = -1, cpu_stat_fd_;
  Usage usage_;
  std::map<int32_t, double> other_cpu_s_;  // by thread
};

}  // namespace hixl
