// One rank's part of a group. It runs the rank's collectives, one at a time and in order, and its
// sends and receives. Hold the lock of `progress` for every call, unless a comment says otherwise.
#pragma once

#include <deque>

#include "collectives/collective.hpp"
#include "collectives/messenger.hpp"
#include "collectives/steps.hpp"

namespace hixl {

// Copies between a program's scattered arrays and the contiguous ones of a call. Only the first
// call of each method does anything.
struct Staging {
  virtual void fill_input() = 0;
  virtual void take_output() = 0;
};

// A collective, with what the communicator needs to queue it and to trace it.
struct Step : Collective {
  const Name* name = nullptr;  // null if this is only a part of a step that the caller has begun
  uint16_t name_in_trace = 0;
  std::shared_ptr<Staging> staging;  // may be null
  bool is_background = false;
  bool is_pause = false;        // no collective, but the place of one of `OrderedCallbacks`
  bool is_of_callback = false;  // it runs during the pause
  bool has_begun = false;
};

class Communicator final : Progress::Client {
 public:
  struct Options {
    int rank;
    std::vector<int> servers;  // see `Topology`
    // Zeroed memory that all ranks of the server have mapped. The pages of its first
    // `reserved_bytes` are already allocated.
    std::byte* shared;
    RingChannel::Reserve reserve;
    size_t slot_bytes;
    bool is_crowded, is_strict;
    Table table;
    PeerMemory::Map map;
    std::vector<PeerMemory::Process> processes;
    std::vector<Links::Peer> peers;
    std::shared_ptr<Transport> transport;
    std::shared_ptr<Listener> listener;
  };
  struct Waiting {
    int peer;  // the awaited rank, or -1
    double idle_s;
  };

  // For a server of `size` ranks.
  static size_t shared_bytes(size_t size, size_t slot_bytes);
  static size_t reserved_bytes(size_t size, size_t slot_bytes);

  Communicator(Options options, Steps& steps);
  ~Communicator() { progress.stop(); }

  // Queues a step. If it fails, its trace entry stays open. If it ran in the background, no other
  // step then begins until `resume` is called.
  void post(Step& step);
  void resume() { is_halted_ = false, ++progress.activity; }
  // A pause succeeds when the steps before it have ended. The steps behind it wait for this call.
  void end_pause() { is_paused_ = false, ++progress.activity; }
  // If the step has already begun, the communicator can never run another collective.
  void cancel(Step& step);
  Waiting waiting(const Step& step) const;

  // Fails all pending calls. Then waits up to `linger_s` for sent messages to reach the peers that
  // are not in `gone`. Returns the number of messages delivered to each peer. Call this without the
  // lock.
  std::vector<uint64_t> close(double linger_s, const std::vector<int>& gone);
  bool is_closed() const { return !parts_; }
  bool has_calls() const { return parts_ && (!queue_.empty() || parts_->messenger.has_pending()); }

  // Whether steps are queued, or one has failed and halts the others. It needs no lock.
  bool has_steps() const { return num_steps_.load(std::memory_order_acquire) != 0 || is_halted_; }

  void advance(bool sweeps) override;
  bool is_busy() const override;

  // These throw if the communicator is closed.
  Messenger& messenger() { return parts().messenger; }
  Lockstep& lockstep() { return parts().lockstep; }
  PeerMemory& memory() { return parts().memory; }

  const Topology topology;
  Table table;

 private:
  struct Parts {
    Parts(Communicator& owner, Options& options);

    Lockstep lockstep;
    PeerMemory memory;
    Links links;
    Executor executor;
    Messenger messenger;
  };

  Parts& parts();
  void advance_steps();
  void end_step(Task::State state);
  void dequeue(Step& step);
  void watch(Watchlist& list) override;
  bool should_spin() const override;
  bool is_running() const { return !queue_.empty() && queue_.front()->has_begun; }

  Steps& steps_;
  std::optional<Doorbell> doorbell_{std::in_place};

 public:
  Progress progress{*this, doorbell_->fd()};

 private:
  std::unique_ptr<Parts> parts_;
  std::deque<Step*> queue_;
  std::atomic<size_t> num_steps_ = 0;  // the length of the queue
  std::atomic<bool> is_halted_ = false;
  bool is_paused_ = false, is_out_of_step_ = false;
  Ticks idle_since_ = 0;  // when the running step stopped making progress, or 0
};

}  // namespace hixl
