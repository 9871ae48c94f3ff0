// The inner loop of `collectives/diagnosis/replay.py`, which defines meetings and ends.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "base/view.hpp"

namespace hixl {
namespace {

template <class T>
using Column = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr int32_t kNobody = -1;

// The rank needs `operation` to have ended when it has done `share` of the own time before `next`.
struct End {
  int32_t operation, next;
  float share;
};

struct Meeting {
  double time_s = 0;               // of the latest arrival so far
  int32_t num_missing = 0;         // arrivals
  int32_t first_waiter = kNobody;  // the others follow through `Rank::next_waiter`
};

struct Rank {
  int64_t next, stop;  // operations
  std::span<const End> ends;
  double time_s = 0;
  float share = 0;  // of the own time before `next` that is done
  int32_t next_waiter = kNobody;
};

double replay(Column<int64_t> bounds, Column<int32_t> meeting_of, Column<float> own_s,
              Column<int64_t> end_bounds, Column<uint8_t> end_bytes, Column<float> transfer_s) {
  const size_t size = meeting_of.size();
  const std::span ends(reinterpret_cast<const End*>(end_bytes.data()),
                       end_bytes.size() / sizeof(End));
  require(own_s.size() == size && transfer_s.size() == size && bounds.size() == end_bounds.size(),
          "the columns differ in length");
  std::vector<Meeting> meetings(size);
  for (size_t operation = 0; operation < size; ++operation) {
    require(size_t(meeting_of(operation)) < size, "no such meeting");
    ++meetings[meeting_of(operation)].num_missing;
  }
  for (const End& end : ends) require(size_t(end.operation) < size, "no such operation");
  std::vector<Rank> ranks;
  std::vector<int32_t> ready;
  for (size_t rank = 0; rank + 1 < bounds.size(); ++rank) {
    const size_t first = end_bounds(rank), stop = end_bounds(rank + 1);
    require(bounds(rank) >= 0 && size_t(bounds(rank + 1)) <= size, "no such operation");
    require(first <= stop && stop <= ends.size(), "no such end");
    ranks.push_back({bounds(rank), bounds(rank + 1), ends.subspan(first, stop - first)});
    ready.push_back(rank);
  }

  const auto release = [&](Meeting& meeting) {
    meeting.num_missing = 0;
    int32_t waiter = std::exchange(meeting.first_waiter, kNobody);
    for (; waiter != kNobody; waiter = ranks[waiter].next_waiter) ready.push_back(waiter);
  };
  const auto work_until = [&](Rank& rank, float share) {
    if (rank.next < rank.stop) rank.time_s += own_s(rank.next) * (share - rank.share);
    rank.share = share;
  };
  const auto run_until_blocked = [&](int32_t index) {
    for (Rank& rank = ranks[index]; !rank.ends.empty() || rank.next < rank.stop;) {
      if (!rank.ends.empty() && std::min<int64_t>(rank.ends[0].next, rank.stop) <= rank.next) {
        const End& end = rank.ends[0];
        Meeting& meeting = meetings[meeting_of(end.operation)];
        if (meeting.num_missing > 0) {
          rank.next_waiter = std::exchange(meeting.first_waiter, index);
          return;
        }
        work_until(rank, end.share);
        rank.time_s = std::max(rank.time_s, meeting.time_s + transfer_s(end.operation));
        rank.ends = rank.ends.subspan(1);
      } else {
        work_until(rank, 1);
        Meeting& meeting = meetings[meeting_of(rank.next++)];
        rank.share = 0, meeting.time_s = std::max(meeting.time_s, rank.time_s);
        if (--meeting.num_missing == 0) release(meeting);
      }
    }
  };

  double finish_s = 0;
  for (Rank& rank : ranks) {
    for (;;) {
      while (!ready.empty()) {
        const int32_t index = ready.back();
        ready.pop_back();
        run_until_blocked(index);
      }
      if (rank.ends.empty()) break;
      // Wrongly matched records can form a cycle. Break it by not waiting for one meeting.
      release(meetings[meeting_of(rank.ends[0].operation)]);
    }
    finish_s = std::max(finish_s, rank.time_s);
  }
  return finish_s;
}

}  // namespace

void bind_replay(nb::module_& m) { m.def("replay", replay); }

}  // namespace hixl
