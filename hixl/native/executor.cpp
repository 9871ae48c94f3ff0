#include "executor.hpp"

#include <algorithm>
#include <stdexcept>
#include <thread>

namespace hixl {

namespace {
constexpr size_t kMaxRanks = 1024;
constexpr size_t kPage = 4096;          // what each header is given, so that lanes start on a page
constexpr double kNoticeableS = 50e-6;  // a shorter wait is not worth the cost of recording it

// Two ranks have no pair lanes: they trade those of their slots, at every tick.
size_t pair_lane_bytes(size_t size, size_t slot_bytes) {
  return size > 2 ? slot_bytes / size / kCacheLine * kCacheLine : 0;
}
}  // namespace

struct Executor::Shared {
  alignas(kCacheLine) Word sleepers;
  alignas(kCacheLine) std::atomic<uint16_t> cores[kMaxRanks];  // where each rank last ran
  alignas(kCacheLine) Word deserter;  // 1 + a rank that left in the middle of a run, or 0
};

struct Executor::Slot {
  Word tick;
  uint32_t lent;  // a bit for each space that peers should read in place
  uint64_t digest;
  std::byte nook[48];  // a tiny payload shares the cache line that peers are watching
  Loan loans[kNumSpaces];
  Word stamped;  // the tick that was posted at `stamp`; written only when somebody sleeps
  std::atomic<Ticks> stamp;
};

// One call of `run`. A *pass* takes the same chunk of every span through all the rounds, while
// that chunk is still in the cache.
class Executor::Run {
 public:
  Run(Executor& executor, const Program& program, const Buffers& buffers, size_t start, size_t stop)
      : executor_(executor), program_(program), buffers_(buffers), start_(start), stop_(stop) {}

  bool go(uint64_t digest) {
    bool anyone_lent = false;
    do {
      for (const Round& round : program_.rounds) {
        offer(round, digest);
        executor_.meet();
        for (size_t rank = 0; rank < executor_.size_; ++rank) {
          if (executor_.slot(rank).digest != digest) return false;
          anyone_lent |= executor_.slot(rank).lent != 0;
        }
        for (const Step& step : round.steps) take(round, step);
        if (round.pairs) executor_.trade();
      }
      position_ += program_.chunk;
    } while (position_ < stop_);
    if (anyone_lent) executor_.return_loans();
    return true;
  }

 private:
  std::byte* lane(const Round& round, size_t rank, size_t index) const {
    if (round.pairs) return executor_.pair_lane(rank, index);
    std::byte* lanes = executor_.slot(rank).nook;
    if (program_.num_lanes * program_.lane_bytes > sizeof(Slot::nook)) {
      lanes = executor_.lanes(rank);
    }
    return lanes + index * program_.lane_bytes;
  }

  size_t in_this_pass(size_t count) const {
    return std::min({program_.chunk, count - std::min(count, position_), stop_ - position_});
  }

  size_t offset_of(Place place, size_t itemsize) const {
    return place.offset + (place.space == kScratch ? position_ - start_ : position_) * itemsize;
  }

  std::byte* own(Place place, size_t itemsize) const {
    return buffers_[place.space].data + offset_of(place, itemsize);
  }

  // Memory that this round overwrites cannot be lent: peers would see the new bytes.
  uint32_t lendable_spaces(const Round& round) const {
    uint32_t spaces = 0;
    for (const Offer& offer : round.offers) {
      if (buffers_[offer.place.space].loan.segment != 0) spaces |= 1 << offer.place.space;
    }
    if (spaces == 0) return 0;
    for (const Offer& offer : round.offers) {
      const std::byte* const offered = own(offer.place, offer.itemsize);
      for (const Step& step : round.steps) {
        const std::byte* const written = own(step.target, step.kernel.target_itemsize);
        if (offered < written + in_this_pass(step.count) * step.kernel.target_itemsize &&
            written < offered + in_this_pass(offer.count) * offer.itemsize &&
            !changes_nothing(step)) {
          return 0;
        }
      }
    }
    return spaces;
  }

  bool changes_nothing(const Step& step) const {
    const Source& source = step.sources[0];
    return !step.kernel.reduces() && source.rank == executor_.rank_ &&
           own(source.place, 1) == own(step.target, 1);
  }

