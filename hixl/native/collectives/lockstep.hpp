// The shared memory through which the ranks of one server run their collectives. Ranks are numbered
// within the server.
//
// The ranks advance in lockstep, one *tick* at a time. In a tick, a rank copies its data into the
// *lanes* (buffers) of its *slot*, posts the tick's number, waits until all peers have posted that
// number, and then reads their lanes. Each rank alternates between two slots. A peer posts tick t+1
// only after it has read tick t. So when all peers have posted t+1, the slot of tick t is free for
// tick t+2.
//
// Data that has a single reader goes through *pair lanes* instead. Each pair of ranks has two, and
// swaps them after every use. A rank then writes to the cache lines that it has just read, which
// are in its own cache. Without the swap, every cache line would move between the cores twice.
//
// Large arrays are *lent* instead of copied: the lane holds their location, and peers read them in
// place. No rank ever writes to another rank's arrays, so a stalled peer cannot corrupt them later.
//
// slots.py and wakeups.py in tests/native/models are separate models of this protocol: change them
// together with it.
#pragma once

#include "base/wait.hpp"
#include "trace/trace.hpp"
#include "transport/channel.hpp"
#include "transport/doorbell.hpp"

namespace hixl {

class Lockstep {
 public:
  enum Contents : uint32_t { kNothing = 0, kCopies = 1, kLoans = 2 };  // what a slot's lanes hold
  struct Slot {
    Word tick;
    Contents contents;
    uint64_t digest;
    std::byte inline_data[48];  // a tiny payload, in the cache line that peers poll
    Word stamped;  // the tick that was posted at time `stamp`; written only if a peer sleeps
    std::atomic<Ticks> stamp;
  };

  static size_t shared_bytes(size_t size, size_t slot_bytes);

  // `shared` holds `shared_bytes` zeroed bytes that all ranks of the server have mapped. `server`
  // lists those ranks by their rank in the group, which `wait_times` uses.
  Lockstep(std::byte* shared, size_t rank, std::vector<int> server, size_t slot_bytes, bool crowded,
           WaitTimes& wait_times, const Doorbell& doorbell, Activity& activity);

  // In each tick, a rank calls `begin_tick`, writes its own slot and lanes, calls `post`, waits
  // until `have_all_posted`, and then reads the lanes of its peers.
  void begin_tick() { ++tick_; }
  Slot& slot(size_t rank) const;
  std::byte* lanes(size_t rank) const;
  // After a tick that used pair lanes, every rank calls `swap_pair_lanes` when it has read its own.
  std::byte* pair_lane(size_t writer, size_t reader) const;
  void swap_pair_lanes() { is_swapped_ = !is_swapped_; }
  void post();
  bool have_all_posted();
  // While `have_all_posted` is false: the rank that is missing, and a request to be woken by it.
  size_t awaited() const { return awaited_; }
  void watch();

  // A rank that gives up in the middle of a collective may overwrite memory that it has lent, so it
  // calls `abandon` first. A rank that has read lent memory checks `abandoned_by` before it trusts
  // the bytes.
  void abandon();
  int abandoned_by() const;  // a rank, or -1

  // A host is *crowded* if it has more ranks than cores. Spinning there may keep a peer from
  // running.
  void note_core();
  bool may_need_my_core(size_t peer) const;
  bool is_core_wanted() const;  // by a rank that has not posted this tick yet

  size_t rank() const { return rank_; }
  size_t size() const { return size_; }
  bool is_crowded() const { return crowded_; }
  size_t slot_bytes() const { return slot_bytes_; }
  size_t pair_bytes() const { return pair_bytes_; }  // of one pair lane; 0 if there are none

 private:
  struct Shared;

  bool has_posted(const Word& theirs) const;
  void wake_sleepers();
  void record_wait();

  Shared* const shared_;
  const std::vector<int> server_;
  const size_t rank_, size_, slot_bytes_, pair_bytes_;
  const bool crowded_;
  const double tick_s_ = seconds_per_tick();
  WaitTimes& wait_times_;
  const Doorbell& doorbell_;
  Activity& activity_;
  uint32_t tick_ = 0;
  bool is_swapped_ = false;

  size_t awaited_ = 0;
  bool has_missed_ = false;  // the awaited peer had not posted at the first attempt
  // Since when this rank has waited in this tick, and slept for this peer.
  Ticks waiting_since_ = 0, asleep_since_ = 0;
};

}  // namespace hixl
