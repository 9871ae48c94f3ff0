#include "pool/policy.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

namespace hixl::pool {
namespace {

constexpr size_t kHorizon = Adaptive::kHorizon;
constexpr size_t kEpochsPerFill = 8, kMinEpochUses = 64;
constexpr size_t kGhostsPerBlock = 8, kMinGhosts = 1 << 16;
constexpr double kDecay = 0.998;  // the share of the statistics that is kept for the next epoch
// With this many hits, a kind's own hit rate weighs as much as the overall rate.
constexpr double kPriorHits = 10;

// A caller's key need not be a good hash.
uint64_t hash_of(std::string_view key) { return std::hash<std::string_view>()(key); }
uint64_t tag_of(uint64_t hash) { return hash >> 40 | 1; }

// Ages within about 25% of each other share their statistics. Returns the weight of each pair.
const std::vector<double>& smoothing_weights() {
  static const std::vector<double> weights = [] {
    std::vector<double> all;
    for (size_t age = 0; age < kHorizon; ++age) {
      for (size_t other = 0; other < kHorizon; ++other) {
        const double distance = (std::log1p(age) - std::log1p(other)) / 0.25;
        const double weight = std::exp(-distance * distance / 2);
        all.push_back(weight > 1e-12 ? weight : 0);
      }
    }
    return all;
  }();
  return weights;
}

}  // namespace

Usage Adaptive::on_added(std::string_view key, const Usage* next) {
  // A block's kind is never below that of the next block, which depends on it.
  int kind = next ? std::max<int>(1, next->kind) : 0;
  if (num_ghosts_ != 0) {
    const uint64_t hash = hash_of(key);
    if (Ghost& ghost = ghosts_[hash % num_ghosts_]; ghost.tag == tag_of(hash)) {
      kind = std::max(kind, count_hit({ghost.epoch, ghost.kind}));
      ghost = {};
    }
  }
  return enter(kind);
}

void Adaptive::on_evicted(std::string_view key, Usage usage, size_t num_held) {
  if (2 * num_ghosts_ < kGhostsPerBlock * num_held) {
    // Unlike a vector, `calloc` does not touch the pages, which would pause a large pool.
    const size_t count = std::max(kGhostsPerBlock * num_held, kMinGhosts);
    ghosts_.reset(static_cast<Ghost*>(std::calloc(count, sizeof(Ghost))));
    num_ghosts_ = ghosts_ ? count : 0;
  }
  if (num_ghosts_ == 0) return on_removed(usage);
  const uint64_t hash = hash_of(key);
  Ghost& ghost = ghosts_[hash % num_ghosts_];
  if (ghost.tag != 0) on_removed({ghost.epoch, ghost.kind});
  ghost = {usage.epoch, usage.kind, tag_of(hash)};
}

void Adaptive::on_removed(Usage usage) {
  if (age_of(usage) < kHorizon) --waiting_[usage.epoch % kHorizon][usage.kind];
}

void Adaptive::advance(size_t num_uses, size_t num_held) {
  uses_ += num_uses;
  if (uses_ < std::max(num_held / kEpochsPerFill, kMinEpochUses)) return;
  for (size_t age = 0; age < kHorizon; ++age) {
    const auto& waiting = waiting_[(epoch_ - age) % kHorizon];
    for (int kind = 0; kind < kNumKinds; ++kind) {
      hits_[age][kind] = hits_[age][kind] * kDecay + new_hits_[age][kind];
      chances_[age][kind] = chances_[age][kind] * kDecay + waiting[kind] + new_hits_[age][kind];
    }
  }
  waiting_[++epoch_ % kHorizon] = {};
  new_hits_ = {};
  uses_ = 0;
  has_scores_ = false;
}

double Adaptive::score(Usage usage) {
  if (!has_scores_) update_scores();
  const uint64_t age = age_of(usage);
  return age < kHorizon ? scores_[age][usage.kind] - age * 1e-12 : -double(age);
}

int Adaptive::count_hit(Usage usage) {
  on_removed(usage);
  if (const uint64_t age = age_of(usage); age < kHorizon) ++new_hits_[age][usage.kind];
  return std::clamp<int>(usage.kind + 1, 2, kNumKinds - 1);
}

Usage Adaptive::enter(int kind) {
  ++waiting_[epoch_ % kHorizon][kind];
  return {epoch_, uint64_t(kind)};
}

// The score is the best hit rate at this age or a later one, of this kind or a lower one.
void Adaptive::update_scores() {
  for (size_t age = kHorizon; age-- > 0;) {
    const double* const weights = &smoothing_weights()[age * kHorizon];
    std::array<double, kNumKinds> hits = {}, chances = {};
    for (size_t other = 0; other < kHorizon; ++other) {
      if (weights[other] == 0) continue;
      for (int kind = 0; kind < kNumKinds; ++kind) {
        hits[kind] += weights[other] * hits_[other][kind];
        chances[kind] += weights[other] * chances_[other][kind];
      }
    }
    const auto sum = [](const auto& counts) { return std::reduce(counts.begin(), counts.end()); };
    const double overall_rate = sum(hits) / (sum(chances) + 1e-9) + 1e-12;
    double best = 0;
    for (int kind = 0; kind < kNumKinds; ++kind) {
      const double rate = (hits[kind] + kPriorHits) / (chances[kind] + kPriorHits / overall_rate);
      best = std::max({best, rate, age + 1 < kHorizon ? scores_[age + 1][kind] : 0});
      scores_[age][kind] = best;
    }
  }
  has_scores_ = true;
}

}  // namespace hixl::pool
