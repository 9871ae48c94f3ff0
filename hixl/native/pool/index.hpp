// The stored keys of one tier, and their eviction order. `kvpool/pool/index.py` adds the tenants'
// shares and quotas. Every call holds the GIL, so another thread sees it whole or not at all.
//
// Keys come in *chains*: the blocks of one prompt, first to last. A block is useless without the
// blocks before it, so a chain is always queued from its end, and its first block is evicted last.
#pragma once

#include <map>
#include <string>

#include "pool/table.hpp"

namespace hixl::pool {

// Each tenant has a queue for each kind of entry, oldest first. Pinned entries are in none.
class Index {
 public:
  explicit Index(bool is_adaptive)
      : policy_(is_adaptive ? std::make_unique<Adaptive>() : std::make_unique<Lru>()) {}

  // `_native.pyi` describes these.
  void pin(nb::list chain);
  nb::list unpin(nb::list chain);
  void use(nb::list pinned);
  void add(nb::list pinned);
  void remove(Entry& entry);
  Entry* least_useful(const nb::str& tenant);
  void evict(Entry& entry);
  nb::list evict_of_size(const nb::str& tenant, int64_t min_bytes, int64_t max_bytes, size_t count);
  Entry* first_from(int64_t offset) const;

  Table entries;
  int64_t pinned_bytes = 0;

 private:
  using Queues = std::array<Link, kNumKinds>;

  void drop(Entry& entry);
  Queues& queues_of(const nb::str& tenant);

  std::unique_ptr<Lru> policy_;
  std::map<std::string, Queues, std::less<>> queues_;
  ByOffset by_offset_;
};

}  // namespace hixl::pool
