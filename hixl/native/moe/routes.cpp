#include "moe/routes.hpp"

#include <stdexcept>

namespace hixl {

Routes::Routes(const ExpertMap& expert_map, std::span<const int32_t> table,
               std::vector<size_t> starts, std::vector<size_t> num_tokens_by_rank, size_t num_slots,
               size_t alignment)
    : expert_map(expert_map),
      num_tokens(std::move(num_tokens_by_rank)),
      num_slots(num_slots),
      counts(expert_map.rank_of_physical_expert.size()),
      first_rows(counts.size()),
      tokens_from(num_tokens.size()),
      rows_from(num_tokens.size()),
      starts_(std::move(starts)),
      routes_(table.size()) {
  const size_t size = expert_map.server.size();
  if (starts_.size() != size || num_tokens.size() != size || alignment == 0) {
    throw std::invalid_argument("the table does not fit the group");
  }
  const auto for_each_used_slot = [&](auto body) {
    for (size_t source = 0; source < size; ++source) {
      for (size_t token = 0, entry = starts_[source]; token < num_tokens[source]; ++token) {
        for (const size_t end = entry + num_slots; entry < end; ++entry) {
          if (entry >= table.size()) throw std::invalid_argument("the table is too short");
          if (table[entry] != -1) body(source, end, entry, table[entry]);
        }
      }
    }
  };
  for_each_used_slot([&](size_t, size_t, size_t, int32_t expert) { ++counts.at(expert); });

  std::vector<size_t> filled(size);
  for (size_t expert = 0; expert < counts.size(); ++expert) {
    size_t& rows = filled.at(expert_map.rank_of_physical_expert[expert]);
    first_rows[expert] = rows;
    rows += (counts[expert] + alignment - 1) / alignment * alignment;
    if (rows > UINT32_MAX) throw std::invalid_argument("a rank would get more than 2^32 rows");
  }
  num_rows = filled[expert_map.rank];

  std::vector<int64_t> next_rows = first_rows;
  size_t latest_token = 0;  // identifies a token by the index at which its entries end
  for_each_used_slot([&](size_t source, size_t token, size_t entry, int32_t expert) {
    const int32_t rank = expert_map.rank_of_physical_expert[expert];
    routes_[entry] = {rank, uint32_t(next_rows[expert]++)};
    const bool is_mine = rank == expert_map.rank;
    rows_from[rank] += int32_t(source) == expert_map.rank;
    tokens_from[source] += is_mine & (token != latest_token);
    latest_token = is_mine ? token : latest_token;
  });
}

std::vector<int64_t> Routes::origins() const {
  std::vector<int64_t> entries(num_rows, -1);
  for (size_t entry = 0; entry < routes_.size(); ++entry) {
    if (routes_[entry].rank == expert_map.rank) entries[routes_[entry].row] = entry;
  }
  return entries;
}

}  // namespace hixl
