// Runs one collective at a time, and never blocks: `advance` does what it can, and returns.
//
// Across servers the windows are pipelined. A round's messages are received one window after they
// were sent, so that the next window's copies and reductions are done while they travel.
#pragma once

#include <map>

#include "collectives/across.hpp"
#include "collectives/within.hpp"

namespace hixl {

class Executor {
 public:
  enum Outcome { kRunning, kFinished, kMismatch };

  // The most bytes of each piece that one window holds, in a group of `size` ranks on several
  // servers.
  static size_t window_bytes(size_t size);

  Executor(const Topology& topology, const Table& table, bool strict, Lockstep& lockstep,
           PeerMemory& memory, Links& links, WaitTimes& wait_times)
      : topology_(topology),
        table_(table),
        strict_(strict),
        within_(topology, lockstep, memory, wait_times),
        across_(topology, links, wait_times) {}

  // Call one of these three, then call `advance` until the outcome is not `kRunning`. If `advance`
  // throws, or the caller stops early, the ranks are out of step and the executor is unusable.
  void start(const Request& request);
  void start_local_barrier();  // see `WithinServer::local_barrier`
  void start_exchange(AcrossServers::Packets& packets);
  // Either all ranks get `kMismatch` or none does. After a mismatch, no output has been written.
  Outcome advance();

  int awaited() const;  // the rank that `advance` is waiting for, or -1
  bool awaits_server() const { return within_.awaited() >= 0; }
  void watch(Watchlist& list) { within_.watch(), across_.watch(list); }

 private:
  enum class Phase { barrier, windows, ending, local_barrier, exchange };
  // The part of a widened result that the caller asked for: `count` ranges, `stride` bytes apart.
  struct Excerpt {
    size_t offset = 0, nbytes = 0, stride = 0, count = 0;
  };

  void copy_input_if_overwritten();
  Algorithm choose_algorithm() const;
  void widen();
  const Plan& plan_for(Operation operation, Algorithm algorithm, int root);
  void begin(const Plan& plan);
  bool run_windows();
  bool advance_round(const Round& round, size_t lag);
  void copy_excerpt() const;

  const Topology& topology_;
  const Table& table_;
  const bool strict_;
  WithinServer within_;
  AcrossServers across_;
  // By operation, algorithm and root.
  std::array<std::array<std::map<int, Plan>, 2>, kNumOperations> plans_;

  Phase phase_ = Phase::windows;
  Request after_barrier_;
  const Plan* plan_ = nullptr;
  Choice choice_;
  Run run_;
  size_t num_windows_ = 0;
  // Each round works on window `time_ - lag_`, where `lag_` is the number of earlier rounds that
  // cross between servers.
  size_t time_ = 0;
  size_t round_ = 0, lag_ = 0;
  bool has_sent_ = false;

  Span output_;  // the caller's output, if the request was widened
  Excerpt excerpt_;
  std::vector<std::byte> scratch_, wide_output_, input_copy_;
  AcrossServers::Packets* packets_ = nullptr;
};

}  // namespace hixl
