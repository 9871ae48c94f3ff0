// A plan describes one rank's part of a collective, as data. It does not depend on element counts.
//
// The input and the output are each cut into *pieces*, and a plan refers only to pieces. A `Layout`
// gives their lengths when the plan runs. A *round* moves pieces either within the server or across
// servers. It reads all its sources before it writes any target.
//
// To bound its memory, the executor takes one *window* (a range of elements) of every piece through
// all the rounds, and then the next window. So element i of a piece may depend only on element i of
// other pieces.
//
// A *digest* is a hash of everything in a call that the ranks must agree on. No output is written
// until every rank knows that all digests are equal. The rounds that carry the digests are the
// *opening*. Ranks that made different calls must still exchange these messages, so the opening has
// one fixed form for each topology:
//   one server   the first round;
//   a pair       one message in each direction;
//   any other    a *relay*: the leaders collect from their servers and send to the first leader,
//                the *hub*. The hub replies, and the leaders pass its reply to their servers.
//                With two servers, the leaders just exchange one message each.
// If a plan does not begin in this form, the executor runs a barrier before it.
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
  int slot = 0;  // only for `kScratch`, where `piece` gives just the length
};

// Where the pieces of an array start. All numbers are in elements.
struct Layout {
  size_t total = 0;
  size_t stride = 0;  // the length of equal pieces; the last ones may be shorter, or empty
  const size_t* starts = nullptr;  // for uneven pieces: each start, then the end of the last

  // Rounds the pieces up, so that two ranks never write to the same cache line.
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
  // Within a server: a place that peers read from this rank's `lane`.
  struct Offer {
    Place place;
    int lane;
  };
  // Across servers: a send or a receive. Consecutive entries with the same peer form one message.
  struct Transfer {
    int peer;
    Place place;
  };
  struct Source {
    int rank;
    int lane;  // the lane of that rank's offer; across servers, an index into `receives`
  };
  // Combines `sources[first, first + count)`, in that order, into `target`. If this rank is one of
  // the sources, its data is at `own`.
  struct Step {
    Place target, own;
    int first, count;
  };

  bool is_across = false;
  // Without a stage, each step copies its one source. With a stage, the steps reduce: received data
  // is then only a source, and the place of a receive gives only its length.
  std::optional<Stage> stage = {};
  std::vector<Offer> offers = {};
  std::vector<Transfer> sends = {}, receives = {};
  std::vector<Step> steps = {};
  std::vector<Source> sources = {};
  int num_lanes = 1;         // the same on all ranks of the server
  bool is_pairwise = false;  // each offer has one reader, and its lane is that rank's index
};

struct Plan {
  // All ranks have the same number of rounds across servers. The ranks of one server also have the
  // same number of rounds within it.
  std::vector<Round> rounds = {};
  bool has_opening = false;
  bool is_relayed = false;      // the whole plan is the opening, so it runs as one window
  bool is_one_way = false;      // no server both sends and receives, or this server only sends
  bool moves_whole = false;     // its longest place is a whole array, and not a piece
  int num_pieces = 0;           // if not 0, both arrays are split into this many equal pieces
  int num_lanes = 1;            // the maximum over the rounds
  int num_slots = 0;            // the number of scratch buffers
  Space scratch_like = kInput;  // pieces in scratch have the lengths of this array's pieces
};

// Only all_reduce, broadcast and all_gather have a separate plan for `Algorithm::latency`. With
// `strict`, reductions keep plain rank order across servers too.
Plan make_plan(const Topology& topology, Operation operation, Algorithm algorithm, int root,
               bool strict);

}  // namespace hixl