  void offer(const Round& round, uint64_t digest) {
    executor_.begin_tick();
    Slot& slot = executor_.slot(executor_.rank_);
    const uint32_t lent = lendable_spaces(round);
    for (const auto& [place, count, itemsize, lane] : round.offers) {
      if (lent >> place.space & 1) {
        slot.loans[place.space] = buffers_[place.space].loan;
      } else if (const size_t nbytes = in_this_pass(count) * itemsize) {
        kernels_.copy(this->lane(round, executor_.rank_, lane), own(place, itemsize), nbytes);
      }
    }
    slot.lent = lent;
    slot.digest = digest;
  }

  const std::byte* locate(const Round& round, const Source& source, size_t itemsize) {
    if (source.rank == executor_.rank_) return own(source.place, itemsize);
    Slot& slot = executor_.slot(source.rank);
    if (!(slot.lent >> source.place.space & 1)) return lane(round, source.rank, source.lane);

    const Loan loan = slot.loans[source.place.space];
    Borrowed& known = executor_.borrowed_[source.rank][source.place.space];
    if (known.segment != loan.segment) {
      known = {loan.segment, executor_.borrow_(source.rank, loan.segment)};
    }
    return known.base + loan.offset + offset_of(source.place, itemsize);
  }

  void take(const Round& round, const Step& step) {
    const size_t count = in_this_pass(step.count);
    if (count == 0 || changes_nothing(step)) return;
    auto& operands = executor_.operands_;
    operands.clear();
    for (const Source& source : step.sources) {
      operands.push_back(locate(round, source, step.kernel.source_itemsize));
    }
    std::byte* const target = own(step.target, step.kernel.target_itemsize);
    const size_t nbytes = count * step.kernel.target_itemsize;
    if (step.kernel.reduces()) {
      step.kernel(target, operands, count, program_.num_ranks);
    } else {
      (program_.streams ? kernels_.stream : kernels_.copy)(target, operands[0], nbytes);
      if (program_.streams) end_streams();
    }
  }

