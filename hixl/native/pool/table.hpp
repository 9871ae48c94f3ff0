// A hash table of entries for millions of keys, which never pauses its thread for long.
#pragma once

#include <array>
#include <random>
#include <vector>

#include "pool/entry.hpp"

namespace hixl::pool {

// It is split into shards that grow one at a time: moving a million keys at once would take tens of
// milliseconds. A shard uses linear probing, and its slots hold the keys themselves. So a search
// misses the cache only once, and `prefetch` can hide that.
class Table {
 public:
  static constexpr size_t kNumShards = 1024;

  // The seeds are secret, so that clients cannot choose keys that collide.
  Table() {
    std::random_device random;
    for (uint64_t& seed : seeds_) seed = uint64_t(random()) << 32 | random();
  }

  size_t size() const { return size_; }

  void prefetch(const Key& key) const {
    const Slots& slots = shard_of(key).slots;
    __builtin_prefetch(&slots[home_of(key, slots)]);
  }

  Entry* find(const Key& key) const {
    const Slots& slots = shard_of(key).slots;
    return static_cast<Entry*>(slots[place_of(key, slots)].entry.ptr());
  }

  // Returns false if the key has an entry already, which stays.
  bool add(Entry& entry) {
    const Key key = key_of(entry.key);
    Shard& shard = shards_[shard_number(key)];
    if (4 * (shard.size + 1) > 3 * shard.slots.size()) grow(shard.slots);
    Slot& slot = shard.slots[place_of(key, shard.slots)];
    if (entry.is_indexed || slot.entry) return false;
    slot = {key, nb::borrow(&entry)};
    ++shard.size, ++size_;
    return entry.is_indexed = true;
  }

  // The caller must own a reference to the entry.
  void remove(Entry& entry) {
    const Key key = key_of(entry.key);
    Shard& shard = shards_[shard_number(key)];
    Slots& slots = shard.slots;
    size_t hole = place_of(key, slots);
    if (slots[hole].entry.ptr() != &entry) throw nb::key_error("the entry is not in this index");
    slots[hole].entry.reset();
    // A search ends at an empty slot. So a later key moves into the hole if it has passed over it.
    const size_t mask = slots.size() - 1;
    for (size_t at = (hole + 1) & mask; slots[at].entry; at = (at + 1) & mask) {
      if (((at - home_of(slots[at].key, slots)) & mask) >= ((at - hole) & mask)) {
        std::swap(slots[hole], slots[at]);
        hole = at;
      }
    }
    --shard.size, --size_;
    entry.is_indexed = false;
  }

  nb::list keys_of_shard(size_t number) const {
    nb::list keys;
    for (const Slot& slot : shards_.at(number).slots) {
      if (slot.entry) keys.append(nb::bytes(slot.key.data(), sizeof(Key)));
    }
    return keys;
  }

 private:
  struct Slot {
    Key key;
    nb::object entry;  // null if the slot is empty
  };
  using Slots = std::vector<Slot>;  // their number is a power of 2, and one is always empty
  struct Shard {
    Slots slots = Slots(1);
    size_t size = 0;
  };

  uint64_t hash_of(const Key& key) const {
    const auto mix = [](uint64_t a, uint64_t b) {
      const __uint128_t product = __uint128_t(a) * b;
      return uint64_t(product >> 64) ^ uint64_t(product);
    };
    return mix(mix(key[0] ^ seeds_[0], key[1] ^ seeds_[1]), seeds_[2] | 1);
  }
  size_t shard_number(const Key& key) const { return hash_of(key) % kNumShards; }
  const Shard& shard_of(const Key& key) const { return shards_[shard_number(key)]; }
  size_t home_of(const Key& key, const Slots& slots) const {
    return hash_of(key) / kNumShards & (slots.size() - 1);
  }

  // Returns the key's slot, or the empty one where it belongs.
  size_t place_of(const Key& key, const Slots& slots) const {
    size_t at = home_of(key, slots);
    while (slots[at].entry && slots[at].key != key) at = (at + 1) & (slots.size() - 1);
    return at;
  }

  void grow(Slots& slots) const {
    Slots larger(2 * slots.size());
    for (Slot& slot : slots) {
      if (slot.entry) std::swap(larger[place_of(slot.key, larger)], slot);
    }
    slots.swap(larger);
  }

  std::array<uint64_t, 3> seeds_;
  std::vector<Shard> shards_ = std::vector<Shard>(kNumShards);
  size_t size_ = 0;
};

}  // namespace hixl::pool
