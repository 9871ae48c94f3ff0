// The caching allocator. It takes *chunks* from the hixl device, and splits them into *blocks*.
//
// Taking a chunk costs a call into Python and new pages, so a chunk is kept when its blocks are
// freed. It goes back on `empty`, or when the device is out of memory.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <array>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

#include "device.hpp"

namespace npu {

// Thread-safe.
class BlockCache {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;

  static BlockCache& instance();

  // Returns a block with one user. Throws PyTorch's `OutOfMemoryError`.
  void* allocate(c10::DeviceIndex device, size_t nbytes);

  // Add a user to the block that starts at `address`, or remove one. The last one frees the block.
  // Both return false if there is no such block.
  bool add_user(void* address);
  bool remove_user(void* address);

  // Returns the chunks that have no block in use to the hixl device.
  void empty();

  Stats stats(c10::DeviceIndex device);
  void reset_stats(c10::DeviceIndex device, void (c10::CachingAllocator::Stat::*reset)());

  // A forked child shares the chunks with its parent, so it must neither read nor allocate them.
  void refuse_forked_child() const;

 private:
  struct Block {
    size_t nbytes;
    c10::DeviceIndex device;
    bool is_small;  // small blocks have their own chunks, so that they do not fragment large ones
    bool starts_chunk;
    int users = 0;
    size_t requested = 0;
  };
  using Blocks = std::map<char*, Block>;
  using FreeBlock = std::tuple<c10::DeviceIndex, bool, size_t, char*>;  // in best-fit order

  BlockCache();
  void* take(const Block& wanted);
  void* take_from_new_chunk(const Block& wanted, size_t chunk_bytes, std::string& why_not);
  bool is_free_continuation(Blocks::iterator block) const;
  void count_block(const Block& block, bool is_added);
  void count_chunk(const Block& chunk, bool is_added);
  static FreeBlock key_of(Blocks::const_iterator block);

  std::mutex mutex_;
  Blocks blocks_;
  std::set<FreeBlock> free_;
  std::array<Stats, kMaxDevices> stats_;
  bool is_forked_child_ = false;
};

}  // namespace npu
