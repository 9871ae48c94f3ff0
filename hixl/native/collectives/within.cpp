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

size_t WithinServer::begin(const Run& run, size_t window_length) {
  const size_t itemsize = run.elements->itemsize;
  const size_t wanted = round_up(std::max<size_t>(1, window_length * itemsize), sizeof(Loan));
  size_t num_lanes = 1;
  bool is_pairwise = false;
  for (const Round& round : run.plan->rounds) {
    num_lanes = std::max<size_t>(num_lanes, round.num_lanes), is_pairwise |= round.is_pairwise;
  }
  const size_t share = lockstep_.slot_bytes() / num_lanes / kCacheLine * kCacheLine;
  const size_t room = std::min(kMaxLaneBytes, share);  // no more than a pair lane holds
  lane_bytes_ = wanted < kCacheLine ? wanted : std::min(round_up(wanted, kCacheLine), room);
  chunk_ = lane_bytes_ / itemsize;
  if (chunk_ == 0) throw std::invalid_argument("an element does not fit a lane");
  uses_pair_lanes_ = is_pairwise && wanted >= kPairLanesFromBytes;
  uses_nook_ = num_lanes * lane_bytes_ <= sizeof(Lockstep::Slot::nook);
  // A reduction has just read the lines that it writes, so they are in the cache anyway.
  past_cache_ =
      run.elements == &kMovedBytes && run.nbytes * lockstep_.size() >= kPastCacheFromBytes;
  has_loans_ = false;
  return chunk_;
}

bool WithinServer::advance(Run& run, const Round& round, size_t window) {
  const Run::Range whole = run.whole(window);
  do {
    const size_t start = whole.start + num_done_;
    const Run::Range range = {window, start, std::min(whole.stop, start + chunk_)};
    if (!is_posted_) offer(run, round, range);
    if (lost_ >= 0 || !lockstep_.have_all_posted()) return false;
    is_posted_ = false;

    bool is_any_lent = false;
    for (size_t peer = 0; peer < lockstep_.size(); ++peer) {
      run.compare(lockstep_.slot(peer).digest);
      is_any_lent |= lockstep_.slot(peer).is_lent;
    }
    if (!run.is_agreed_so_far) break;
    for (const Round::Step& step : round.steps) {
      if (!take(run, round, step, range)) return is_posted_ = true, false;
    }
    if (const int deserter = is_any_lent ? lockstep_.deserter() : -1; deserter >= 0) {
      return is_posted_ = true, stall_for(deserter);
    }
    if (round.is_pairwise && uses_pair_lanes_) lockstep_.trade();
    has_loans_ |= is_any_lent;
    num_done_ += chunk_;
  } while (whole.start + num_done_ < whole.stop);
  num_done_ = 0;
  return true;
}

std::byte* WithinServer::lane(const Round& round, size_t writer, size_t index) const {
  if (round.is_pairwise && uses_pair_lanes_) return lockstep_.pair_lane(writer, index);
  return (uses_nook_ ? lockstep_.slot(writer).nook : lockstep_.lanes(writer)) + index * lane_bytes_;
}

void WithinServer::offer(const Run& run, const Round& round, Run::Range range) {
  lockstep_.begin_tick();
  const bool lends = run.is_agreed_so_far && should_lend(run, round, range);
  for (const auto& [place, index] : round.offers) {
    const Bytes part = run.is_agreed_so_far ? run.part(place, range) : MutableBytes();
    if (part.empty()) continue;
    std::byte* const to = lane(round, lockstep_.rank(), index);
    if (lends) {
      const Loan loan = run.span(place).loan_at(part.data());
      std::memcpy(to, &loan, sizeof loan);
    } else {
      copy_bytes(to, part.data(), part.size());
    }
  }
  Lockstep::Slot& slot = lockstep_.slot(lockstep_.rank());
  slot.is_lent = lends, slot.digest = run.digest_to_send();
  lockstep_.post();
  is_posted_ = true;
}

bool WithinServer::should_lend(const Run& run, const Round& round, Run::Range range) const {
  if (!run.choice.lends_device && !run.choice.lends_ordinary) return false;
  for (const Round::Offer& offer : round.offers) {
    // The kernel can copy ordinary memory, but cannot reduce it.
    const Span& span = run.span(offer.place);
    if (offer.place.space == kScratch || !run.choice.lends(span) || !memory_.can_lend(span) ||
        (round.stage && !span.is_on_device())) {
      return false;
    }
    // Peers would see the new bytes of memory that this round overwrites.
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
    tally_.count(rank, count * run.elements->itemsize);
    if (lockstep_.slot(peer).is_lent) {
      Loan loan;
      std::memcpy(&loan, operand, sizeof loan);
      if (!round.stage) return memory_.copy(peer, loan, target, past_cache_) || stall_for(peer);
      if (!(operand = memory_.find(peer, loan))) return stall_for(peer);
    }
    operands_.push_back(operand);
  }
  if (round.stage) {
    run.elements->kernel (*round.stage)(target.data(), operands_, count, topology_.size);
  } else if (operands_[0] != target.data()) {
    copy_bytes(target.data(), operands_[0], target.size(), past_cache_);
  }
  return true;
}

bool WithinServer::meet_in_new_tick() {
  if (!is_posted_) lockstep_.begin_tick();
  return meet();
}

bool WithinServer::meet() {
  if (!is_posted_) lockstep_.post(), is_posted_ = true;
  if (lost_ >= 0 || !lockstep_.have_all_posted()) return false;
  if (const int deserter = lockstep_.deserter(); deserter >= 0) return stall_for(deserter);
  is_posted_ = has_loans_ = false;
  return true;
}

int WithinServer::awaited() const {
  const size_t index = lost_ >= 0 ? lost_ : lockstep_.awaited();
  return is_posted_ && index < lockstep_.size() ? topology_.home()[index] : -1;
}

void WithinServer::watch() {
  if (lost_ < 0 && awaited() >= 0) lockstep_.watch();
}

}  // namespace hixl
