#include "backend.hpp"

namespace hixl_torch {
namespace {

using c10d::OpType;
using Result = Backend::Result;

Operand source_of(Tensors tensors) { return {tensors, false}; }
Operand target_of(Tensors tensors) { return {tensors, true}; }

void check_equal(size_t given, size_t needed, const char* what) {
  if (given != needed) {
    throw_usage_error(c10::str("expected ", needed, " ", what, ", but got ", given));
  }
}

void check_counts(const Operand& operand, size_t count) {
  for (size_t each : operand.counts) check_equal(each, count, "elements in each listed tensor");
}

Backend::List flatten(const Backend::Lists& lists) {
  Backend::List all;
  for (const Backend::List& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

}  // namespace

int Backend::checked_rank(const char* name, int64_t rank) const {
  if (rank < 0 || rank >= size_) {
    throw_usage_error(c10::str(name, " is ", rank, ", but the ranks are 0 to ", size_ - 1));
  }
  return rank;
}

void Backend::check_one_for_each_rank(Tensors tensors) const {
  check_equal(tensors.size(), size_, "tensors, one for each rank");
}

// With no `splits`, all ranks get the same number of rows.
void Backend::split_rows(Operand& operand, const at::Tensor& tensor,
                         const std::vector<int64_t>& splits) const {
  const int64_t num_rows = tensor.dim() ? tensor.size(0) : 1;
  if (splits.empty() && num_rows % size_ != 0) {
    throw_usage_error(c10::str(num_rows, " rows do not split among ", size_, " ranks"));
  }
  operand.counts.assign(size_, operand.count / size_);
  if (splits.empty()) return;
  check_equal(splits.size(), size_, "split sizes, one for each rank");
  int64_t sum = 0;
  for (int rank = 0; rank < size_; ++rank) {
    if (splits[rank] < 0 || splits[rank] > num_rows) {
      throw_usage_error(c10::str("a split size is ", splits[rank], ", of ", num_rows, " rows"));
    }
    sum += splits[rank];
    operand.counts[rank] = num_rows ? splits[rank] * (operand.count / num_rows) : 0;
  }
  check_equal(sum, num_rows, "rows in all split sizes together");
}

Result Backend::barrier(const c10d::BarrierOptions& options) {
  c10d::BarrierOptions untimed;
  untimed.asyncOp = options.asyncOp;
  const auto work = begin(OpType::BARRIER, "barrier", {}, {}, untimed);
  if (options.timeout <= kNoTimeout) return work->issue(HIXL_BARRIER, {}, {}), work;
  const double seconds = std::chrono::duration<double>(options.timeout).count();
  with_python([&] { work->add_python_call(control().attr("barrier")(seconds, options.asyncOp)); });
  return work;
}

Result Backend::broadcast(List& tensors, const c10d::BroadcastOptions& options) {
  const int root = checked_rank("root", options.rootRank);
  const auto work = begin(OpType::BROADCAST, "broadcast", tensors, tensors, options);
  for (const at::Tensor& tensor : tensors) {
    root == rank_ ? work->issue(HIXL_BROADCAST, source_of(tensor), {}, root)
                  : work->issue(HIXL_BROADCAST, {}, target_of(tensor), root);
  }
  return work;
}

Result Backend::allreduce(List& tensors, const c10d::AllreduceOptions& options) {
  if (!tensors.empty() && tensors[0].is_sparse()) return allreduce_sparse(tensors, options);
  const auto work = begin(OpType::ALLREDUCE, "all_reduce", tensors, tensors, options);
  for (const at::Tensor& tensor : tensors) {
    const Operand operand = target_of(tensor);
    work->issue(HIXL_ALL_REDUCE, operand, operand, 0, &options.reduceOp);
  }
  return work;
}

Result Backend::allreduce_sparse(List& tensors, const c10d::AllreduceOptions& options) {
  const auto work =
      begin(OpType::_ALLREDUCE_SPARSE, "sparse_all_reduce", tensors, tensors, options);
  with_python([&] {
    work->add_python_call(control().attr("all_reduce_sparse")(
        to_python(tensors), options.reduceOp.op_, options.asyncOp));
  });
  return work;
}

Result Backend::allreduce_coalesced(List& tensors, const c10d::AllreduceCoalescedOptions& options) {
  return allreduce(tensors, options);
}

Result Backend::reduce(List& tensors, const c10d::ReduceOptions& options) {
  const int root = checked_rank("root", options.rootRank);
  const auto work = begin(OpType::REDUCE, "reduce", tensors, tensors, options);
  for (const at::Tensor& tensor : tensors) {
    work->issue(HIXL_REDUCE, source_of(tensor), root == rank_ ? target_of(tensor) : Operand(), root,
                &options.reduceOp);
  }
  return work;
}

Result Backend::allgather(Lists& outputs, List& inputs, const c10d::AllgatherOptions& options) {
  check_equal(outputs.size(), inputs.size(), "output lists, one for each input");
  const auto work = begin(OpType::ALLGATHER, "all_gather", inputs, flatten(outputs), options);
  for (size_t index = 0; index < inputs.size(); ++index) {
    check_one_for_each_rank(outputs[index]);
    const Operand input = source_of(inputs[index]), output = target_of(outputs[index]);
    check_equal(output.counts[rank_], input.count, "elements in this rank's output");
    const bool is_even = std::ranges::count(output.counts, input.count) == size_;
    work->issue(is_even ? HIXL_ALL_GATHER : HIXL_ALL_GATHER_V, input, output);
  }
  return work;
}

Result Backend::allgather_coalesced(Lists& outputs, List& inputs,
                                    const c10d::AllgatherOptions& options) {
  Lists by_input(inputs.size());
  for (const List& of_rank : outputs) {
    check_equal(of_rank.size(), inputs.size(), "tensors in each output list");
    for (size_t index = 0; index < inputs.size(); ++index)
      by_input[index].push_back(of_rank[index]);
  }
  return allgather(by_input, inputs, options);
}

Result Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                const c10d::AllgatherOptions& options) {
  return all_gather_singles(OpType::_ALLGATHER_BASE, output, input, options);
}

Result Backend::allgather_into_tensor_coalesced(List& outputs, List& inputs,
                                                const c10d::AllgatherOptions& options) {
  return all_gather_singles(OpType::COALESCED, outputs, inputs, options);
}

Result Backend::all_gather_singles(OpType type, Tensors outputs, Tensors inputs,
                                   const c10d::AllgatherOptions& options) {
  check_equal(outputs.size(), inputs.size(), "outputs, one for each input");
  const auto work = begin(type, "all_gather", inputs, outputs, options);
  for (size_t index = 0; index < inputs.size(); ++index) {
    check_equal(outputs[index].numel(), inputs[index].numel() * size_, "elements in the output");
    work->issue(HIXL_ALL_GATHER, source_of(inputs[index]), target_of(outputs[index]));
  }
  return work;
}

Result Backend::gather(Lists& outputs, List& inputs, const c10d::GatherOptions& options) {
  const int root = checked_rank("root", options.rootRank);
  const List targets = root == rank_ ? flatten(outputs) : List();
  check_equal(inputs.size(), 1, "input");
  if (root == rank_) check_one_for_each_rank(targets);
  const Operand input = source_of(inputs), output = target_of(targets);
  check_counts(output, input.count);
  const auto work = begin(OpType::GATHER, "gather", inputs, targets, options);
  return work->issue(HIXL_GATHER, input, output, root), work;
}

Result Backend::scatter(List& outputs, Lists& inputs, const c10d::ScatterOptions& options) {
  const int root = checked_rank("root", options.rootRank);
  const List sources = root == rank_ ? flatten(inputs) : List();
  check_equal(outputs.size(), 1, "output");
  if (root == rank_) check_one_for_each_rank(sources);
  const Operand input = source_of(sources), output = target_of(outputs);
  check_counts(input, output.count);
  const auto work = begin(OpType::SCATTER, "scatter", sources, outputs, options);
  return work->issue(HIXL_SCATTER, input, output, root), work;
}

Result Backend::reduce_scatter(List& outputs, Lists& inputs,
                               const c10d::ReduceScatterOptions& options) {
  check_equal(inputs.size(), outputs.size(), "input lists, one for each output");
  const auto work =
      begin(OpType::REDUCE_SCATTER, "reduce_scatter", flatten(inputs), outputs, options);
  for (size_t index = 0; index < outputs.size(); ++index) {
    check_one_for_each_rank(inputs[index]);
    const Operand input = source_of(inputs[index]), output = target_of(outputs[index]);
    check_equal(output.count, input.counts[rank_], "elements in the output");
    work->issue(HIXL_REDUCE_SCATTER_V, input, output, 0, &options.reduceOp);
  }
  return work;
}

Result Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::ReduceScatterOptions& options) {
  return reduce_scatter_singles(OpType::_REDUCE_SCATTER_BASE, output, input, options);
}

Result Backend::reduce_scatter_tensor_coalesced(List& outputs, List& inputs,
                                                const c10d::ReduceScatterOptions& options) {
  return reduce_scatter_singles(OpType::REDUCE_SCATTER_TENSOR_COALESCED, outputs, inputs, options);
}

Result Backend::reduce_scatter_singles(OpType type, Tensors outputs, Tensors inputs,
                                       const c10d::ReduceScatterOptions& options) {
  check_equal(outputs.size(), inputs.size(), "outputs, one for each input");
  const auto work = begin(type, "reduce_scatter", inputs, outputs, options);
  for (size_t index = 0; index < inputs.size(); ++index) {
    check_equal(inputs[index].numel(), outputs[index].numel() * size_, "elements in the input");
    work->issue(HIXL_REDUCE_SCATTER, source_of(inputs[index]), target_of(outputs[index]), 0,
                &options.reduceOp);
  }
  return work;
}

Result Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                              std::vector<int64_t>& output_splits,
                              std::vector<int64_t>& input_splits,
                              const c10d::AllToAllOptions& options) {
  Operand source = source_of(input), target = target_of(output);
  split_rows(source, input, input_splits), split_rows(target, output, output_splits);
  const bool is_even = input_splits.empty() && output_splits.empty();
  if (is_even) check_equal(target.count, source.count, "elements in the output");
  const auto work = begin(OpType::ALLTOALL_BASE, "all_to_all", input, output, options);
  return work->issue(is_even ? HIXL_ALL_TO_ALL : HIXL_ALL_TO_ALL_V, source, target), work;
}

