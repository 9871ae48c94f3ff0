#include "block_cache.hpp"

#include <pthread.h>

#include <vector>

#include "host.hpp"

namespace npu {
namespace {

using c10::CachingAllocator::format_size;
using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;

// The sizes of torch_npu's allocator, so that the memory figures are close to a card's.
constexpr size_t kMiB = 1 << 20;
constexpr size_t kBlockUnit = 512, kLargestSmallBlock = kMiB;
constexpr size_t kChunkUnit = 2 * kMiB, kSharedChunk = 20 * kMiB;

size_t round_up(size_t nbytes, size_t unit) { return (nbytes + unit - 1) / unit * unit; }

size_t chunk_bytes_for(size_t nbytes) {
  bool is_medium = nbytes > kLargestSmallBlock && nbytes < kSharedChunk / 2;
  return is_medium ? kSharedChunk : round_up(nbytes, kChunkUnit);
}

void count(StatArray& stats, bool is_small, size_t amount, bool is_added) {
  for (auto type : {StatType::AGGREGATE, is_small ? StatType::SMALL_POOL : StatType::LARGE_POOL}) {
    auto& stat = stats[static_cast<size_t>(type)];
    is_added ? stat.increase(amount) : stat.decrease(amount);
  }
}

}  // namespace

BlockCache& BlockCache::instance() {
  static auto* cache = new BlockCache;  // never destroyed: tensors may outlive any destructor
  return *cache;
}

BlockCache::BlockCache() {
  pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                 [] {
                   instance().is_forked_child_ |= !instance().blocks_.empty();
                   instance().mutex_.unlock();
                 });
}

void BlockCache::refuse_forked_child() const {
  TORCH_CHECK(!is_forked_child_,
              "Cannot re-initialize NPU in forked subprocess: its parent has already used the "
              "NPU. Use multiprocessing's start method 'spawn'");
}

void* BlockCache::allocate(c10::DeviceIndex device, size_t nbytes) {
  refuse_forked_child();
  TORCH_CHECK_WITH(OutOfMemoryError, nbytes < size_t{1} << 60,
                   "NPU out of memory. Tried to allocate more than 1 EiB");
  size_t rounded = round_up(nbytes, kBlockUnit);
  Block wanted{rounded, device, rounded <= kLargestSmallBlock, false, 1, nbytes};
  if (std::lock_guard lock(mutex_); void* address = take(wanted)) return address;

  std::string why_not;
  if (void* address = take_from_new_chunk(wanted, chunk_bytes_for(rounded), why_not))
    return address;
  empty();
  void* address = take_from_new_chunk(wanted, rounded, why_not);

  std::lock_guard lock(mutex_);
  Stats& stats = stats_[device];
  ++stats.num_alloc_retries;
  stats.num_ooms += !address;
  TORCH_CHECK_WITH(OutOfMemoryError, address, "NPU out of memory. Tried to allocate ",
                   format_size(nbytes), " on npu:", int{device}, ", where PyTorch has allocated ",
                   format_size(stats.allocated_bytes[0].current), " and reserved ",
                   format_size(stats.reserved_bytes[0].current), ". hixl's ", why_not);
  return address;
}

// Takes the smallest free block that is large enough, and leaves the rest of it free.
void* BlockCache::take(const Block& wanted) {
  auto best = free_.lower_bound({wanted.device, wanted.is_small, wanted.nbytes, nullptr});
  if (best == free_.end()) return nullptr;
  auto [device, is_small, nbytes, address] = *best;
  if (device != wanted.device || is_small != wanted.is_small) return nullptr;
  free_.erase(best);

  auto block = blocks_.find(address);
  if (nbytes > wanted.nbytes) {
    Block rest{nbytes - wanted.nbytes, device, is_small, false};
    free_.insert(key_of(blocks_.emplace_hint(std::next(block), address + wanted.nbytes, rest)));
  }
  block->second.nbytes = wanted.nbytes;
  block->second.requested = wanted.requested;
  block->second.users = 1;
  count_block(block->second, true);
  return address;
}

