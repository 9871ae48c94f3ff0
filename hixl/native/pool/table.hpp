// A dict of entries for millions of keys, which never pauses its thread for long.
#pragma once

#include <array>

#include "pool/entry.hpp"

namespace hixl::pool {

// It is split into many dicts: resizing one with a million keys would take about 50 ms. Python's
// hash is random in each process, so clients cannot choose keys that collide.
class Table {
 public:
  size_t size() const { return size_; }
  const auto& shards() const { return shards_; }

  Entry* find(nb::handle key) const {
    return static_cast<Entry*>(PyDict_GetItem(shard_of(key).ptr(), key.ptr()));
  }

  // Returns false if the key has an entry already, which stays.
  bool add(Entry& entry) {
    if (entry.is_indexed) return false;
    PyObject* const stored = PyDict_SetDefault(shard_of(entry.key).ptr(), entry.key.ptr(), &entry);
    if (!stored) throw nb::python_error();
    entry.is_indexed = stored == &entry;
    size_ += entry.is_indexed;
    return entry.is_indexed;
  }

  // The caller must own a reference to the entry.
  void remove(Entry& entry) {
    if (find(entry.key) != &entry) throw nb::key_error("the entry is not in this index");
    nb::del(shard_of(entry.key)[entry.key]);
    entry.is_indexed = false;
    --size_;
  }

 private:
  // A prime, because each dict chooses its slots by the hash's low bits.
  static constexpr size_t kNumShards = 251;

  const nb::dict& shard_of(nb::handle key) const {
    return shards_[size_t(nb::hash(key)) % kNumShards];
  }

  std::array<nb::dict, kNumShards> shards_;
  size_t size_ = 0;
};

}  // namespace hixl::pool