Result Backend::alltoall(List& outputs, List& inputs, const c10d::AllToAllOptions& options) {
  check_one_for_each_rank(inputs), check_one_for_each_rank(outputs);
  const auto work = begin(OpType::ALLTOALL, "all_to_all", inputs, outputs, options);
  return work->issue(HIXL_ALL_TO_ALL_V, source_of(inputs), target_of(outputs)), work;
}

Result Backend::send(List& tensors, int peer, int tag) {
  return message(OpType::SEND, "send", tensors, checked_rank("peer", peer), tag);
}

Result Backend::recv(List& tensors, int peer, int tag) {
  return message(OpType::RECV, "recv", tensors, checked_rank("peer", peer), tag);
}

Result Backend::recvAnysource(List& tensors, int tag) {
  return message(OpType::RECVANYSOURCE, "recvAnySource", tensors, -1, tag);
}

// It never blocks, because `batch_isend_irecv` starts its sends and receives one after another.
Result Backend::message(OpType type, const char* name, Tensors tensors, int peer, int tag) {
  check_equal(tensors.size(), 1, "tensor");
  const Work::Description description = {
      .type = type, .name = name, .inputs = tensors, .outputs = tensors, .peer = peer};
  const auto work = c10::make_intrusive<Work>(group_, rank_, description);
  type == OpType::SEND ? work->issue(HIXL_SEND, source_of(tensors), {}, peer, nullptr, tag)
                       : work->issue(HIXL_RECV, {}, target_of(tensors), peer, nullptr, tag);
  return work;
}

}  // namespace hixl_torch
