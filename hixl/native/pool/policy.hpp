// Eviction policies. A policy gives each block a *kind*, and a score by its kind and age. The index
// evicts the block with the lowest score.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string_view>

namespace hixl::pool {

constexpr int kNumKinds = 9;

// What a policy knows of a block.
struct Usage {
  uint64_t epoch : 36 = 0;  // of its last use
  uint64_t kind : 4 = 0;
};

// Least recently used. All blocks have one kind, so the oldest in the queue is evicted.
class Lru {
 public:
  virtual ~Lru() = default;
  // `next` is the usage of the next block of the chain, or null for the last block.
  virtual Usage on_added(std::string_view /* key */, const Usage* /* next */) { return {}; }
  virtual Usage on_hit(Usage) { return {}; }
  virtual void on_evicted(std::string_view /* key */, Usage, size_t /* num_held */) {}
  virtual void on_removed(Usage) {}
  virtual void advance(size_t /* num_uses */, size_t /* num_held */) {}
  virtual double score(Usage) { return 0; }
};

// Measures how often blocks of each kind and age are used again, and keeps the likeliest.
//
// Kind 0 is the last block of a chain, used once. Kind n is any other block that has been used n
// times. Time is counted in uses: an *epoch* has as many uses as an eighth of the stored blocks. An
// evicted block leaves a *ghost* of 8 bytes in a hash table. If the block is added again, the ghost
// counts that as a hit and restores its kind. If all kinds have the same hit rates, only the age
// matters, as in LRU.
class Adaptive final : public Lru {
 public:
  static constexpr size_t kHorizon = 256;  // in epochs. Older blocks are evicted first

  Usage on_added(std::string_view key, const Usage* next) override;
  Usage on_hit(Usage usage) override { return enter(count_hit(usage)); }
  void on_evicted(std::string_view key, Usage usage, size_t num_held) override;
  void on_removed(Usage usage) override;
  void advance(size_t num_uses, size_t num_held) override;
  double score(Usage usage) override;

 private:
  using Counts = std::array<std::array<double, kNumKinds>, kHorizon>;
  struct Ghost {
    uint64_t epoch : 36, kind : 4;
    uint64_t tag : 24;  // a part of the key's hash, or 0 in an empty slot
  };

  uint64_t age_of(Usage usage) const { return Usage{epoch_ - usage.epoch}.epoch; }
  int count_hit(Usage usage);  // returns the block's new kind
  Usage enter(int kind);
  void update_scores();

  uint64_t epoch_ = 0, uses_ = 0;
  Counts waiting_ = {};   // blocks and ghosts, by the epoch of their last use
  Counts new_hits_ = {};  // in this epoch. This and the following are by age
  Counts hits_ = {}, chances_ = {}, scores_ = {};
  bool has_scores_ = false;  // they are computed at the first eviction of an epoch
  std::unique_ptr<Ghost[], decltype(&std::free)> ghosts_ = {nullptr, std::free};
  size_t num_ghosts_ = 0;
};

}  // namespace hixl::pool
