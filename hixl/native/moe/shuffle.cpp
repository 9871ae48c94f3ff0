#include "moe/shuffle.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "kernels/read_ahead.hpp"

namespace hixl {
namespace {

constexpr size_t kPieceBytes = 1024;  // copied between two prefetches

size_t in_whole_lines(size_t nbytes) { return (nbytes + kCacheLine - 1) / kCacheLine * kCacheLine; }

template <class Byte>
Byte* take(std::span<Byte>& packet, size_t nbytes) {
  if (packet.size() < nbytes) throw std::invalid_argument("a packet is too short for its rows");
  Byte* const taken = packet.data();
  packet = packet.subspan(nbytes);
  return taken;
}

template <class Test>
bool goes_to(std::span<const Route> slots, Test test) {
  return std::ranges::any_of(slots, [&](Route slot) { return slot.rank >= 0 && test(slot.rank); });
}

struct Staged {
  std::byte* lane;
  const std::byte* row;
};

void stage(std::span<const Staged> rows, size_t nbytes, bool streams) {
  const auto copy = streams ? fastest_kernels().stream : fastest_kernels().copy;
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto [lane, row] = rows[i];
    const std::byte* const next = rows[std::min(i + 1, rows.size() - 1)].row;
    for (size_t at = 0; at < nbytes; at += kPieceBytes) {
      const size_t piece = std::min(kPieceBytes, nbytes - at);
      read_ahead(row, next, nbytes, at, piece);
      copy(lane + at, row + at, piece);
    }
  }
  if (streams) end_streams();
}

}  // namespace

void Dispatch::clear_padding() const {
  const auto& ranks = routes.expert_map.rank_of_physical_expert;
  const auto [first, last] = std::ranges::equal_range(ranks, routes.expert_map.rank);
  size_t stop = routes.num_rows;
  for (size_t expert = last - ranks.begin(); expert-- > size_t(first - ranks.begin());) {
    const size_t start = routes.first_rows[expert] + routes.counts[expert];
    std::fill(rows + start * encoding.value_bytes(), rows + stop * encoding.value_bytes(),
              std::byte{});
    std::fill(scales + start * encoding.scale_bytes(), scales + stop * encoding.scale_bytes(),
              std::byte{});
    stop = routes.first_rows[expert];
  }
}

void Dispatch::encode(std::byte* wire, size_t token) const {
  const auto& [hidden, itemsize, quantize, group] = encoding;
  const std::byte* const values = tokens + token * hidden * itemsize;
  if (!quantize) return fastest_kernels().copy(wire, values, hidden * itemsize);
  for (size_t at = 0; at < hidden; at += group) {
    const float scale = quantize(wire + at, values + at * itemsize, std::min(group, hidden - at));
    std::memcpy(wire + hidden + at / group * sizeof scale, &scale, sizeof scale);
  }
}

// Copies a token to each of its rows on this rank. It copies one piece at a time, and meanwhile
// prefetches the `next` token from another core's cache.
void Dispatch::deliver(std::span<const Route> slots, const std::byte* wire,
                       const std::byte* next) const {
  const size_t value_bytes = encoding.value_bytes(), scale_bytes = encoding.scale_bytes();
  const size_t piece = next ? kPieceBytes : value_bytes;
  const auto copy = streams ? fastest_kernels().stream : fastest_kernels().copy;
  for (size_t at = 0; at < value_bytes; at += piece) {
    const size_t nbytes = std::min(piece, value_bytes - at);
    for (size_t line = 0; next && line < nbytes; line += kCacheLine) {
      __builtin_prefetch(next + at + line, 0, 2);
    }
    for (const auto [rank, row] : slots) {
      if (rank != routes.expert_map.rank) continue;
      copy(rows + row * value_bytes + at, wire + at, nbytes);
      if (at == 0) std::copy_n(wire + value_bytes, scale_bytes, scales + row * scale_bytes);
    }
  }
}

size_t Dispatch::pack(size_t start, size_t stop, size_t peer, std::span<std::byte> packet) const {
  const auto& server = routes.expert_map.server;
  const auto is_there = [&, there = server.at(peer)](size_t rank) { return server[rank] == there; };
  const size_t room = packet.size();
  for (size_t token = start; token < stop; ++token) {
    if (goes_to(routes.of(routes.expert_map.rank, token), is_there)) {
      encode(take(packet, encoding.wire_bytes()), token);
    }
  }
  return room - packet.size();
}

void Dispatch::run(Lockstep& lockstep, Chunk chunk) const {
  const int32_t me = routes.expert_map.rank;
  const auto &index = routes.expert_map.index, &proxy = routes.expert_map.proxy;
  const size_t size = index.size(), wire_bytes = encoding.wire_bytes();
  const size_t pitch = in_whole_lines(wire_bytes), room = std::max(pitch, chunk.lane_bytes);
  if (room > lockstep.slot_bytes()) throw std::invalid_argument("a token does not fit a slot");
  std::vector<size_t> filled(lockstep.size());
  std::vector<std::pair<std::span<const Route>, const std::byte*>> arrivals;
  const auto share = chunk.streams_lanes ? fastest_kernels().stream : fastest_kernels().copy;

  for (size_t at = chunk.start * size; at < chunk.stop * size;) {
    lockstep.begin_tick();
    std::ranges::fill(filled, 0);
    arrivals.clear();
    for (; at < chunk.stop * size; ++at) {
      const size_t source = at % size, token = at / size;
      const auto slots = routes.of(source, token);
      if (!goes_to(slots, [&](size_t rank) { return index[rank] >= 0; })) continue;
      const int32_t holder = proxy[source];
      size_t& used = filled[index[holder]];
      if (used + pitch > room) break;
      std::byte* const lane = lockstep.lanes(index[holder]) + used;
      const bool is_shared =
          goes_to(slots, [&](int32_t r) { return index[r] >= 0 && r != holder; });
      if (is_shared) used += pitch;

      if (holder != me) {
        if (goes_to(slots, [&](int32_t rank) { return rank == me; })) {
          arrivals.emplace_back(slots, lane);
        }
      } else if (int32_t(source) == me && encoding.quantize) {
        encode(lane, token);  // if the token is not shared, the next one reuses this lane
        deliver(slots, lane);
      } else {
        const std::byte* const wire = int32_t(source) == me
                                          ? tokens + token * wire_bytes
                                          : take(chunk.packets[source], wire_bytes);
        if (is_shared) share(lane, wire, wire_bytes);
        deliver(slots, wire);
      }
    }
    if (chunk.streams_lanes) end_streams();
    chunk.local_barrier();
    for (size_t i = 0; i < arrivals.size(); ++i) {
      const auto [slots, wire] = arrivals[i];
      deliver(slots, wire, i + 1 < arrivals.size() ? arrivals[i + 1].second : nullptr);
    }
  }
  if (streams) end_streams();
}

