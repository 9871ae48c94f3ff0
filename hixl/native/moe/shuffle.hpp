// Moves the rows of a batch along their routes: dispatch sends the tokens to the experts, and
// combine brings the experts' outputs back.
//
// The batch moves in *chunks*. A chunk is the same range of tokens on every rank. The rows of a
// chunk that one rank sends to a rank on another server form one *packet*. Within a server, all
// ranks go through the chunk in the same order, so each can compute the position of every row in
// every lane without any message. Each rank fills its own lanes, and a tick ends when the lanes of
// any rank are full. collectives/lockstep.hpp defines lanes and ticks.
#pragma once

#include <functional>

#include "collectives/lockstep.hpp"
#include "kernels/kernels.hpp"
#include "moe/routes.hpp"

namespace hixl {

using Packet = std::span<const std::byte>;

struct Chunk {
  size_t start, stop;
  size_t lane_bytes;   // how much of a lane to fill per tick; equal on all ranks of a server
  bool streams_lanes;  // whether writes to the slots' lanes bypass the cache
  std::vector<Packet> packets;          // by sender
  std::function<void()> local_barrier;  // posts the tick, and waits for all local peers
};

// The wire format of a token: its values, then, if they are quantised, a float32 scale per group.
struct Encoding {
  size_t hidden, itemsize;
  QuantizeFn* quantize;  // null if the values are not quantised
  size_t group;          // values that share a scale

  size_t value_bytes() const { return quantize ? hidden : hidden * itemsize; }
  size_t scale_bytes() const { return quantize ? (hidden + group - 1) / group * sizeof(float) : 0; }
  size_t wire_bytes() const { return value_bytes() + scale_bytes(); }
};

struct Dispatch {
  const Routes& routes;
  Encoding encoding;
  const std::byte* tokens;
  std::byte *rows, *scales;
  bool streams;

  void clear_padding() const;
  // Writes each of this rank's tokens for the server of `peer` once. Returns the bytes written.
  size_t pack(size_t start, size_t stop, size_t peer, std::span<std::byte> packet) const;
  void run(Lockstep& lockstep, Chunk chunk) const;

 private:
  void encode(std::byte* wire, size_t token) const;
  void deliver(std::span<const Route> slots, const std::byte* wire,
               const std::byte* next = nullptr) const;
};

struct Combine {
  const Routes& routes;
  RowKernels kernels;
  size_t hidden;
  const std::byte* rows;
  const float* weights;
  std::byte* output;
  std::vector<const std::byte*> lent;  // by local rank: its rows if it lends them, or null

  // Writes this rank's rows for the tokens of `peer`. Returns the bytes written.
  size_t pack(size_t start, size_t stop, size_t peer, std::span<std::byte> packet) const;
  void run(Lockstep& lockstep, const Chunk& chunk) const;

 private:
  size_t row_bytes() const { return hidden * kernels.itemsize; }
  void run_columns(Lockstep& lockstep, Chunk chunk, size_t offset, size_t nbytes) const;
};

}  // namespace hixl
