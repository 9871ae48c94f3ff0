// Where every token of a batch goes. All ranks work this out alike, from the same table.
//
// A *seat* is one copy of an expert on one rank. Each of a token's *slots* names a seat, or -1.
// A rank's *rows* are grouped by seat, then by source rank, then by token.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace hixl {

struct Route {
  int32_t rank = -1;  // of an unused slot
  uint32_t row = 0;
};

// What does not change from batch to batch, as one rank sees it.
struct ExpertMap {
  int32_t rank;
  std::vector<int32_t> rank_of_seat;  // never falls
  // By rank of the group:
  std::vector<int32_t> server;  // any number that the ranks of a server have in common
  std::vector<int32_t> index;   // within my server, or -1
  std::vector<int32_t> proxy;   // the rank of my server that passes its tokens on
};

class Routes {
 public:
  // Rank r has `num_tokens[r]` tokens of `num_slots` entries, from entry `starts[r]` of the table.
  Routes(const ExpertMap& seating, std::span<const int32_t> table, std::vector<size_t> starts,
         std::vector<size_t> num_tokens, size_t num_slots, size_t alignment);

  // Empty if that rank has fewer tokens.
  std::span<const Route> of(size_t source, size_t token) const {
    if (token >= num_tokens[source]) return {};
    return {&routes_[starts_[source] + token * num_slots], num_slots};
  }

  // For each of my rows, its entry in the table; for padding, -1.
  std::vector<int64_t> origins() const;

  const ExpertMap& seating;
  const std::vector<size_t> num_tokens;
  const size_t num_slots;
  size_t num_rows = 0;                          // mine, padding included
  std::vector<int64_t> counts, first_rows;      // by seat
  std::vector<int64_t> tokens_from, rows_from;  // by rank: what I receive in dispatch, in combine

 private:
  const std::vector<size_t> starts_;
  std::vector<Route> routes_;
};

}  // namespace hixl