  const Kernels& kernels_ = fastest_kernels();
  Executor& executor_;
  const Program& program_;
  const Buffers& buffers_;
  const size_t start_, stop_;
  size_t position_ = start_;
};

size_t Executor::shared_bytes(size_t size, size_t slot_bytes) {
  return kPage + 2 * size * (kPage + slot_bytes) + size * size * pair_lane_bytes(size, slot_bytes);
}

Executor::Executor(std::byte* shared, size_t rank, std::vector<size_t> server, size_t slot_bytes,
                   bool crowded, Tally& tally, OnIdle on_idle, Borrow borrow)
    : shared_(reinterpret_cast<Shared*>(shared)),
      server_(std::move(server)),
      rank_(rank),
      size_(server_.size()),
      slot_bytes_(slot_bytes),
      pair_bytes_(pair_lane_bytes(size_, slot_bytes)),
      crowded_(crowded),
      tally_(tally),
      on_idle_(std::move(on_idle)),
      borrow_(std::move(borrow)),
      borrowed_(size_) {
  static_assert(sizeof(Shared) <= kPage && sizeof(Slot) <= kPage);
  if (size_ > kMaxRanks) throw std::invalid_argument("a server holds at most 1,024 ranks");
}

bool Executor::run(const Program& program, uint64_t digest, const Buffers& buffers, size_t start,
                   size_t stop) {
  bool agreed = false;
  or_desert([&] { agreed = Run(*this, program, buffers, start, stop).go(digest); });
  return agreed;
}

void Executor::return_loans() {
  begin_tick();
  meet();
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void Executor::desert() {
  shared_->deserter.store(rank_ + 1);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

// Until `on_idle` learns the cause, and throws it.
void Executor::stay_if_deserted() {
  if (const uint32_t deserter = shared_->deserter.load()) {
    Word never = 0;
    await(deserter - 1, never, 0);
  }
}

Executor::Slot& Executor::slot(size_t rank) const {
  const size_t offset = kPage + (2 * rank + tick_ % 2) * (kPage + slot_bytes_);
  return *reinterpret_cast<Slot*>(reinterpret_cast<std::byte*>(shared_) + offset);
}

std::byte* Executor::lanes(size_t rank) const {
  const size_t index = size_ == 2 ? (rank + tick_) % 2 : 2 * rank + tick_ % 2;
  return reinterpret_cast<std::byte*>(shared_) + 2 * kPage + index * (kPage + slot_bytes_);
}

std::byte* Executor::pair_lane(size_t writer, size_t reader) const {
  const size_t index = is_traded_ ? writer * size_ + reader : reader * size_ + writer;
  const size_t first = kPage + 2 * size_ * (kPage + slot_bytes_);
  return reinterpret_cast<std::byte*>(shared_) + first + index * pair_bytes_;
}

void Executor::meet() {
  if (crowded_) {
    const uint16_t core = sched_getcpu();
    if (shared_->cores[rank_].load(std::memory_order_relaxed) != core) shared_->cores[rank_] = core;
  }
  Slot& mine = slot(rank_);
  mine.tick.store(tick_);
  if (shared_->sleepers.load() != 0) {
    mine.stamp.store(ticks(), std::memory_order_relaxed);
    mine.stamped.store(tick_, std::memory_order_release);
    wake(mine.tick, shared_->sleepers);
  }

  Ticks since = 0;  // the clock is read only once a wait has grown long
  for (size_t peer = 0; peer < size_; ++peer) {
    Word& theirs = slot(peer).tick;
    const uint32_t seen = theirs.load(std::memory_order_acquire);
    const bool is_prompt = seen == tick_ || (!(crowded_ && core_is_wanted()) && spin(theirs, seen));
    const double stall_s = tally_.take_stall_s(server_[peer]);
    Ticks posted = 0;
    if (!is_prompt || stall_s > 0) {
      since = since ? since : ticks();
      const bool has_come = is_prompt || yield(theirs, seen);
      posted = has_come && stall_s == 0 ? ticks() : sleep_for(peer, seen, stall_s);
    }
    // Each late peer was waited for, and not only the first that I happened to look at.
    const double late_s = since ? (posted_at(peer, is_prompt ? 0 : posted) - since) * tick_s_ : 0;
    if (late_s >= kNoticeableS) tally_.add(server_[peer], {late_s});
  }
}

// Returns when the peer was seen to have posted. Whoever polls sees that at once, so only a sleeper
// has any transit to count.
Ticks Executor::sleep_for(size_t peer, uint32_t seen, double stall_s) {
  const Ticks asked = ticks();
  tally_.queued_s(asked);
  if (seen != tick_) await(peer, slot(peer).tick, seen);
  const Ticks posted = std::max(asked, posted_at(peer, ticks()));
  const double nap_s = std::chrono::duration<double>(kNap).count();
  for (double slept_s = 0; slept_s < stall_s; slept_s += nap_s) {
    if (slept_s > 0) on_idle_(peer, slept_s);
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(nap_s, stall_s - slept_s)));
  }
  const Ticks heard = ticks();
  const double transit_s = std::max(0.0, (heard - posted) * tick_s_ - tally_.queued_s(heard));
  tally_.add(server_[peer], {transit_s, transit_s});
  return posted;
}

// Of a peer that has posted this tick. It cannot use that slot again until I post the next.
Ticks Executor::posted_at(size_t peer, Ticks otherwise) const {
  const Slot& theirs = slot(peer);
  const bool is_stamped = theirs.stamped.load(std::memory_order_acquire) == tick_;
  return is_stamped ? theirs.stamp.load(std::memory_order_relaxed) : otherwise;
}

// Whether a rank that has yet to post this tick is waiting for the core that I am on.
bool Executor::core_is_wanted() const {
  const uint16_t core = shared_->cores[rank_].load(std::memory_order_relaxed);
  for (size_t peer = 0; peer < size_; ++peer) {
    if (shared_->cores[peer].load(std::memory_order_relaxed) == core &&
        slot(peer).tick.load(std::memory_order_relaxed) != tick_) {
      return true;
    }
  }
  return false;
}

void Executor::await(size_t peer, Word& word, uint32_t old) {
  const auto since = Clock::now();
  while (!nap(word, shared_->sleepers, old)) {
    on_idle_(peer, std::chrono::duration<double>(Clock::now() - since).count());
  }
}

}  // namespace hixl
