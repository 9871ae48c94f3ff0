#include "collectives/communicator.hpp"

#include <bit>

namespace hixl {
namespace {

constexpr size_t kRingBytesPerRank = 4 << 20, kMinRingBytes = 128 << 10, kMaxRingBytes = 512 << 10;
// Small enough that the receiver copies one part while the sender copies the next.
constexpr size_t kMaxRingPayloadBytes = 32 << 10;

size_t ring_bytes(size_t size) {
  return std::clamp(std::bit_floor(kRingBytesPerRank / size), kMinRingBytes, kMaxRingBytes);
}

// The shared memory holds the lockstep's slots, then the `Control` of every ring, then the rings.
Messenger::Rings make_rings(const Topology& topology, const Communicator::Options& options,
                            const Doorbell& doorbell, Activity& activity) {
  const size_t size = topology.local_ranks().size(), me = topology.index_of[topology.rank];
  const size_t nbytes = ring_bytes(size);
  auto* const controls = reinterpret_cast<RingChannel::Control*>(
      options.shared + Lockstep::shared_bytes(size, options.slot_bytes));
  std::byte* const first = options.shared + Communicator::reserved_bytes(size, options.slot_bytes);
  const auto direction = [&](size_t writer, size_t reader) {
    const size_t index = reader * size + writer;
    return RingChannel::Direction{controls + index, first + index * nbytes};
  };
  Messenger::Rings rings = {{}, std::min(kMaxRingPayloadBytes, nbytes / 8)};
  for (size_t peer = 0; peer < size; ++peer) {
    rings.channels.push_back(std::make_unique<RingChannel>(
        direction(me, peer), direction(peer, me), nbytes, options.reserve, doorbell, activity));
  }
  return rings;
}

}  // namespace

size_t Communicator::reserved_bytes(size_t size, size_t slot_bytes) {
  const size_t controls = size * size * sizeof(RingChannel::Control);
  return round_up(Lockstep::shared_bytes(size, slot_bytes) + controls, 64 << 10);
}

size_t Communicator::shared_bytes(size_t size, size_t slot_bytes) {
  return reserved_bytes(size, slot_bytes) + size * size * ring_bytes(size);
}

Communicator::Parts::Parts(Communicator& owner, Options& options)
    : lockstep(options.shared, owner.topology.index_of[options.rank], owner.topology.local_ranks(),
               options.slot_bytes, options.is_crowded, owner.steps_.wait_times, *owner.doorbell_,
               owner.progress.activity),
      memory(std::move(options.map), std::move(options.processes)),
      links(options.rank, std::move(options.peers), options.transport, options.listener,
            owner.progress.activity),
      executor(owner.topology, owner.table, options.is_strict, lockstep, memory, links,
               owner.steps_.wait_times),
      messenger(owner.topology, owner.table,
                make_rings(owner.topology, options, *owner.doorbell_, owner.progress.activity),
                links, lockstep, memory, owner.steps_.wait_times, owner.progress.activity) {}

Communicator::Communicator(Options options, Steps& steps)
    : topology(options.rank, options.servers),
      table(options.table),
      steps_(steps),
      parts_(std::make_unique<Parts>(*this, options)) {
  progress.start();
}

Communicator::Parts& Communicator::parts() {
  if (!parts_) throw std::runtime_error("the communicator is closed");
  return *parts_;
}

void Communicator::post(Step& step) {
  if (!parts_) return step.end(Task::kFailed);
  // The caller has checked this, but its callback may have been skipped since then.
  if (!step.is_pause && steps_.is_out_of_order()) return step.end(Task::kFailed);
  step.is_of_callback = is_paused_ && steps_.is_in_callback();
  step.is_of_callback ? queue_.push_front(&step) : queue_.push_back(&step);
  num_steps_.store(queue_.size(), std::memory_order_release);
  if (queue_.front() == &step) advance_steps();
}

void Communicator::advance(bool sweeps) {
  if (!parts_) return;
  if (topology.num_servers() > 1) parts_->links.advance(sweeps);
  if (!queue_.empty()) advance_steps();
  if (sweeps || parts_->messenger.is_busy()) parts_->messenger.advance(sweeps);
}

void Communicator::advance_steps() {
  Step& step = *queue_.front();
  Executor& executor = parts_->executor;
  const Activity before = progress.activity;
  try {
    if (!step.has_begun) {
      if (is_halted_ || is_out_of_step_ || steps_.has_failed) return;
      if (is_paused_ && !step.is_of_callback) return;
      if (step.is_pause) return is_paused_ = true, dequeue(step), step.end(Task::kSucceeded);
      const size_t nbytes = std::max(step.request.input.nbytes, step.request.output.nbytes);
      if (step.name) steps_.begin(*step.name, step.name_in_trace, nbytes, step.is_background);
      step.has_begun = true, ++progress.activity;
      if (step.staging) step.staging->fill_input();
      step.start_next(executor, topology);
    }
    for (Executor::Outcome outcome; (outcome = executor.advance()) != Executor::kRunning;) {
      step.is_mismatch = outcome == Executor::kMismatch;
      if (step.is_mismatch) return end_step(Task::kFailed);
      if (!step.start_next(executor, topology)) return end_step(Task::kSucceeded);
    }
  } catch (const std::exception&) {
    step.error = std::current_exception();
    return cancel(step);
  }
  // The executor also returns between two windows. Count that as activity, so that the thread does
  // not sleep.
  if (executor.awaited() < 0) ++progress.activity;
  if (progress.activity != before) {
    idle_since_ = 0;
  } else if (idle_since_ == 0) {
    idle_since_ = ticks();
  }
}

void Communicator::end_step(Task::State state) {
  Step& step = *queue_.front();
  if (step.staging && state == Task::kSucceeded) step.staging->take_output();
  if (step.name && step.form != Collective::kFixed) {
    steps_.entry.operation.nbytes = std::max(step.request.input.nbytes, step.result_bytes);
  }
  if (step.name && state == Task::kSucceeded) steps_.succeed();
  if (step.is_background && state == Task::kFailed) is_halted_ = true;
  dequeue(step);
  step.end(state);
}

void Communicator::dequeue(Step& step) {
  if (const auto found = std::ranges::find(queue_, &step); found != queue_.end())
    queue_.erase(found);
  num_steps_.store(queue_.size(), std::memory_order_release);
  ++progress.activity;
}

void Communicator::cancel(Step& step) {
  if (step.state() != Task::kRunning) return;
  if (step.has_begun) {
    parts_->lockstep.abandon();
    is_out_of_step_ = true;
    return end_step(Task::kFailed);
  }
  dequeue(step);
  step.end(Task::kFailed);
}

Communicator::Waiting Communicator::waiting(const Step& step) const {
  if (!is_running() || queue_.front() != &step) return {-1, 0};
  return {parts_->executor.awaited(),
          idle_since_ ? (ticks() - idle_since_) * seconds_per_tick() : 0};
}

void Communicator::watch(Watchlist& list) {
  if (!parts_) return;
  if (is_running()) parts_->executor.watch(list);
  parts_->messenger.watch(list);
  parts_->links.watch(list);
}

bool Communicator::is_busy() const {
  return parts_ && (!queue_.empty() || parts_->messenger.is_busy() || !parts_->links.is_flushed());
}

bool Communicator::should_spin() const {
  if (!parts_ || !parts_->lockstep.is_crowded()) return true;
  if (!is_running()) return parts_->messenger.should_spin();
  return parts_->executor.awaits_server() && !parts_->lockstep.is_core_wanted();
}

std::vector<uint64_t> Communicator::close(double linger_s, const std::vector<int>& gone) {
  progress.stop();
  Caller plain;
  const Progress::Lock lock(progress, plain);
  std::vector<uint64_t> num_delivered(topology.size);
  if (!parts_) return num_delivered;
  while (!queue_.empty()) cancel(*queue_.front());
  parts_->messenger.fail_all(Batch::kCancelled, "");
  for (int peer : gone) parts_->links.drop(peer);

  const auto until = Clock::now() + std::chrono::duration<double>(linger_s);
  while (!parts_->links.has_delivered() && Clock::now() < until) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  for (int peer = 0; peer < topology.size; ++peer) {
    num_delivered[peer] = parts_->messenger.num_delivered(peer);
  }
  parts_->links.linger(std::max(0.0, std::chrono::duration<double>(until - Clock::now()).count()));
  parts_.reset();
  progress.close_descriptors(), doorbell_.reset();
  return num_delivered;
}

}  // namespace hixl
