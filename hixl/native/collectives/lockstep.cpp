#include "collectives/lockstep.hpp"

#include <algorithm>
#include <stdexcept>

#include "base/span.hpp"

namespace hixl {

namespace {
constexpr size_t kMaxRanks = 1024;
constexpr size_t kPage = 4096;  // the space for a slot's header, so that lanes start on a page
constexpr size_t kHeadBytes = 4 * kPage;

// Two ranks need no pair lanes: they swap the lanes of their slots at every tick.
size_t pair_lane_bytes(size_t size, size_t slot_bytes) {
  return size > 2 ? slot_bytes / size / kCacheLine * kCacheLine : 0;
}
}  // namespace

struct Lockstep::Shared {
  alignas(kCacheLine) Word slept_in[2];  // by parity: the latest tick in which a rank went to sleep
  Word abandoned_by;                     // 1 + a rank that abandoned a run, or 0
  // The core on which each rank last ran.
  alignas(kCacheLine) std::atomic<uint16_t> cores[kMaxRanks];
  Word sleeps_for[kMaxRanks];  // 1 + the awaited rank, or 0
  std::atomic<uint64_t> doorbells[kMaxRanks];
};

size_t Lockstep::shared_bytes(size_t size, size_t slot_bytes) {
  const size_t pair_lanes = size * size * pair_lane_bytes(size, slot_bytes);
  return round_up(kHeadBytes + 2 * size * (kPage + slot_bytes) + pair_lanes, kPage);
}

Lockstep::Lockstep(std::byte* shared, size_t rank, std::vector<int> server, size_t slot_bytes,
                   bool crowded, WaitTimes& wait_times, const Doorbell& doorbell,
                   Activity& activity)
    : shared_(reinterpret_cast<Shared*>(shared)),
      server_(std::move(server)),
      rank_(rank),
      size_(server_.size()),
      slot_bytes_(slot_bytes),
      pair_bytes_(pair_lane_bytes(size_, slot_bytes)),
      crowded_(crowded),
      wait_times_(wait_times),
      doorbell_(doorbell),
      activity_(activity) {
  static_assert(sizeof(Shared) <= kHeadBytes && sizeof(Slot) <= kPage);
  if (size_ > kMaxRanks) throw std::invalid_argument("a server holds at most 1,024 ranks");
  shared_->doorbells[rank].store(doorbell.name());
}

Lockstep::Slot& Lockstep::slot(size_t rank) const {
  const size_t offset = kHeadBytes + (2 * rank + tick_ % 2) * (kPage + slot_bytes_);
  return *reinterpret_cast<Slot*>(reinterpret_cast<std::byte*>(shared_) + offset);
}

std::byte* Lockstep::lanes(size_t rank) const {
  const size_t index = size_ == 2 ? (rank + tick_) % 2 : 2 * rank + tick_ % 2;
  return reinterpret_cast<std::byte*>(shared_) + kHeadBytes + kPage + index * (kPage + slot_bytes_);
}

std::byte* Lockstep::pair_lane(size_t writer, size_t reader) const {
  const size_t index = is_swapped_ ? writer * size_ + reader : reader * size_ + writer;
  const size_t first = kHeadBytes + 2 * size_ * (kPage + slot_bytes_);
  return reinterpret_cast<std::byte*>(shared_) + first + index * pair_bytes_;
}

void Lockstep::post() {
  note_core();
  __builtin_prefetch(&slot(rank_ == 0 && size_ > 1));  // the first slot that this rank will poll
  slot(rank_).tick.store(tick_);
  if (shared_->slept_in[tick_ % 2].load() == tick_) wake_sleepers();
  awaited_ = 0, waiting_since_ = 0, ++activity_;
}

void Lockstep::wake_sleepers() {
  Slot& mine = slot(rank_);
  mine.stamp.store(ticks(), std::memory_order_relaxed);
  mine.stamped.store(tick_, std::memory_order_release);
  for (size_t peer = 0; peer < size_; ++peer) {
    uint32_t me = rank_ + 1;
    Word& theirs = shared_->sleeps_for[peer];
    if (theirs.load() == me && theirs.compare_exchange_strong(me, 0)) {
      doorbell_.ring(shared_->doorbells[peer].load());
    }
  }
}

// Either the awaited rank sees these stores after it has posted, or the sleeper sees that rank's
// tick when it tries once more before it sleeps.
void Lockstep::watch() {
  shared_->sleeps_for[rank_].store(awaited_ + 1);
  shared_->slept_in[tick_ % 2].store(tick_);
  if (asleep_since_ == 0) wait_times_.queued_s(asleep_since_ = ticks());
}

// The first attempt polls for a microsecond or two. Ranks that run at the same pace post within
// that time, and this loop notices them sooner than the loop in `Progress` would.
bool Lockstep::has_posted(const Word& theirs) const {
  constexpr int kNumPolls = 64;
  for (int count = 0; theirs.load() != tick_; ++count, relax()) {
    if (count == 0 ? has_missed_ || is_core_wanted() : count == kNumPolls) return false;
  }
  return true;
}

bool Lockstep::have_all_posted() {
  for (; awaited_ < size_; ++awaited_, ++activity_) {
    if (awaited_ == rank_) continue;
    if (!has_posted(slot(awaited_).tick)) {
      if (waiting_since_ == 0) waiting_since_ = ticks();
      has_missed_ = true;
      return false;
    }
    if (waiting_since_ != 0) record_wait();
  }
  return true;
}

// Records the wait for `awaited_`. The wait counts for every peer that was late, not only for the
// first one polled. A polling rank sees a tick at once, so only a rank that slept has a transit
// time.
void Lockstep::record_wait() {
  const Slot& theirs = slot(awaited_);  // not reused until this rank posts the next tick
  const Ticks now = std::exchange(has_missed_, false) ? ticks() : 0;
  const bool may_be_stamped = shared_->slept_in[tick_ % 2].load() == tick_;
  const bool is_stamped = may_be_stamped && theirs.stamped.load(std::memory_order_acquire) == tick_;
  const Ticks posted = is_stamped ? theirs.stamp.load(std::memory_order_relaxed) : now;
  const double late_s = (posted - waiting_since_) * tick_s_;
  if (late_s >= WaitTimes::kNoticeableS) wait_times_.add(server_[awaited_], {late_s});
  if (const Ticks asleep = std::exchange(asleep_since_, 0)) {
    const double waking_s = (now - std::max(asleep, posted)) * tick_s_;
    const double transit_s = std::max(0.0, waking_s - wait_times_.queued_s(now));
    wait_times_.add(server_[awaited_], {transit_s, transit_s});
  }
}

void Lockstep::abandon() {
  shared_->abandoned_by.store(rank_ + 1);
  // A peer that reads any later write of this rank also sees the store above.
  std::atomic_thread_fence(std::memory_order_release);
}

int Lockstep::abandoned_by() const {
  // The earlier reads of lent memory must complete before the load below.
  std::atomic_thread_fence(std::memory_order_acquire);
  return int(shared_->abandoned_by.load()) - 1;
}

void Lockstep::note_core() {
  if (!crowded_) return;
  const uint16_t core = sched_getcpu();
  if (shared_->cores[rank_].load(std::memory_order_relaxed) != core) shared_->cores[rank_] = core;
}

bool Lockstep::may_need_my_core(size_t peer) const {
  return crowded_ && shared_->cores[peer].load(std::memory_order_relaxed) == sched_getcpu();
}

bool Lockstep::is_core_wanted() const {
  for (size_t peer = awaited_; crowded_ && peer < size_; ++peer) {
    if (may_need_my_core(peer) && slot(peer).tick.load() != tick_) return true;
  }
  return false;
}

}  // namespace hixl
