// Appends records to a process's trace. `hixl/trace/ring.py` lays out the memory, and reads it.
//
// A lock allows one writer at a time. A record is written before the count is increased, so another
// process can read the ring at any moment, even after this process has been killed. A fence orders
// each write after the previous count, so a reader can tell from the count that a record may have
// been overwritten.
//
// tests/native/models/trace_ring.py is a separate model of this protocol: change the two together.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "base/spin_lock.hpp"
#include "trace/run_queue.hpp"
#include "trace/ticks.hpp"

namespace hixl {

enum Status : uint8_t { kOpen, kSucceeded };  // Python defines the values for failures

enum Path : uint8_t { kShm = 1, kZmq };  // Python defines more

constexpr uint8_t kFirstMark = 6;  // operations of this kind and above never block a rank

struct Record {
  Ticks arrival, end;  // while the record is open, `end` is when it was last seen waiting, or 0
  int64_t sequence, nbytes, amount;
  int32_t step, group, peer;
  uint16_t name, detail;
  uint8_t kind, path, status;
  uint8_t queued;  // the share of the time since the last operation spent without a core, in 255ths
  bool is_background;
  uint8_t unused[3];
};
static_assert(sizeof(Record) == 64);

struct Wait {
  int64_t operation;  // the index of its operation's record
  int32_t peer;
  float waited_s, transit_s, nbytes;
};

struct Totals {
  int64_t count, nbytes;
  Ticks ticks;
};

struct Ring {
  struct Counts {
    std::atomic<int64_t> operations, waits;
  };

  Counts& counts;
  std::span<Totals> totals;      // by kind
  std::span<Record> operations;  // the length of both rings is a power of two
  std::span<Wait> waits;
  std::span<double> waited_s;  // the total wait for each peer
  std::atomic<int32_t> step = -1;
  std::atomic<bool> is_on = true;
  std::atomic<int64_t> clock_offset_ns = 0;
  RunQueue run_queue = {};
  SpinLock lock = {};

  // An estimate of the wall-clock time on the coordinator's host.
  int64_t job_time_ns() const {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    return std::chrono::nanoseconds(now).count() + clock_offset_ns;
  }
};

// An operation and its position in the ring. An entry can be begun again for a similar operation.
class Entry {
 public:
  Entry(Ring& ring, Record like) : operation(like), ring_(&ring) {}

  void begin(Ticks arrival = 0) {
    if (!ring_->is_on) return;
    operation.arrival = arrival ? arrival : ticks();
    operation.step = ring_->step;
    const auto [seconds, queued_s] = measure_run_queue(operation.arrival);
    operation.queued = seconds > 0 ? 255 * queued_s / seconds : 0;
    const std::lock_guard guard(ring_->lock);
    index_ = ring_->counts.operations.load(std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_release);
    slot(index_) = operation;
    ring_->counts.operations.store(index_ + 1, std::memory_order_release);
    __builtin_prefetch(&slot(index_ + 2), 1);
  }

  // A long operation calls this periodically, to record that it is alive and which peer it awaits.
  void still_waiting(int32_t peer) {
    if (!is_open()) return;
    operation.peer = peer;
    const std::lock_guard guard(ring_->lock);
    rewrite(ticks(), kOpen);
  }

  // Only the first call counts.
  void end(uint8_t status, Ticks now = 0) {
    if (!is_open()) return;
    now = now ? now : ticks();
    measure_run_queue(now);
    const std::lock_guard guard(ring_->lock);
    rewrite(now, status);
    Totals& totals = ring_->totals[operation.kind];
    ++totals.count, totals.ticks += now - operation.arrival;
    if (status == kSucceeded) totals.nbytes += operation.nbytes;
    index_ = -1;
  }

  void add_wait(int32_t peer, double waited_s, double transit_s, double nbytes) {
    if (!is_open()) return;
    const std::lock_guard guard(ring_->lock);
    const int64_t count = ring_->counts.waits.load(std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_release);
    ring_->waits[count & (ring_->waits.size() - 1)] = {index_, peer, float(waited_s),
                                                       float(transit_s), float(nbytes)};
    ring_->counts.waits.store(count + 1, std::memory_order_release);
    if (size_t(peer) < ring_->waited_s.size()) ring_->waited_s[peer] += waited_s;
  }

  RunQueue::Interval measure_run_queue(Ticks now) {
    const bool blocks_rank = operation.kind < kFirstMark && !operation.is_background;
    return blocks_rank ? ring_->run_queue.measure(now) : RunQueue::Interval{};
  }

  const Ring& ring() const { return *ring_; }

  Record operation;

 private:
  bool is_open() const { return index_ >= 0 && ring_->is_on; }

  Record& slot(int64_t index) const {
    return ring_->operations[index & (ring_->operations.size() - 1)];
  }

  // Updates the record, unless other threads have overwritten it meanwhile. `end` and `status` are
  // arguments, not fields of `operation`: to copy fields that were just stored, the processor would
  // wait for all earlier stores, which include the operation's last data copy.
  void rewrite(Ticks end, uint8_t status) {
    const size_t age = ring_->counts.operations.load(std::memory_order_relaxed) - index_;
    if (age > ring_->operations.size()) return;
    Record& record = slot(index_) = operation;
    record.end = end;
    std::atomic_ref(record.status).store(status, std::memory_order_release);
  }

  Ring* ring_;
  int64_t index_ = -1;
};

// How long the running step of a group has waited for each member. Only that step's thread uses it.
class WaitTimes {
 public:
  struct PeerWait {
    double waited_s = 0;
    double transit_s = 0;  // the part of the wait that came after the peer had sent
    double nbytes = 0;
  };

  static constexpr double kNoticeableS = 50e-6;  // a shorter wait is not worth recording

  WaitTimes(Entry& entry, std::vector<int32_t> members)
      : entry_(entry), members_(std::move(members)), by_peer_(members_.size()) {}

  int32_t member(size_t peer) const { return members_[peer]; }  // the peer's rank in the job
  int64_t job_time_ns() const { return entry_.ring().job_time_ns(); }
  double queued_s(Ticks now) {
    return entry_.measure_run_queue(now).queued_s;
  }  // since the last call

  void add(size_t peer, PeerWait more) {
    PeerWait& wait = by_peer_.at(peer);
    wait = {wait.waited_s + more.waited_s, wait.transit_s + more.transit_s,
            wait.nbytes + more.nbytes};
    is_empty_ = false;
  }

  const std::vector<PeerWait>& by_peer() const { return by_peer_; }

  void flush() {
    if (is_empty_) return;
    for (size_t peer = 0; peer < by_peer_.size(); ++peer) {
      const auto [waited_s, transit_s, nbytes] = std::exchange(by_peer_[peer], {});
      if (waited_s > 0) entry_.add_wait(members_[peer], waited_s, transit_s, nbytes);
    }
    is_empty_ = true;
  }

  // Only for the fault injector: counts the bytes received from each peer. -1 means no message.
  void count(size_t peer, size_t nbytes) {
    if (!received_.empty()) received_[peer] = std::max<int64_t>(0, received_[peer]) + nbytes;
  }
  // Returns the counts since the last call. The first call starts the counting.
  std::vector<int64_t> take_counts() {
    return std::exchange(received_, std::vector<int64_t>(members_.size(), -1));
  }

 private:
  Entry& entry_;
  std::vector<int32_t> members_;
  std::vector<PeerWait> by_peer_;
  std::vector<int64_t> received_;
  bool is_empty_ = true;
};

}  // namespace hixl
