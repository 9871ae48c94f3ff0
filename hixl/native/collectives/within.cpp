#include "collectives/within.hpp"

namespace hixl {
namespace {

// All measured with `hixl bench`.
constexpr size_t kMaxLaneBytes = 256 << 10;       // so that a window stays in a core's own cache
constexpr size_t kPairLanesFromBytes = 256;       // smaller offers lie closer together in a slot
constexpr size_t kPastCacheFromBytes = 16 << 20;  // written by a whole server in one call

bool overlap(Bytes a, Bytes b) {
  return a.data() < b.data() + b.size() && b.data() < a.data() + a.size();
}

}  // namespace

void WithinServer::begin(const Run& run, size_t window_length) {
  const size_t itemsize = run.elements->itemsize, num_lanes = run.plan->num_lanes;
  lane_bytes_ = round_up(window_length * itemsize, sizeof(Loan)), chunk_ = window_length;
  uses_pair_lanes_ = lane_bytes_ >= kPairLanesFromBytes;
  is_inline_ = num_lanes * lane_bytes_ <= sizeof(Lockstep::Slot::inline_data);
  is_large_ = run.nbytes * lockstep_.size() >= kPastCacheFromBytes, has_loans_ = false;
  if (lane_bytes_ < kCacheLine) return;

  // A lane must also fit in a pair lane.
  const size_t share = lockstep_.slot_bytes() / num_lanes / kCacheLine * kCacheLine;
  lane_bytes_ = std::min({round_up(lane_bytes_, kCacheLine), kMaxLaneBytes, share});
  if (lane_bytes_ < window_length * itemsize) chunk_ = lane_bytes_ / itemsize;
  if (chunk_ == 0) throw std::invalid_argument("an element does not fit a lane");
}

// A tick moves one chunk. If all ranks lend their data, it moves the whole rest of the window.
bool WithinServer::advance(Run& run, const Round& round, size_t window) {
  Run::Range range = run.whole(window);
  const size_t start = range.start, stop = range.stop;
  do {
    range = {window, start + num_done_, stop};
    if (!is_posted_) offer(run, round, range);
    if (lost_ >= 0 || !lockstep_.have_all_posted()) return false;
    is_posted_ = false;

    uint32_t contents = Lockstep::kNothing;
    for (size_t peer = 0; peer < lockstep_.size(); ++peer) {
      run.compare(lockstep_.slot(peer).digest);
      contents |= lockstep_.slot(peer).contents;
    }
    if (!run.is_agreed_so_far) break;
    if (contents & Lockstep::kCopies) range = first_chunk(range);
    for (missing_ = -1; num_taken_ < round.steps.size(); ++num_taken_) {
      if (!take(run, round, round.steps[num_taken_], range)) return is_posted_ = true, false;
    }
    num_taken_ = 0;
    const bool is_any_lent = contents & Lockstep::kLoans;
    if (const int abandoned_by = is_any_lent ? lockstep_.abandoned_by() : -1; abandoned_by >= 0) {
      return is_posted_ = true, stall_for(abandoned_by);
    }
    if (round.is_pairwise && uses_pair_lanes_) lockstep_.swap_pair_lanes();
    has_loans_ |= is_any_lent;
    num_done_ = range.stop - start;
  } while (range.stop < stop);
  num_done_ = 0;
  return true;
}

std::byte* WithinServer::lane(const Round& round, size_t writer, size_t index) const {
  if (round.is_pairwise && uses_pair_lanes_) return lockstep_.pair_lane(writer, index);
  return (is_inline_ ? lockstep_.slot(writer).inline_data : lockstep_.lanes(writer)) +
         index * lane_bytes_;
}

void WithinServer::offer(const Run& run, const Round& round, Run::Range rest) {
  lockstep_.begin_tick();
  const bool lends = run.is_agreed_so_far && should_lend(run, round, rest);
  Lockstep::Contents contents = Lockstep::kNothing;
  for (const auto& [place, index] : round.offers) {
    const Bytes part = run.is_agreed_so_far ? run.part(place, first_chunk(rest)) : MutableBytes();
    if (part.empty()) continue;
    std::byte* const to = lane(round, lockstep_.rank(), index);
    if (lends) {
      const Loan loan = run.span(place).loan_at(part.data());
      std::memcpy(to, &loan, sizeof loan);
    } else {
      copy_bytes(to, part.data(), part.size(), run.choice.past_cache);
    }
    contents = lends ? Lockstep::kLoans : Lockstep::kCopies;
  }
  Lockstep::Slot& slot = lockstep_.slot(lockstep_.rank());
  slot.contents = contents, slot.digest = run.digest_to_send();
  lockstep_.post();
  is_posted_ = true;
}

bool WithinServer::should_lend(const Run& run, const Round& round, Run::Range range) const {
  if (!run.choice.lends_device && !run.choice.lends_ordinary) return false;
  for (const Round::Offer& offer : round.offers) {
    // `process_vm_readv` can copy ordinary memory, but a reduction needs mapped (device) memory.
    const Span& span = run.span(offer.place);
    if (offer.place.space == kScratch || !run.choice.lends(span) || !memory_.can_lend(span) ||
        (round.stage && !span.is_on_device())) {
      return false;
    }
    // Do not lend memory that this round overwrites: peers could read the new bytes.
    const Bytes offered = run.part(offer.place, range);
    if (!overlap(offered, {run.output.data, run.output.nbytes})) continue;
    for (const Round::Step& step : round.steps) {
      const Bytes written = run.part(step.target, range);
      const bool is_own_copy = !round.stage && round.sources[step.first].rank == topology_.rank;
      const bool changes = !is_own_copy || run.part(step.own, range).data() != written.data();
      if (changes && overlap(offered, written)) return false;
    }
  }
  return !round.offers.empty();
}

bool WithinServer::take(const Run& run, const Round& round, const Round::Step& step,
                        Run::Range range) {
  const MutableBytes target = run.part(step.target, range);
  if (target.empty()) return true;
  const size_t count = target.size() / run.itemsize(step.target);
  operands_.clear();
  for (const auto [rank, index] : std::span(round.sources).subspan(step.first, step.count)) {
    if (rank == topology_.rank) {
      operands_.push_back(run.part(step.own, range).data());
      continue;
    }
    const size_t peer = topology_.index_of[rank];
    const std::byte* operand = lane(round, peer, index);
    wait_times_.count(rank, count * run.elements->itemsize);
    if (lockstep_.slot(peer).contents == Lockstep::kLoans) {
      Loan loan;
      std::memcpy(&loan, operand, sizeof loan);
      if (!round.stage)
        return memory_.copy(peer, loan, target, is_large_) || on_unreadable_loan(peer, loan);
      if (!(operand = memory_.find(peer, loan))) return on_unreadable_loan(peer, loan);
    }
    operands_.push_back(operand);
  }
  if (round.stage) {
    run.elements->kernel (*round.stage)(target.data(), operands_, count, topology_.size);
  } else if (operands_[0] != target.data()) {
    // A reduction has just read the cache lines that it writes, so bypassing the cache gains
    // nothing.
    const bool past_cache = is_large_ && run.elements == &kMovedBytes;
    copy_bytes(target.data(), operands_[0], target.size(), past_cache);
  }
  return true;
}

// Handles lent memory that could not be read, and returns false. If the lender was slow to share
// its segment, the next `advance` asks again. If the lender has died or abandoned the run, this
// rank keeps waiting, so that the error comes from the group's report of that failure.
bool WithinServer::on_unreadable_loan(size_t peer, Loan loan) {
  const int code = errno;
  if (loan.segment == 0 && code != ESRCH && lockstep_.abandoned_by() < 0) {
    throw std::runtime_error("the kernel cannot copy the array of rank " +
                             std::to_string(topology_.local_ranks()[peer]) + ": " +
                             std::strerror(code));
  }
  return missing_ = peer, false;
}

bool WithinServer::local_barrier_in_new_tick() {
  if (!is_posted_) lockstep_.begin_tick();
  return local_barrier();
}

bool WithinServer::local_barrier() {
  if (!is_posted_) lockstep_.post(), is_posted_ = true;
  if (lost_ >= 0 || !lockstep_.have_all_posted()) return false;
  if (const int abandoned_by = lockstep_.abandoned_by(); abandoned_by >= 0)
    return stall_for(abandoned_by);
  is_posted_ = has_loans_ = false;
  return true;
}

int WithinServer::awaited() const {
  const size_t index = lost_ >= 0 ? lost_ : missing_ >= 0 ? missing_ : lockstep_.awaited();
  return is_posted_ && index < lockstep_.size() ? topology_.local_ranks()[index] : -1;
}

void WithinServer::watch() {
  if (lost_ < 0 && missing_ < 0 && awaited() >= 0) lockstep_.watch();
}

}  // namespace hixl
