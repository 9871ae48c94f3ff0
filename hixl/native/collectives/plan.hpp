// A plan is one rank's part of a collective, as data. It depends on no count.
//
// The input and the output are each cut into *pieces*, and a plan speaks only of those. A `Layout`
// gives their lengths when it runs. A *round* moves pieces either within the server or across
// servers, and reads all its sources before it writes any target.
//
// The executor bounds its memory by taking a *window* of every piece through all the rounds, then
// the next. So element i of a piece may depend only on element i of others.
//
// No output is written until every rank has heard every other's digest of the call. The rounds that
// carry the digests are the *opening*. Ranks that made different calls must still meet in it, so it
// has one shape for each topology:
//   one server   the first round;
//   a pair       one message each way;
//   any other    the leaders collect from their servers and report to the first leader, the *hub*,
//                which answers; then they tell their servers. Two leaders just swap messages.
// A plan of another shape is preceded by a barrier.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "collectives/table.hpp"
#include "collectives/topology.hpp"
#include "kernels/kernels.hpp"

namespace hixl {

enum Space : int { kInput, kOutput, kScratch };

struct Place {
  static constexpr int kWhole = -1, kNothing = -2;

  Space space = kInput;
  int piece = kWhole;
  int slot = 0;  // in scratch, where `piece` gives only the length
};

// In elements.
struct Layout {
  size_t total = 0;
  size_t stride = 0;               // of equal pieces; the last may be shorter, or empty
  const size_t* starts = nullptr;  // or of each piece, and the end of the last

  // Two owners never write to one cache line.
  static Layout split(size_t total, size_t num_pieces) {
    return {total, round_up((total + num_pieces - 1) / num_pieces, 64)};
  }
  size_t start(int piece) const {
    return piece < 0 ? 0 : starts ? starts[piece] : std::min(total, piece * stride);
  }
  size_t length(int piece) const {
    if (piece < 0) return piece == Place::kWhole ? total : 0;
    return start(piece + 1) - start(piece);
  }
};

struct Round {
  // Within a server: a place that others read from this rank's `lane`.
  struct Offer {
    Place place;
    int lane;
  };
  // Across servers. Neighbours in a list that have the same peer make one message.
  struct Transfer {
    int peer;
    Place place;
  };
  struct Source {
    int rank;
    int lane;  // as that rank's offer gives it; across servers, the index of the receive
  };
  // Combines `sources[first, first + count)` in that order. This rank's own is at `own`.
  struct Step {
    Place target, own;
    int first, count;
  };

  bool is_across = false;
  // With none, each step copies its one source. With one, what is received is only a source, and
  // the place of a receive gives only its length.
  std::optional<Stage> stage = {};
  std::vector<Offer> offers = {};
  std::vector<Transfer> sends = {}, receives = {};
  std::vector<Step> steps = {};
  std::vector<Source> sources = {};
  int num_lanes = 1;         // the same on all ranks of the server
  bool is_pairwise = false;  // each offer has one reader, and its lane is that rank's index
};

struct Plan {
  // All ranks have the same rounds across servers, and the ranks of a server the same within it.
  std::vector<Round> rounds = {};
  bool has_opening = false;
  bool is_relayed = false;      // all of it is the opening, so it runs as one window
  bool is_one_way = false;      // no server both sends and receives, or this rank's only sends
  bool moves_whole = false;     // its longest place is a whole array, and not a piece
  int num_pieces = 0;           // if not 0, it cuts both arrays into so many for itself
  int num_lanes = 1;            // the most that a round has
  int num_slots = 0;            // of scratch
  Space scratch_like = kInput;  // whose layout the pieces in scratch have
};

// Only all_reduce, broadcast and all_gather have an `Algorithm::latency` of their own.
// With `strict`, sums keep plain rank order across servers too.
Plan make_plan(const Topology& topology, Operation operation, Algorithm algorithm, int root,
               bool strict);

}  // namespace hixl
