// A run is a plan together with the arrays and the counts of one call.
#pragma once

#include "base/span.hpp"
#include "collectives/plan.hpp"
#include "transport/channel.hpp"

namespace hixl {

// What the executor must know about the elements. The default is bytes that are not reduced.
struct Elements {
  size_t itemsize = 1;
  size_t partial_itemsize = 1;
  std::array<Kernel, 3> kernels = {};  // by `Stage`

  const Kernel& kernel(Stage stage) const { return kernels[size_t(stage)]; }
};

inline constexpr Elements kMovedBytes;

// The digest that a rank sends after it has seen a mismatch. No real call has this digest.
constexpr uint64_t kPoison = 0;

struct Request {
  Operation operation = Operation::all_reduce;
  int root = 0;
  Span input = {}, output = {};  // a rank sets only the arrays that it uses
  Layout in = {}, out = {};      // every rank sets both layouts
  size_t longest = 0;            // the length of the longest piece on any rank
  size_t nbytes = 0;             // the size by which the table chooses; equal on all ranks
  const Elements* elements = &kMovedBytes;
  uint64_t digest = kPoison;  // a hash of all that the ranks must agree on
  bool is_agreed = false;     // an earlier run of this call has compared the digests
};

struct Run : Request {
  // A range of elements in every piece, within one window.
  struct Range {
    size_t window, start, stop;
  };

  Range whole(size_t window) const {
    return {window, window * window_length, std::min(longest, (window + 1) * window_length)};
  }

  size_t itemsize(Place place) const {
    return place.space == kScratch ? elements->partial_itemsize : elements->itemsize;
  }

  MutableBytes part(Place place, Range range) const {
    const Layout& layout = (place.space == kScratch ? plan->scratch_like : place.space) ? out : in;
    const size_t stop = std::min(range.stop, layout.length(place.piece)), size = itemsize(place);
    if (stop <= range.start) return {};
    const size_t nbytes = (stop - range.start) * size;
    if (place.space != kScratch) {
      return {span(place).data + (layout.start(place.piece) + range.start) * size, nbytes};
    }
    const size_t slot = range.window % depth * plan->num_slots + place.slot;
    return {scratch + slot * slot_bytes + (range.start - range.window * window_length) * size,
            nbytes};
  }

  const Span& span(Place place) const { return place.space == kInput ? input : output; }
  uint64_t digest_to_send() const { return is_agreed_so_far ? digest : kPoison; }
  void compare(uint64_t theirs) { is_agreed_so_far &= theirs == digest; }

  const Plan* plan = nullptr;
  Choice choice = {};
  size_t window_length = 1;  // in elements
  size_t depth = 1;          // how many windows can be in flight at once
  std::byte* scratch = nullptr;
  size_t slot_bytes = 0;
  bool is_agreed_so_far = true;  // false after a mismatch; no array is then read or written
};

}  // namespace hixl
