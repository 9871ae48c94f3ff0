// One-sided transfers: lists of blocks, copied between windows that their owners can shut.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <span>
#include <vector>

#include "base/wait.hpp"

namespace hixl {

// One word that says whether memory may be used, and counts those who are writing to it.
// Whoever shuts the gate and then sees it idle knows that no write is still to come. Readers are
// not counted, so a stalled one holds nobody up: they look at the gate again after reading.
class Gate {
 public:
  explicit Gate(Word& word) : word_(word) {}

  void open() { word_.store(kOpen); }
  void shut() {
    word_.fetch_and(~kOpen);
    std::atomic_thread_fence(std::memory_order_release);  // who reads a later write sees it shut
  }
  bool is_idle() const { return (word_.load() & ~kOpen) == 0; }
  bool is_open() const {
    std::atomic_thread_fence(std::memory_order_acquire);  // after the reads that it vouches for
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

// A region's memory: mapped here, or with a `pid`, at an address of that process.
struct Window {
  std::byte* data;
  size_t nbytes;
  bool writable;
  Gate* gate;
  pid_t pid = 0;
  int liveness_fd = -1;  // a socket that hangs up before the pid can become another process's

  bool holds(uint64_t offset, uint64_t length) const {
    return offset <= nbytes && length <= nbytes - offset;
  }
};

struct Block {
  size_t local, remote, nbytes;
};

// A checked list of blocks, with neighbours merged, and cut into batches of bounded size.
class Blocks {
 public:
  static constexpr size_t kBatchBytes = 512 << 10;
  static constexpr size_t kMinFootprint = 1 << 10;  // of a block, which bounds a batch's blocks
  static constexpr size_t kMaxPerBatch = kBatchBytes / kMinFootprint + 1;

  // A column of one value stands for as many as the others have.
  using Column = std::span<const int64_t>;
  Blocks(Column local, Column remote, Column lengths, size_t local_bytes, size_t remote_bytes);

  size_t nbytes() const { return nbytes_; }
  size_t num_batches() const { return (starts_.back() + kBatchBytes - 1) / kBatchBytes; }

  // Fills `pieces`, which has room for kMaxPerBatch, and returns the part that it used.
  std::span<Block> batch(size_t index, Block* pieces) const;

 private:
  std::vector<Block> blocks_;
  std::vector<size_t> starts_ = {0};  // of each block's footprint, and the end of the last
  size_t nbytes_ = 0;
};

// Anything else is an errno of process_vm_readv or process_vm_writev.
enum Outcome : int { kDone = 0, kRunning = -1, kShut = -2, kStopped = -3 };

int copy_blocks(const Window& local, const Window& remote, bool writes, std::span<const Block>,
                bool past_cache);

// Within this process: `local` is each block's target address, and `remote` its source's.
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
