// The `c10d::Backend`. Each method checks its tensors, and translates to calls of the core.
//
// collectives/torch/python_group.py must make the same calls, since a group may have ranks of both
// kinds.
#pragma once

#include "work.hpp"

namespace hixl_torch {

class Backend final : public c10d::Backend {
 public:
  using List = std::vector<at::Tensor>;
  using Lists = std::vector<List>;
  using Result = c10::intrusive_ptr<c10d::Work>;
  using Child = c10::intrusive_ptr<c10d::Backend>;
  using StorePtr = c10::intrusive_ptr<c10d::Store>;
  using OptionsPtr = c10::intrusive_ptr<Options>;

  Backend(py::object control, int rank, int size)
      : c10d::Backend(rank, size), group_(std::make_shared<Group>(control)) {}

  py::handle control() const { return group_->control(); }

  // operations.cpp
  Result barrier(const c10d::BarrierOptions& options) override;
  Result broadcast(List& tensors, const c10d::BroadcastOptions& options) override;
  Result allreduce(List& tensors, const c10d::AllreduceOptions& options) override;
  Result allreduce_sparse(List& tensors, const c10d::AllreduceOptions& options) override;
  Result allreduce_coalesced(List& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override;
  Result reduce(List& tensors, const c10d::ReduceOptions& options) override;
  Result allgather(Lists& outputs, List& inputs, const c10d::AllgatherOptions& options) override;
  Result allgather_coalesced(Lists& outputs, List& inputs,
                             const c10d::AllgatherOptions& options) override;
  Result _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override;
  Result allgather_into_tensor_coalesced(List& outputs, List& inputs,
                                         const c10d::AllgatherOptions& options) override;
  Result gather(Lists& outputs, List& inputs, const c10d::GatherOptions& options) override;
  Result scatter(List& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  Result reduce_scatter(List& outputs, Lists& inputs,
                        const c10d::ReduceScatterOptions& options) override;
  Result _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override;
  Result reduce_scatter_tensor_coalesced(List& outputs, List& inputs,
                                         const c10d::ReduceScatterOptions& options) override;
  Result alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                       std::vector<int64_t>& input_splits,
                       const c10d::AllToAllOptions& options) override;
  Result alltoall(List& outputs, List& inputs, const c10d::AllToAllOptions& options) override;
  Result send(List& tensors, int peer, int tag) override;
  Result recv(List& tensors, int peer, int tag) override;
  Result recvAnysource(List& tensors, int tag) override;

  // module.cpp
  const std::string getBackendName() const override { return group_->name; }
  OptionsPtr getBackendOptions() override;
  void setTimeout(Timeout timeout) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return num_collectives_; }
  Child split(const StorePtr&, const std::vector<int>& ranks, const OptionsPtr& options) override;
  Child merge(const StorePtr& store, const OptionsPtr& options, const int& rank,
              const int& size) override;
  void abort() override;
  void shutdown() override;

 private:
  c10::intrusive_ptr<Work> begin(c10d::OpType type, const char* name, Tensors inputs,
                                 Tensors outputs, const auto& options) {
    ++num_collectives_;
    return c10::make_intrusive<Work>(
        group_, rank_,
        Work::Description{type, name, inputs, outputs, options.asyncOp, options.timeout});
  }
  Result all_gather_singles(c10d::OpType type, Tensors outputs, Tensors inputs,
                            const c10d::AllgatherOptions& options);
  Result reduce_scatter_singles(c10d::OpType type, Tensors outputs, Tensors inputs,
                                const c10d::ReduceScatterOptions& options);
  Result message(c10d::OpType type, const char* name, Tensors tensors, int peer, int tag);
  int checked_rank(const char* name, int64_t rank) const;
  void check_one_for_each_rank(Tensors tensors) const;
  void split_rows(Operand& operand, const at::Tensor& tensor,
                  const std::vector<int64_t>& splits) const;

  const std::shared_ptr<Group> group_;
  std::atomic<uint64_t> num_collectives_ = 0;
};

}  // namespace hixl_torch
