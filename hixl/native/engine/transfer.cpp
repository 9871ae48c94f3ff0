#include "engine/transfer.hpp"

#include <poll.h>
#include <sys/uio.h>

#include <cerrno>
#include <stdexcept>
#include <string>

#include "base/parallel.hpp"
#include "kernels/kernels.hpp"

namespace hixl {
namespace {

// A larger transfer bypasses the cache, since it would only evict its own data and everything else.
constexpr size_t kPastCacheFromBytes = 8 << 20;
// Shorter blocks are prefetched whole. In a longer block, the hardware prefetcher takes over.
constexpr size_t kFetchWholeUpToBytes = 4 << 10;

void check_block(size_t index, int64_t offset, int64_t length, const char* side, size_t nbytes) {
  if (offset >= 0 && length >= 0 && size_t(offset) + size_t(length) <= nbytes) return;
  using std::to_string;
  throw std::invalid_argument("block " + to_string(index) + ", of " + to_string(length) +
                              " bytes at offset " + to_string(offset) + ", does not lie in the " +
                              side + " region's " + to_string(nbytes) + " bytes");
}

void copy_mapped(const Window& local, const Window& remote, bool writes,
                 std::span<const Block> blocks, bool past_cache) {
  const Kernels& kernels = fastest_kernels();
  const auto copy = past_cache ? kernels.stream : kernels.copy;
  const auto ends = [&](const Block& block) {
    std::byte *const here = local.data + block.local, *const there = remote.data + block.remote;
    return writes ? std::pair(there, here) : std::pair(here, there);
  };
  for (size_t index = 0; index < blocks.size(); ++index) {
    // The processor cannot predict where the next blocks are, so prefetch them.
    const Block &block = blocks[index], &later = blocks[std::min(index + 2, blocks.size() - 1)];
    const auto [target, source] = ends(block);
    const auto [later_target, later_source] = ends(later);
    __builtin_prefetch(later_target + later.nbytes - 1);
    if (past_cache && block.nbytes <= kFetchWholeUpToBytes) {
      kernels.stream_and_fetch(target, source, block.nbytes, later_source);
    } else {
      for (size_t line = 0; line < 4; ++line) __builtin_prefetch(later_source + line * kCacheLine);
      copy(target, source, block.nbytes);
    }
  }
  if (past_cache) end_streams();
}

int copy_by_kernel(const Window& local, const Window& remote, bool writes,
                   std::span<const Block> blocks) {
  pollfd liveness_fd = {remote.liveness_fd, 0, 0};
  if (poll(&liveness_fd, 1, 0) > 0) return ESRCH;
  iovec here[Blocks::kMaxPerBatch], there[Blocks::kMaxPerBatch];
  size_t count = 0;
  ssize_t wanted = 0;
  for (const Block& block : blocks) {
    here[count] = {local.data + block.local, block.nbytes};
    there[count++] = {remote.data + block.remote, block.nbytes};
    wanted += block.nbytes;
  }
  const auto call = writes ? process_vm_writev : process_vm_readv;
  const ssize_t moved = call(remote.pid, here, count, there, count, 0);
  if (moved != wanted) return moved < 0 ? errno : EFAULT;  // a short copy means a fault
  // If this thread stalled after the first check, it may have read a new process with the same pid.
  return !writes && poll(&liveness_fd, 1, 0) > 0 ? ESRCH : kDone;
}

}  // namespace

Blocks::Blocks(Column local, Column remote, Column lengths, size_t local_bytes,
               size_t remote_bytes) {
  size_t count = 1;
  for (const Column& column : {local, remote, lengths}) {
    if (count == 1) count = column.size();
    if (column.size() != 1 && column.size() != count) {
      throw std::invalid_argument("the offsets and lengths differ in number");
    }
  }
  const auto at = [](Column column, size_t index) { return column[column.size() > 1 ? index : 0]; };
  blocks_.reserve(count);
  for (size_t index = 0; index < count; ++index) {
    const int64_t here = at(local, index), there = at(remote, index), length = at(lengths, index);
    check_block(index, here, length, "local", local_bytes);
    check_block(index, there, length, "remote", remote_bytes);
    if (__builtin_add_overflow(nbytes_, length, &nbytes_) || nbytes_ > INT64_MAX) {
      throw std::invalid_argument("the blocks add up to more than 2^63 bytes");
    }
    Block* const last = blocks_.empty() ? nullptr : &blocks_.back();
    if (last && last->local + last->nbytes == size_t(here) &&
        last->remote + last->nbytes == size_t(there)) {
      last->nbytes += length;
    } else if (length > 0) {
      blocks_.push_back({size_t(here), size_t(there), size_t(length)});
    }
  }
  starts_.reserve(blocks_.size() + 1);
  for (const Block& block : blocks_) {
    starts_.push_back(starts_.back() + std::max(block.nbytes, kMinFootprint));
  }
}

std::span<Block> Blocks::batch(size_t index, Block* pieces) const {
  const size_t begin = index * kBatchBytes, end = begin + kBatchBytes;
  size_t at = std::upper_bound(starts_.begin(), starts_.end(), begin) - starts_.begin() - 1;
  size_t count = 0;
  for (; at < blocks_.size() && starts_[at] < end; ++at) {
    const Block& block = blocks_[at];
    const size_t from = std::max(begin, starts_[at]) - starts_[at];
    const size_t to = std::min(end - starts_[at], block.nbytes);
    if (from < to) pieces[count++] = {block.local + from, block.remote + from, to - from};
  }
  return {pieces, count};
}

int copy_blocks(const Window& local, const Window& remote, bool writes,
                std::span<const Block> blocks, bool past_cache) {
  Gate &target = *(writes ? remote : local).gate, &source = *(writes ? local : remote).gate;
  if (!source.is_open() || !target.enter()) return kShut;
  int outcome = kDone;
  if (remote.pid == 0) {
    copy_mapped(local, remote, writes, blocks, past_cache);
  } else {
    outcome = copy_by_kernel(local, remote, writes, blocks);
  }
  target.leave();
  return source.is_open() ? outcome : kShut;
}

void copy_addresses(const Blocks& blocks) {
  const Window everywhere = {nullptr, SIZE_MAX, true, nullptr};
  parallel_for(blocks.num_batches(), [&](size_t index) {
    Block pieces[Blocks::kMaxPerBatch];
    copy_mapped(everywhere, everywhere, false, blocks.batch(index, pieces),
                blocks.nbytes() >= kPastCacheFromBytes);
  });
}

int Copy::run(double seconds) {
  const auto until = Clock::now() + std::chrono::duration<double>(seconds);
  const bool past_cache = blocks_.nbytes() >= kPastCacheFromBytes;
  Block pieces[Blocks::kMaxPerBatch];
  for (;;) {
    ++num_copying_;  // first, so that either `stop` sees this thread or this thread sees `stop`
    const size_t index = failure_ == kDone ? next_batch_++ : SIZE_MAX;
    const bool has_work = index < blocks_.num_batches();
    if (has_work) {
      int none = kDone;
      const int outcome =
          copy_blocks(local_, remote_, writes_, blocks_.batch(index, pieces), past_cache);
      if (outcome == kDone) ++num_copied_;
      if (outcome != kDone) failure_.compare_exchange_strong(none, outcome);
    }
    --num_copying_;
    if (!has_work) return settle();
    if (Clock::now() > until) return kRunning;
  }
}

int Copy::stop() {
  int none = kDone;
  failure_.compare_exchange_strong(none, kStopped);
  return settle();
}

// Waits until no thread is copying. Each has at most one batch left to finish.
int Copy::settle() {
  while (num_copying_ != 0) sched_yield();
  return num_copied_ == blocks_.num_batches() ? kDone : failure_.load();
}

}  // namespace hixl
