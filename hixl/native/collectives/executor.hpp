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

  // Of each piece, in a group of so many ranks on several servers.
  static size_t window_bytes(size_t size);

  Executor(const Topology& topology, const Table& table, bool strict, Lockstep& lockstep,
           PeerMemory& memory, Links& links, WaitTimes& wait_times)
      : topology_(topology),
        table_(table),
        strict_(strict),
        within_(topology, lockstep, memory, wait_times),
        across_(topology, links, wait_times) {}

  // One of these, and then `advance` until the outcome is no longer `kRunning`. After an exception,
  // or if that is given up, the ranks are out of step and the executor must not be used again.
  void start(const Request& request);
  void start_meeting();  // see `WithinServer::meet`
  void start_exchange(AcrossServers::Parcels& parcels);
  // A mismatch is the outcome on all ranks or on none. No output has then been written.
  Outcome advance();

  int awaited() const;  // the rank that `advance` is waiting for, or -1
  bool awaits_server() const { return within_.awaited() >= 0; }
  void watch(Watchlist& list) { within_.watch(), across_.watch(list); }

 private:
  enum class Phase { barrier, windows, ending, meeting, exchange };
  // Of a larger result, `count` parts that lie `stride` apart make the output.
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
  size_t time_ = 0;  // a round works on this window, less the rounds across servers before it
  size_t round_ = 0, lag_ = 0;
  bool has_sent_ = false;

  Span output_;  // the caller's, where the request has been widened
  Excerpt excerpt_;
  std::vector<std::byte> scratch_, wide_output_, input_copy_;
  AcrossServers::Parcels* parcels_ = nullptr;
};

}  // namespace hixl
