// One collective call: a run of the executor, or two if the ranks must first learn the sizes.
#pragma once

#include <exception>
#include <memory>

#include "collectives/executor.hpp"
#include "transport/progress.hpp"

namespace hixl {

class Collective : public Task {
 public:
  enum Form : uint8_t {
    kFixed,     // all ranks know all sizes
    kRows,      // gather, all_gather or all_to_all, where only the sender knows how many rows
    kValue,     // broadcast of bytes whose number only the root knows
    kMeeting,   // see `Executor::start_meeting`
    kExchange,  // see `Executor::start_exchange`
  };

  // Starts the next run on the executor. Returns false if there is none left.
  bool start_next(Executor& executor, const Topology& topology);

  // What the caller sets. In `request`, only the operation, the root, the spans, the elements and
  // the digest. Counts are in the request's elements.
  Form form = kFixed;
  Request request;
  size_t count = 0;            // of the array, or where it has pieces, of each
  std::vector<size_t> counts;  // by rank: of uneven pieces; or for `kRows`, the rows to send
  size_t row_bytes = 0, num_rows = 0;  // for `kRows`; afterwards `num_rows` is the result's
  bool has_output = false;             // for `kRows`: or else one is allocated
  AcrossServers::Parcels* parcels = nullptr;

  // The outcome.
  std::shared_ptr<std::byte[]> allocated;  // the result, if the call had no output
  size_t result_bytes = 0;
  std::vector<size_t> out_starts;  // where each rank's part of an uneven result begins
  bool is_mismatch = false;
  std::exception_ptr error;

 private:
  void lay_out(const Topology& topology);
  Request sizes_request(const Topology& topology);
  Request rows_request(const Topology& topology);
  Request value_head_request(const Topology& topology);
  bool finish_value(const Topology& topology);
  void allocate(size_t nbytes);

  int num_runs_ = 0;
  std::vector<size_t> in_starts_;
  std::vector<uint64_t> words_;  // what this rank tells, and behind that, what it is told
};

}  // namespace hixl
