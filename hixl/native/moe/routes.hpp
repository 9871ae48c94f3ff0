// Computes where every token of a batch goes. All ranks get the same routes from the same table.
//
// A *physical expert* is one replica of an expert on one rank. Each token has `num_slots` (top-k)
// *slots*, and each slot holds the index of a physical expert, or -1. The *rows* that a rank
// receives are ordered by physical expert, then by source rank, then by token.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace hixl {

struct Route {
  int32_t rank = -1;  // -1 for an unused slot
  uint32_t row = 0;
};

// The placement of experts and ranks, as one rank sees it. It is the same for every batch.
struct ExpertMap {
  int32_t rank;
  std::vector<int32_t> rank_of_physical_expert;  // in non-decreasing order
  // By rank of the group:
  std::vector<int32_t> server;  // a number that is equal for the ranks of one server
  std::vector<int32_t> index;   // the index within this rank's server, or -1
  std::vector<int32_t> proxy;   // the local rank that forwards that rank's tokens
};

class Routes {
 public:
  // Rank r has `num_tokens[r]` tokens of `num_slots` entries, from entry `starts[r]` of the table.
  Routes(const ExpertMap& expert_map, std::span<const int32_t> table, std::vector<size_t> starts,
         std::vector<size_t> num_tokens, size_t num_slots, size_t alignment);

  // The routes of one token. Empty if `source` has no such token.
  std::span<const Route> of(size_t source, size_t token) const {
    if (token >= num_tokens[source]) return {};
    return {&routes_[starts_[source] + token * num_slots], num_slots};
  }

  // For each row of this rank, the index of its entry in the table, or -1 for padding.
  std::vector<int64_t> origins() const;

  const ExpertMap& expert_map;
  const std::vector<size_t> num_tokens;
  const size_t num_slots;
  size_t num_rows = 0;                      // of this rank, including padding
  std::vector<int64_t> counts, first_rows;  // by physical expert
  // By source rank: the tokens that this rank receives in dispatch, and the rows in combine.
  std::vector<int64_t> tokens_from, rows_from;

 private:
  const std::vector<size_t> starts_;
  std::vector<Route> routes_;
};

}  // namespace hixl
