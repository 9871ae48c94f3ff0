// Runs one rank's part of a plan among the ranks of one server.
//
// The ranks advance in lockstep, one *tick* at a time. In a tick a rank copies what it offers
// into its *slot*, posts the tick's number, waits until all peers have posted it, and then reads
// their slots. Each rank alternates between two slots: a peer posts tick t + 1 only after it has
// read tick t, so once I have seen that, the slot of tick t is free for tick t + 2.
//
// What has a single reader goes through *pair lanes* instead. Each pair of ranks has two, and
// trades them after every use. A rank then writes to the lines that it has just read, which its own
// cache holds, where otherwise every line would cross between the cores twice.
//
// Device memory is *lent* rather than copied: the slot says where it lies, and peers read it
// there. No rank ever writes to another's memory, so a stalled peer cannot damage anything late.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <vector>

#include "kernels.hpp"
#include "trace.hpp"
#include "wait.hpp"

namespace hixl {

enum Space : uint8_t { kInput, kOutput, kScratch, kNumSpaces };

// Counts are in elements and offsets in bytes. Ranks are numbered within the server.
struct Place {
  Space space;
  size_t offset;
};

struct Offer {
  Place place;
  size_t count;
  size_t itemsize;
  size_t lane;  // of the slot; or, with pair lanes, the reader's rank
};

struct Source {
  size_t rank;
  size_t lane;  // as that rank's offer gives it
  Place place;
};

struct Step {
  Place target;
  size_t count;
  std::vector<Source> sources;
  Kernel kernel;  // with no `reduce`, a copy of the one source
};

struct Round {
  std::vector<Offer> offers;
  std::vector<Step> steps;
  bool pairs = false;  // whether it uses pair lanes
};

struct Program {
  std::vector<Round> rounds;
  size_t chunk;       // elements of each offer that cross in one tick
  size_t lane_bytes;  // room in the slot for each offer
  size_t num_lanes;   // the most offers that any rank makes in a round
  size_t num_ranks;   // of the whole group, which an average divides by
  bool lends;
  bool streams;
};

// Where a buffer lies in its owner's device memory. Segment 0 is ordinary memory.
struct Loan {
  uint64_t segment = 0;
  uint64_t offset = 0;
};

struct Buffer {
  std::byte* data = nullptr;
  Loan loan;
};

using Buffers = std::array<Buffer, kNumSpaces>;

class Executor {
 public:
  // Called after each nap spent waiting for `peer`. It throws to end the wait.
  using OnIdle = std::function<void(size_t peer, double waited_s)>;
  // Maps a peer's segment. The address must stay valid until `forget_borrowed` is called.
  using Borrow = std::function<const std::byte*(size_t peer, uint64_t segment)>;

  static size_t shared_bytes(size_t size, size_t slot_bytes);

  // `shared` holds `shared_bytes` zeroed bytes that all ranks of the server have mapped.
  // `server` gives their ranks in the group, by which waits are added to the `tally`.
  Executor(std::byte* shared, size_t rank, std::vector<size_t> server, size_t slot_bytes,
           bool crowded, Tally& tally, OnIdle on_idle, Borrow borrow);

  // Runs every round on elements [start, stop) of each span; scratch spans begin at `start`.
  // Returns false on all ranks, with nothing written, unless all gave the same `digest`.
  // After an exception the ranks are out of step, and the executor must not be used again.
  bool run(const Program& program, uint64_t digest, const Buffers& buffers, size_t start,
           size_t stop);

  // For traffic that no plan describes, once all ranks have agreed to it. A tick is: begin it,
  // write my lanes, meet, read the peers' lanes. My own may be rewritten as soon as we have met.
  void begin_tick() { ++tick_; }
  std::byte* lanes(size_t rank) const;
  // After a tick that used these, every rank trades, once it has read.
  std::byte* pair_lane(size_t writer, size_t reader) const;
  void trade() { is_traded_ = !is_traded_; }
  // Posts the tick, and waits until every peer has done so.
  void meet();
  // A lender may reuse its memory when it returns, so it waits until everyone has read.
  void return_loans();

  // A rank that gives up in the middle of `body` may overwrite what it has lent, so it must fail
  // its peers too.
  template <class Body>
  void or_desert(Body body) {
    try {
      body();
      stay_if_deserted();
    } catch (...) {
      desert();
      throw;
    }
  }

  size_t rank() const { return rank_; }
  size_t size() const { return size_; }
  size_t slot_bytes() const { return slot_bytes_; }
  size_t pair_bytes() const { return pair_bytes_; }  // of one pair lane; 0 if there are none
  void forget_borrowed() { borrowed_.assign(size_, {}); }

 private:
  struct Shared;
  struct Slot;
  class Run;

  Slot& slot(size_t rank) const;
  bool core_is_wanted() const;
  void desert();
  void stay_if_deserted();
  void await(size_t peer, Word& word, uint32_t old);
  Ticks sleep_for(size_t peer, uint32_t seen, double stall_s);
  Ticks posted_at(size_t peer, Ticks otherwise) const;

  Shared* const shared_;
  const std::vector<size_t> server_;
  const size_t rank_, size_, slot_bytes_, pair_bytes_;
  const bool crowded_;
  const double tick_s_ = seconds_per_tick();
  Tally& tally_;
  const OnIdle on_idle_;
  const Borrow borrow_;
  uint32_t tick_ = 0;
  bool is_traded_ = false;

  struct Borrowed {
    uint64_t segment = 0;
    const std::byte* base = nullptr;
  };
  std::vector<std::array<Borrowed, kNumSpaces>> borrowed_;  // the last segment seen, by peer
  std::vector<const std::byte*> operands_;
};

}  // namespace hixl
