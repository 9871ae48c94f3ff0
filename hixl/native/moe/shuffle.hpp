// Moves a batch's rows along its routes: tokens out to the experts, and their answers back.
//
// A *lap* is the same range of tokens on every rank. What crosses between servers in a lap is
// packed into one *parcel* for each pair, which a channel carries. Within a server, the ranks walk
// through the lap in one order, and so agree without a word on what lies where in whose lanes:
// each fills its own, and a tick ends when anyone's are full. See collectives/lockstep.hpp.
#pragma once

#include <functional>

#include "collectives/lockstep.hpp"
#include "kernels/kernels.hpp"
#include "moe/routes.hpp"

namespace hixl {

using Parcel = std::span<const std::byte>;

struct Lap {
  size_t start, stop;
  size_t lane_bytes;            // to aim for in a tick; the same on all ranks of a server
  bool streams_lanes;           // writes those of slots past the cache
  std::vector<Parcel> parcels;  // by sender
  std::function<void()> meet;   // posts the tick, and waits until every peer has done so
};

// On the way, a token is its values, then a float32 scale for each group of them if quantised.
struct Encoding {
  size_t hidden, itemsize;
  QuantizeFn* quantize;  // or null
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
  // My tokens for the server of `peer`, once each. Returns their size.
  size_t pack(size_t start, size_t stop, size_t peer, std::span<std::byte> parcel) const;
  void run(Lockstep& lockstep, Lap lap) const;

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
  std::vector<const std::byte*> lent;  // by rank of my server: its rows, if they are read in place

  // My rows for the tokens of `peer`. Returns their size.
  size_t pack(size_t start, size_t stop, size_t peer, std::span<std::byte> parcel) const;
  void run(Lockstep& lockstep, const Lap& lap) const;

 private:
  size_t row_bytes() const { return hidden * kernels.itemsize; }
  void run_columns(Lockstep& lockstep, Lap lap, size_t offset, size_t nbytes) const;
};

}  // namespace hixl
