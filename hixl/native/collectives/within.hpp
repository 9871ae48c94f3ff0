// Runs the rounds of a plan that stay within a server. lockstep.hpp defines the terms.
#pragma once

#include "collectives/lockstep.hpp"
#include "collectives/peer_memory.hpp"
#include "collectives/run.hpp"

namespace hixl {

class WithinServer {
 public:
  WithinServer(const Topology& topology, Lockstep& lockstep, PeerMemory& memory,
               WaitTimes& wait_times)
      : topology_(topology), lockstep_(lockstep), memory_(memory), wait_times_(wait_times) {}

  void begin(const Run& run, size_t window_length);
  // How many elements of each offer a lane holds. This depends only on the plan and the counts, so
  // all ranks of the server compute the same number.
  size_t chunk() const { return chunk_; }
  // These return whether they have finished. If not, call them again.
  bool advance(Run& run, const Round& round, size_t window);
  // A lender may reuse its memory when the call returns, so it waits until all peers have read it.
  bool return_loans() { return !has_loans_ || local_barrier_in_new_tick(); }
  // Posts a tick that the caller has begun and filled, and waits until all peers have posted it.
  bool local_barrier();

  int awaited() const;
  void watch();

 private:
  bool local_barrier_in_new_tick();
  Run::Range first_chunk(Run::Range range) const {
    return {range.window, range.start, std::min(range.stop, range.start + chunk_)};
  }
  void offer(const Run& run, const Round& round, Run::Range rest);
  bool should_lend(const Run& run, const Round& round, Run::Range range) const;
  bool take(const Run& run, const Round& round, const Round::Step& step, Run::Range range);
  std::byte* lane(const Round& round, size_t writer, size_t index) const;
  bool on_unreadable_loan(size_t peer, Loan loan);
  bool stall_for(int peer) { return lost_ = peer, false; }

  const Topology& topology_;
  Lockstep& lockstep_;
  PeerMemory& memory_;
  WaitTimes& wait_times_;

  size_t chunk_ = 0, lane_bytes_ = 0;
  bool uses_pair_lanes_ = false, is_inline_ = false, is_large_ = false, has_loans_ = false;
  size_t num_done_ = 0;  // elements of the current window
  bool is_posted_ = false;
  size_t num_taken_ = 0;  // steps of the current tick
  int missing_ = -1;      // a rank whose lent memory could not be read
  int lost_ = -1;  // a rank that abandoned the run; only a failure of the group ends this wait
  std::vector<const std::byte*> operands_;
};

}  // namespace hixl
