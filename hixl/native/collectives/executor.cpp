#include "collectives/executor.hpp"

namespace hixl {
namespace {

// A rank sends, or receives, about `kRoundBytes` in one round. Measured with `hixl bench`.
constexpr size_t kRoundBytes = 2 << 20, kMinMessageBytes = 32 << 10, kMaxMessageBytes = 256 << 10;
// The most that a hub receives in a relayed plan. This bounds memory, whatever the table chooses.
constexpr size_t kMaxRelayedBytes = 4 << 20;
constexpr size_t kChunksOfOneRound = 16;
constexpr size_t kMaxPlansByRoot = 64;

bool has_root(Operation operation) {
  using enum Operation;
  return operation == reduce || operation == broadcast || operation == gather ||
         operation == scatter;
}

std::byte* at_least(std::vector<std::byte>& memory, size_t nbytes) {
  if (memory.size() < nbytes) memory.resize(nbytes);
  return memory.data();
}

}  // namespace

size_t Executor::window_bytes(size_t size) {
  return std::clamp(kRoundBytes / size / kCacheLine * kCacheLine, kMinMessageBytes,
                    kMaxMessageBytes);
}

void Executor::start(const Request& request) {
  static_cast<Request&>(run_) = request, excerpt_.count = 0;
  choice_ = table_.choose(request.operation, request.nbytes);
  if (request.input.data != request.output.data || request.operation != Operation::all_reduce) {
    copy_input_if_overwritten();
  }
  const Algorithm algorithm = choose_algorithm();
  if (algorithm == Algorithm::latency && topology_.num_servers() > 1) widen();
  plan_ = &plan_for(run_.operation, algorithm, run_.root);
  if (plan_->has_opening || request.is_agreed) {
    phase_ = Phase::windows, begin(*plan_);
  } else {
    phase_ = Phase::barrier;
    after_barrier_ = std::exchange<Request>(run_, {.digest = request.digest});
    begin(plan_for(Operation::all_reduce, Algorithm::latency, 0));
  }
}

void Executor::start_local_barrier() { phase_ = Phase::local_barrier; }

void Executor::start_exchange(AcrossServers::Packets& packets) {
  phase_ = Phase::exchange, packets_ = &packets;
  across_.begin();
}

// Each plan allows the input and the output to overlap only as the operation's usual in-place form
// has them. With any other overlap, this makes a copy of the input.
void Executor::copy_input_if_overwritten() {
  Span &input = run_.input, &output = run_.output;
  if (input.data >= output.data + output.nbytes || output.data >= input.data + input.nbytes) return;
  const size_t itemsize = run_.elements->itemsize;
  std::optional<ptrdiff_t> allowed = 0;
  switch (run_.operation) {
    using enum Operation;
    case all_gather:
    case gather: allowed = run_.out.start(topology_.rank) * itemsize; break;
    case scatter:
    case reduce_scatter: allowed = -run_.in.start(topology_.rank) * itemsize; break;
    case all_to_all: allowed = run_.in.starts ? std::nullopt : allowed; break;
    default: break;
  }
  if (allowed == input.data - output.data) return;
  input_copy_.assign(input.data, input.data + input.nbytes);
  input = {input_copy_.data(), input.nbytes};
}

Algorithm Executor::choose_algorithm() const {
  using enum Operation;
  const Operation operation = run_.operation;
  if (choice_.algorithm == Algorithm::bandwidth) return Algorithm::bandwidth;
  if (topology_.num_servers() == 1) return Algorithm(operation == all_reduce);
  if (topology_.is_pair() && operation != all_reduce) return Algorithm::bandwidth;
  const bool reduces =
      operation == all_reduce || operation == reduce || operation == reduce_scatter;
  const bool breaks_order = reduces && strict_ && topology_.is_hierarchical() && run_.nbytes;
  const bool is_uneven_exchange = operation == all_to_all && run_.in.starts;
  const size_t copies = operation == all_to_all ? topology_.size : topology_.num_servers() - 1;
  const bool fits = run_.nbytes * copies <= kMaxRelayedBytes;
  return Algorithm(fits && !breaks_order && !is_uneven_exchange);
}

// Across servers, the time of a small collective depends on its number of messages, not on its
// bytes. So this replaces the operation with one that gives the whole result to every rank, and
// whose data travels in the opening. Each rank then keeps only its own part, the `Excerpt`.
void Executor::widen() {
  Request& request = run_;
  const int me = topology_.rank;
  const size_t itemsize = request.elements->itemsize, has_result = me == request.root;
  const Excerpt my_piece = {request.in.start(me) * itemsize, request.in.length(me) * itemsize, 0,
                            1};
  switch (request.operation) {
    using enum Operation;
    case reduce:
      request.operation = all_reduce, excerpt_ = {0, request.output.nbytes, 0, has_result};
      break;
    case reduce_scatter:
      request.operation = all_reduce, request.out = request.in, excerpt_ = my_piece;
      break;
    case gather:
      request.operation = all_gather, excerpt_ = {0, request.output.nbytes, 0, has_result};
      break;
    case scatter:
      request.operation = broadcast, request.out = request.in, excerpt_ = my_piece;
      break;
    case all_to_all:
      request.operation = all_gather;
      request.out = {request.in.total * topology_.size, request.in.total};
      excerpt_ = {my_piece.offset, my_piece.nbytes, request.in.total, size_t(topology_.size)};
      break;
    default: return;
  }
  const size_t nbytes = request.out.total * itemsize;
  output_ = std::exchange(request.output, {at_least(wide_output_, nbytes), nbytes});
}

void Executor::copy_excerpt() const {
  const bool is_origin = run_.operation == Operation::broadcast && run_.root == topology_.rank;
  const std::byte* const whole = is_origin ? run_.input.data : run_.output.data;
  const auto [offset, nbytes, stride, count] = excerpt_;
  for (size_t index = 0; index < count && nbytes != 0; ++index) {
    std::memmove(output_.data + index * nbytes, whole + offset + index * stride, nbytes);
  }
}

const Plan& Executor::plan_for(Operation operation, Algorithm algorithm, int root) {
  auto& by_root = plans_[size_t(operation)][size_t(algorithm)];
  if (!has_root(operation)) root = 0;
  if (const auto known = by_root.find(root); known != by_root.end()) return known->second;
  if (by_root.size() >= kMaxPlansByRoot) by_root.clear();
  return by_root[root] = make_plan(topology_, operation, algorithm, root, strict_);
}

void Executor::begin(const Plan& plan) {
  run_.plan = &plan, run_.choice = choice_, run_.is_agreed_so_far = run_.digest != kPoison;
  if (plan.num_pieces) {
    run_.in = run_.out = Layout::split(run_.in.total, plan.num_pieces);
    run_.longest = run_.in.length(0);
  } else if (plan.moves_whole) {
    run_.longest = run_.out.total;
  }
  time_ = round_ = lag_ = 0, run_.depth = 1;

  const size_t longest = std::max<size_t>(1, run_.longest);
  if (topology_.num_servers() == 1) {
    // With several rounds, a window is one chunk, which stays in the cache through all of them.
    within_.begin(run_, longest);
    const size_t num_chunks = plan.rounds.size() == 1 ? kChunksOfOneRound : 1;
    run_.window_length = num_chunks * within_.chunk();
  } else {
    const size_t itemsize = run_.elements->partial_itemsize;
    const size_t most = std::max<size_t>(1, window_bytes(topology_.size) / itemsize);
    run_.window_length = plan.is_relayed ? longest : std::min(longest, most);
    within_.begin(run_, run_.window_length);
    across_.begin();
    for (const Round& round : plan.rounds) run_.depth += round.is_across;
    run_.slot_bytes = round_up(run_.window_length * itemsize, kCacheLine);
    const size_t num_copies = longest > run_.window_length ? run_.depth : 1;
    run_.scratch = at_least(scratch_, num_copies * plan.num_slots * run_.slot_bytes);
  }
  num_windows_ = longest <= run_.window_length ? 1 : (longest - 1) / run_.window_length + 1;
}

Executor::Outcome Executor::advance() {
  switch (phase_) {
    case Phase::local_barrier: return within_.local_barrier() ? kFinished : kRunning;
    case Phase::exchange: return across_.exchange(*packets_) ? kFinished : kRunning;
    case Phase::barrier:
      if (!run_windows()) return kRunning;
      if (!run_.is_agreed_so_far) return kMismatch;
      static_cast<Request&>(run_) = after_barrier_;
      phase_ = Phase::windows, begin(*plan_);
      [[fallthrough]];
    case Phase::windows:
      if (!run_windows()) return kRunning;
      if (!run_.is_agreed_so_far) return input_copy_ = std::vector<std::byte>(), kMismatch;
      phase_ = Phase::ending;
      [[fallthrough]];
    case Phase::ending:
      if (!within_.return_loans() || !across_.flush()) return kRunning;
  }
  if (excerpt_.count != 0) copy_excerpt();
  if (!input_copy_.empty()) input_copy_ = std::vector<std::byte>();
  return kFinished;
}

// Returns whether all windows are done. It also returns after each window of a long run, so that
// other work can make progress.
bool Executor::run_windows() {
  const std::vector<Round>& rounds = run_.plan->rounds;
  for (;;) {
    for (; round_ < rounds.size(); lag_ += rounds[round_++].is_across) {
      if (!advance_round(rounds[round_], lag_)) return false;
      // After the opening, all ranks know of a mismatch and stop. A relayed plan instead continues
      // with empty messages, which carry the mismatch to the other ranks.
      const bool is_opening_done = !rounds[round_].is_across || time_ > lag_;
      if (!run_.is_agreed_so_far && is_opening_done && !run_.plan->is_relayed) {
        if (!run_.plan->has_opening)
          throw std::runtime_error("the ranks are running different calls");
        return true;
      }
    }
    round_ = lag_ = 0;
    if (++time_ == num_windows_ + run_.depth - 1) return true;
    if (time_ < num_windows_) return false;
  }
}

bool Executor::advance_round(const Round& round, size_t lag) {
  const size_t window = time_ - lag;  // unsigned, so it is very large before the first window
  if (!round.is_across) return window >= num_windows_ || within_.advance(run_, round, window);
  if (!has_sent_ && window < num_windows_ && !across_.send(run_, round, window)) return false;
  has_sent_ = true;
  if (window - 1 < num_windows_ && !across_.receive(run_, round, window - 1)) return false;
  has_sent_ = false;
  return true;
}

int Executor::awaited() const {
  const int within = within_.awaited();
  return within >= 0 ? within : across_.awaited();
}

}  // namespace hixl
