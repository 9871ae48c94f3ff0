// One-sided transfers: copies lists of blocks between windows. A *window* is the memory of a
// region, with a gate that its owner shuts to end all access.
//
// gates.py, cancel.py and leases.py in tests/native/models are separate models of these protocols:
// change them together with this code.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <span>
#include <vector>

#include "base/wait.hpp"

namespace hixl {

// One word with an open bit and a count of the threads that are writing to the memory. After a
// thread has shut the gate and then seen it idle, no further write can arrive. Readers are not
// counted, so a stalled reader blocks nobody. Instead, a reader checks the gate again after it has
// read.
class Gate {
 public:
  explicit Gate(Word& word) : word_(word) {}

  void open() { word_.store(kOpen); }
  void shut() {
    word_.fetch_and(~kOpen);
    // A reader that sees any later write of this thread also sees that the gate is shut.
    std::atomic_thread_fence(std::memory_order_release);
  }
  bool is_idle() const { return (word_.load() & ~kOpen) == 0; }
  bool is_open() const {
    // The earlier reads of the memory must complete before the load below.
    std::atomic_thread_fence(std::memory_order_acquire);
    return word_.load() & kOpen;
  }

  bool enter() {
    uint32_t seen = word_.load();
    while ((seen & kOpen) && !word_.compare_exchange_weak(seen, seen + 1)) continue;
    return seen & kOpen;
  }
  void leave() { word_.fetch_sub(1, std::memory_order_release); }

 private:
  static constexpr uint32_t kOpen = 1u << 31;
  Word& word_;
};

// A region's memory. It is mapped in this process or, if `pid` is set, `data` is an address in that
// process.
struct Window {
  std::byte* data;
  size_t nbytes;
  bool writable;
  Gate* gate;
  pid_t pid = 0;
  int liveness_fd = -1;  // a socket to that process; it disconnects before the pid can be reused

  bool holds(uint64_t offset, uint64_t length) const {
    return offset <= nbytes && length <= nbytes - offset;
  }
};

struct Block {
  size_t local, remote, nbytes;
};

// A validated list of blocks. Adjacent blocks are merged, and the list is cut into batches of
// bounded size.
class Blocks {
 public:
  static constexpr size_t kBatchBytes = 512 << 10;
  // A block counts as at least this many bytes, which bounds the number of blocks in a batch.
  static constexpr size_t kMinFootprint = 1 << 10;
  static constexpr size_t kMaxPerBatch = kBatchBytes / kMinFootprint + 1;

  // A column with a single value is repeated to the length of the other columns.
  using Column = std::span<const int64_t>;
  Blocks(Column local, Column remote, Column lengths, size_t local_bytes, size_t remote_bytes);

  size_t nbytes() const { return nbytes_; }
  size_t num_batches() const { return (starts_.back() + kBatchBytes - 1) / kBatchBytes; }

  // Fills `pieces`, which has room for `kMaxPerBatch`, and returns the part that it used.
  std::span<Block> batch(size_t index, Block* pieces) const;

 private:
  std::vector<Block> blocks_;
  std::vector<size_t> starts_ = {0};  // prefix sums of the blocks' footprints
  size_t nbytes_ = 0;
};

// A positive outcome is an errno of `process_vm_readv` or `process_vm_writev`.
enum Outcome : int { kDone = 0, kRunning = -1, kShut = -2, kStopped = -3 };

int copy_blocks(const Window& local, const Window& remote, bool writes, std::span<const Block>,
                bool past_cache);

// Copies within this process. In each block, `local` is the target address and `remote` the source.
void copy_addresses(const Blocks& blocks);

// A transfer between two windows. Every thread that calls `run` takes a share of its batches.
class Copy {
 public:
  Copy(const Blocks& blocks, const Window& local, const Window& remote, bool writes)
      : blocks_(blocks), local_(local), remote_(remote), writes_(writes) {}

  // Both return the outcome. Unless that is kRunning, no thread is copying any more.
  int run(double seconds);
  int stop();

 private:
  int settle();

  const Blocks& blocks_;
  const Window &local_, &remote_;
  const bool writes_;
  std::atomic<size_t> next_batch_ = 0, num_copied_ = 0, num_copying_ = 0;
  std::atomic<int> failure_ = kDone;
};

}  // namespace hixl
