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
    kFixed,         // all ranks know all sizes
    kRows,          // gather, all_gather or all_to_all where only the sender knows the row count
    kValue,         // broadcast where only the root knows the number of bytes
    kLocalBarrier,  // see `Executor::start_local_barrier`
    kExchange,      // see `Executor::start_exchange`
  };

  // Starts the next run on the executor. Returns false if there is none left.
  bool start_next(Executor& executor, const Topology& topology);

  // The caller sets these. In `request`, it sets only the operation, the root, the spans, the
  // elements and the digest. Counts are in elements, as `request.elements` defines them.
  Form form = kFixed;
  Request request;
  size_t count = 0;                    // of the whole array, or of each piece if it has pieces
  std::vector<size_t> counts;          // by rank: the length of its piece, or for `kRows` its rows
  size_t row_bytes = 0, num_rows = 0;  // for `kRows`; the run sets `num_rows` to the result's
  std::vector<size_t> expected_rows;   // for `kRows`, optional: what each rank must send here
  bool has_output = false;             // for `kRows`; if false, the run allocates an output
  AcrossServers::Packets* packets = nullptr;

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
  std::vector<uint64_t> words_;  // the words that this rank sends, then those that it receives
};

}  // namespace hixl