size_t Combine::pack(size_t start, size_t stop, size_t peer, std::span<std::byte> packet) const {
  const size_t room = packet.size();
  for (size_t token = start; token < stop; ++token) {
    for (const auto [rank, row] : routes.of(peer, token)) {
      if (rank != routes.expert_map.rank) continue;
      fastest_kernels().copy(take(packet, row_bytes()), rows + row * row_bytes(), row_bytes());
    }
  }
  return room - packet.size();
}

// All rows of a token must fit in one rank's lanes, so very wide rows move in ranges of columns.
void Combine::run(Lockstep& lockstep, const Chunk& chunk) const {
  const size_t widest = lockstep.slot_bytes() / routes.num_slots / kCacheLine * kCacheLine;
  if (widest == 0) throw std::invalid_argument("a token has too many slots");
  for (size_t offset = 0; offset < row_bytes(); offset += widest) {
    run_columns(lockstep, chunk, offset, std::min(widest, row_bytes() - offset));
  }
  // A lender may reuse its memory when this returns, so it waits until all peers have read it.
  if (std::ranges::count(lent, nullptr) != std::ssize(lent))
    lockstep.begin_tick(), chunk.local_barrier();
}

void Combine::run_columns(Lockstep& lockstep, Chunk chunk, size_t offset, size_t nbytes) const {
  const int32_t me = routes.expert_map.rank;
  const auto& index = routes.expert_map.index;
  const size_t size = index.size(), pitch = in_whole_lines(nbytes);
  const size_t token_bytes = routes.num_slots * pitch;  // the most that one token adds to a lane
  const bool pairs = 2 * token_bytes <= lockstep.pair_bytes();
  const size_t capacity = pairs ? lockstep.pair_bytes() : lockstep.slot_bytes();
  const size_t room = std::min(chunk.lane_bytes, capacity - token_bytes);
  std::vector<size_t> filled(lockstep.size() * (pairs ? lockstep.size() : 1));
  std::vector<const std::byte*> operands;
  std::vector<float> factors;
  std::vector<Staged> staged;
  std::vector<std::pair<size_t, size_t>> sums;  // this rank's tokens, with their operand counts

  for (size_t at = chunk.start * size; at < chunk.stop * size;) {
    lockstep.begin_tick();
    std::ranges::fill(filled, 0);
    operands.clear(), factors.clear(), sums.clear(), staged.clear();
    for (bool is_full = false; !is_full && at < chunk.stop * size; ++at) {
      const size_t token = at / size;
      const int32_t source = at % size;
      const auto slots = routes.of(source, token);
      if (index[source] < 0 || slots.empty()) continue;
      if (source == me) sums.emplace_back(token, 0);
      for (size_t slot = 0; slot < slots.size(); ++slot) {
        const auto [rank, row] = slots[slot];
        if (rank < 0) continue;
        const size_t place = row * row_bytes() + offset;
        const std::byte* operand = nullptr;
        if (index[rank] < 0) {
          if (source == me) operand = take(chunk.packets[rank], row_bytes()) + offset;
        } else if (rank == source) {
          if (source == me) operand = rows + place;
        } else if (lent[index[rank]]) {
          operand = lent[index[rank]] + place;
        } else {
          const size_t writer = index[rank], reader = index[source];
          size_t& used = filled[pairs ? writer * lockstep.size() + reader : writer];
          std::byte* const lane =
              (pairs ? lockstep.pair_lane(writer, reader) : lockstep.lanes(writer)) + used;
          if (rank == me) staged.push_back({lane, rows + place});
          operand = lane;
          is_full |= (used += pitch) > room;
        }
        if (source != me) continue;
        // Use the default NaN: rounding to bfloat16 preserves a NaN only if its lower half is zero.
        const float weight = weights[token * slots.size() + slot];
        factors.push_back(std::isnan(weight) ? NAN : weight);
        operands.push_back(operand);
        ++sums.back().second;
      }
    }
    stage(staged, nbytes, chunk.streams_lanes && !pairs);
    chunk.local_barrier();
    operands.resize(operands.size() + routes.num_slots, rows);  // for the kernel's prefetching
    size_t done = 0;
    for (const auto& [token, count] : sums) {
      kernels.weighted_sum(output + token * row_bytes() + offset, operands.data() + done,
                           factors.data() + done, count, nbytes / kernels.itemsize);
      done += count;
    }
    if (pairs) lockstep.swap_pair_lanes();
  }
}

}  // namespace hixl