void* BlockCache::take_from_new_chunk(const Block& wanted, size_t chunk_bytes,
                                      std::string& why_not) {
  char* address = host::reserve(chunk_bytes, why_not);
  if (!address) return nullptr;
  std::lock_guard lock(mutex_);
  Block chunk{chunk_bytes, wanted.device, wanted.is_small, true};
  free_.insert(key_of(blocks_.emplace(address, chunk).first));
  count_chunk(chunk, true);
  return take(wanted);
}

bool BlockCache::add_user(void* address) {
  std::lock_guard lock(mutex_);
  auto block = blocks_.find(static_cast<char*>(address));
  if (block == blocks_.end()) return false;
  ++block->second.users;
  return true;
}

bool BlockCache::remove_user(void* address) {
  std::lock_guard lock(mutex_);
  auto block = blocks_.find(static_cast<char*>(address));
  if (block == blocks_.end()) return false;
  if (--block->second.users > 0) return true;
  count_block(block->second, false);

  auto absorb = [this](Blocks::iterator first, Blocks::iterator second) {
    first->second.nbytes += second->second.nbytes;
    blocks_.erase(second);
    return first;
  };
  if (auto next = std::next(block); is_free_continuation(next)) {
    free_.erase(key_of(next));
    absorb(block, next);
  }
  if (!block->second.starts_chunk && std::prev(block)->second.users == 0) {
    free_.erase(key_of(std::prev(block)));
    block = absorb(std::prev(block), block);
  }
  free_.insert(key_of(block));
  return true;
}

void BlockCache::empty() {
  std::vector<char*> unused;
  {
    std::lock_guard lock(mutex_);
    for (auto next = blocks_.begin(); next != blocks_.end();) {
      auto block = next++;
      bool ends_chunk = next == blocks_.end() || next->second.starts_chunk;
      if (block->second.users > 0 || !block->second.starts_chunk || !ends_chunk) continue;
      unused.push_back(block->first);
      count_chunk(block->second, false);
      free_.erase(key_of(block));
      blocks_.erase(block);
    }
  }
  for (char* chunk : unused) host::release(chunk);
}

BlockCache::Stats BlockCache::stats(c10::DeviceIndex device) {
  std::lock_guard lock(mutex_);
  Stats stats = stats_[device];
  stats.active = stats.allocation;  // no block waits for a stream
  stats.active_bytes = stats.allocated_bytes;
  return stats;
}

void BlockCache::reset_stats(c10::DeviceIndex device,
                             void (c10::CachingAllocator::Stat::*reset)()) {
  std::lock_guard lock(mutex_);
  for (auto figure : {&Stats::allocation, &Stats::allocated_bytes, &Stats::requested_bytes,
                      &Stats::segment, &Stats::reserved_bytes}) {
    for (auto& stat : stats_[device].*figure) (stat.*reset)();
  }
}

bool BlockCache::is_free_continuation(Blocks::iterator block) const {
  return block != blocks_.end() && block->second.users == 0 && !block->second.starts_chunk;
}

void BlockCache::count_block(const Block& block, bool is_added) {
  Stats& stats = stats_[block.device];
  count(stats.allocation, block.is_small, 1, is_added);
  count(stats.allocated_bytes, block.is_small, block.nbytes, is_added);
  count(stats.requested_bytes, block.is_small, block.requested, is_added);
}

void BlockCache::count_chunk(const Block& chunk, bool is_added) {
  Stats& stats = stats_[chunk.device];
  count(stats.segment, chunk.is_small, 1, is_added);
  count(stats.reserved_bytes, chunk.is_small, chunk.nbytes, is_added);
  ++(is_added ? stats.num_device_alloc : stats.num_device_free);
}

BlockCache::FreeBlock BlockCache::key_of(Blocks::const_iterator block) {
  return {block->second.device, block->second.is_small, block->second.nbytes, block->first};
}

}  // namespace npu
