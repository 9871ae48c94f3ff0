#include "collectives/collective.hpp"

#include <sys/mman.h>

namespace hixl {
namespace {

// What a rank sends to each peer before it sends the rows.
struct Sizes {
  uint64_t num_rows;    // that it sends to this peer
  uint64_t most_rows;   // the most that it sends to any one peer
  uint64_t has_output;  // whether its caller gave an output array, which may have the wrong size
};
constexpr size_t kWordsOfSizes = sizeof(Sizes) / sizeof(uint64_t);

// The first run of `broadcast_value` carries the value's length and its first bytes, so most values
// need no second run. Within a server these words share the cache line of the tick. Across servers
// there are more of them, because extra bytes cost less than a second message.
size_t value_head_words(const Topology& topology) { return topology.num_servers() == 1 ? 6 : 64; }

Span span_of(uint64_t* words, size_t count) {
  return {reinterpret_cast<std::byte*>(words), count * sizeof *words};
}

// Fills `starts` with the prefix sums of the lengths. Returns the greatest length.
size_t accumulate(std::vector<size_t>& starts, size_t size, auto length_of) {
  size_t longest = 0;
  starts.resize(size + 1);
  starts[0] = 0;
  for (size_t rank = 0; rank < size; ++rank) {
    const size_t length = length_of(rank);
    starts[rank + 1] = starts[rank] + length, longest = std::max(longest, length);
  }
  return longest;
}

Layout layout_of(const std::vector<size_t>& starts) { return {starts.back(), 0, starts.data()}; }

void set_layouts(Request& request, Layout piece, Layout pieces) {
  using enum Operation;
  const Operation operation = request.operation;
  request.in = operation == gather || operation == all_gather ? piece : pieces;
  request.out = operation == scatter || operation == reduce_scatter ? piece : pieces;
  request.nbytes = pieces.total * request.elements->itemsize;
}

void lay_out_evenly(Request& request, size_t count, size_t size) {
  using enum Operation;
  const Operation operation = request.operation;
  const bool is_whole = operation == all_reduce || operation == reduce || operation == broadcast;
  request.longest = count;
  set_layouts(request, {count, count}, {is_whole ? count : count * size, count});
}

}  // namespace

bool Collective::start_next(Executor& executor, const Topology& topology) {
  const int run = num_runs_++;
  switch (form) {
    case kFixed:
      if (run == 0) lay_out(topology), executor.start(request);
      return run == 0;
    case kRows:
      if (run < 2) executor.start(run == 0 ? sizes_request(topology) : rows_request(topology));
      return run < 2;
    case kValue:
      if (run == 2 || (run == 1 && finish_value(topology))) return false;
      executor.start(run == 0 ? value_head_request(topology) : request);
      return true;
    case kLocalBarrier:
      if (run == 0) executor.start_local_barrier();
      return run == 0;
    case kExchange:
      if (run == 0) executor.start_exchange(*packets);
      return run == 0;
  }
  return false;
}

void Collective::lay_out(const Topology& topology) {
  if (counts.empty()) return lay_out_evenly(request, count, topology.size);
  request.longest =
      accumulate(in_starts_, topology.size, [&](size_t rank) { return counts[rank]; });
  set_layouts(request, {counts[topology.rank]}, layout_of(in_starts_));
}

Request Collective::sizes_request(const Topology& topology) {
  const bool differs_by_peer = request.operation == Operation::all_to_all;
  const size_t size = topology.size, num_sent = (differs_by_peer ? size : 1) * kWordsOfSizes;
  const size_t most_rows = differs_by_peer ? std::ranges::max(counts) : num_rows;
  words_.resize(num_sent + size * kWordsOfSizes);
  for (size_t at = 0, peer = 0; at < num_sent; at += kWordsOfSizes, ++peer) {
    const Sizes sizes = {differs_by_peer ? counts[peer] : num_rows, most_rows, has_output};
    std::memcpy(&words_[at], &sizes, sizeof sizes);
  }
  Request sizes = {.operation = differs_by_peer ? Operation::all_to_all : Operation::all_gather,
                   .input = span_of(words_.data(), num_sent),
                   .output = span_of(&words_[num_sent], size * kWordsOfSizes),
                   .digest = request.digest};
  lay_out_evenly(sizes, sizeof(Sizes), size);
  return sizes;
}

// Each rank knows only whether its own output has the right size. If it has not, the rank sends
// `kPoison` as its digest, so that all ranks stop with a mismatch.
Request Collective::rows_request(const Topology& topology) {
  const size_t size = topology.size;
  const uint64_t* const received = &words_[words_.size() - size * kWordsOfSizes];
  size_t most_rows = 0;
  bool is_expected = true;
  num_rows = 0, request.is_agreed = true;
  accumulate(out_starts, size, [&](size_t peer) {
    Sizes sizes;
    std::memcpy(&sizes, received + peer * kWordsOfSizes, sizeof sizes);
    num_rows += sizes.num_rows, most_rows = std::max<size_t>(most_rows, sizes.most_rows);
    request.is_agreed &= !sizes.has_output;
    is_expected &= expected_rows.empty() || expected_rows[peer] == sizes.num_rows;
    return sizes.num_rows * row_bytes;
  });
  request.longest = most_rows * row_bytes;
  set_layouts(request, {request.input.nbytes}, layout_of(out_starts));
  if (request.operation == Operation::all_to_all) {
    accumulate(in_starts_, size, [&](size_t peer) { return counts[peer] * row_bytes; });
    request.in = layout_of(in_starts_), request.nbytes = request.longest * size;
  }
  result_bytes = out_starts.back();
  const bool has_result = request.operation != Operation::gather || request.root == topology.rank;
  if (!has_output && has_result) allocate(result_bytes);
  Request rows = request;
  if (has_output && (request.output.nbytes != result_bytes || !is_expected)) rows.digest = kPoison;
  return rows;
}

Request Collective::value_head_request(const Topology& topology) {
  words_.resize(value_head_words(topology));
  const Span words = span_of(words_.data(), words_.size());
  Request head = {
      .operation = Operation::broadcast, .root = request.root, .digest = request.digest};
  (topology.rank == request.root ? head.input : head.output) = words;
  words_[0] = request.input.nbytes;
  copy_bytes(words.data + sizeof words_[0], request.input.data,
             std::min(request.input.nbytes, words.nbytes - sizeof words_[0]));
  lay_out_evenly(head, words.nbytes, topology.size);
  return head;
}

// Returns whether the first run carried the whole value. If not, `request` is ready to fetch it.
bool Collective::finish_value(const Topology& topology) {
  const Span first = span_of(&words_[1], words_.size() - 1);
  result_bytes = words_[0];
  if (topology.rank != request.root) {
    allocate(result_bytes);
    if (result_bytes <= first.nbytes) copy_bytes(allocated.get(), first.data, result_bytes);
  }
  request.is_agreed = true;
  lay_out_evenly(request, result_bytes, topology.size);
  return result_bytes <= first.nbytes;
}

// Allocates the result. It asks for huge pages from the same size as NumPy does.
void Collective::allocate(size_t nbytes) {
  constexpr size_t kHugeFromBytes = 4 << 20;
  allocated.reset(new std::byte[nbytes]);
  request.output = {allocated.get(), nbytes};
  if (nbytes < kHugeFromBytes) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(allocated.get()) % getpagesize();
  madvise(allocated.get() + skipped, nbytes - skipped, MADV_HUGEPAGE);
}

}  // namespace hixl
