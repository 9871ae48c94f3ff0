// The shared memory through which the ranks of one server run their collectives.
//
// The ranks advance in lockstep, one *tick* at a time. In a tick a rank copies what it offers
// into the *lanes* of its *slot*, posts the tick's number, waits until all peers have posted it,
// and then reads their lanes. Each rank alternates between two slots: a peer posts tick t + 1 only
// after it has read tick t, so once I have seen that, the slot of tick t is free for tick t + 2.
//
// What has a single reader goes through *pair lanes* instead. Each pair of ranks has two, and
// trades them after every use. A rank then writes to the lines that it has just read, which its own
// cache holds, where otherwise every line would cross between the cores twice.
//
// Large arrays are *lent* rather than copied: the lane says where they lie, and peers read them
// there. No rank ever writes to another's memory, so a stalled peer cannot damage anything late.
// Ranks are numbered within the server.
#pragma once

#include "base/wait.hpp"
#include "trace/trace.hpp"
#include "transport/channel.hpp"
#include "transport/doorbell.hpp"

namespace hixl {

class Lockstep {
 public:
  enum Contents : uint32_t { kNothing = 0, kCopies = 1, kLoans = 2 };  // of a slot's lanes
  struct Slot {
    Word tick;
    Contents contents;
    uint64_t digest;
    std::byte nook[48];  // a tiny payload shares the cache line that peers are watching
    Word stamped;        // the tick that was posted at `stamp`; written only when somebody sleeps
    std::atomic<Ticks> stamp;
  };

  static size_t shared_bytes(size_t size, size_t slot_bytes);

  // `shared` holds `shared_bytes` zeroed bytes that all ranks of the server have mapped.
  // `server` gives their ranks in the group, by which waits are added to the `wait_times`.
  Lockstep(std::byte* shared, size_t rank, std::vector<int> server, size_t slot_bytes, bool crowded,
           WaitTimes& wait_times, const Doorbell& doorbell, Activity& activity);

  // A tick is: begin it, write my slot and lanes, post, wait until all have posted, read theirs.
  void begin_tick() { ++tick_; }
  Slot& slot(size_t rank) const;
  std::byte* lanes(size_t rank) const;
  // After a tick that used these, every rank trades, once it has read.
  std::byte* pair_lane(size_t writer, size_t reader) const;
  void trade() { is_traded_ = !is_traded_; }
  void post();
  bool have_all_posted();
  // Of a tick that not all have posted.
  size_t awaited() const { return awaited_; }
  void watch();

  // A rank that gives up in the middle of a collective may overwrite what it has lent. So it
  // *deserts*, and whoever has read lent memory asks for a deserter before trusting the bytes.
  void desert();
  int deserter() const;  // or -1

  // On a crowded host, where ranks outnumber cores, spinning may keep the peer from running.
  void note_core();
  bool may_need_my_core(size_t peer) const;
  bool is_core_wanted() const;  // by a rank that has yet to post this tick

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
  bool is_traded_ = false;

  size_t awaited_ = 0;
  bool has_missed_ = false;                     // the awaited peer was not there at the first look
  Ticks waiting_since_ = 0, asleep_since_ = 0;  // in this tick, and for that peer
};

}  // namespace hixl
