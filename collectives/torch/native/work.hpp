// One operation of PyTorch's, which makes one or more calls of the core.
#pragma once

#include "operands.hpp"

namespace hixl_torch {

using Timeout = std::chrono::milliseconds;

class Work final : public c10d::Work {
 public:
  struct Description {
    c10d::OpType type;
    const char* name;  // for the profiler and the Flight Recorder, as Gloo calls the operation
    Tensors inputs, outputs;
    bool is_async = true;
    Timeout timeout = c10d::kUnsetTimeout;  // of a `wait` that is given none
    int peer = -1;                          // of a send or a receive
  };

  Work(std::shared_ptr<Group> group, int rank, const Description& description);
  ~Work() override;

  // Starts one call. `peer` is its root or the other side, and `op` is null if it only moves data.
  void issue(HixlOperation operation, Operand input, Operand output, int peer = 0,
             const c10d::ReduceOp* op = nullptr, int tag = 0);
  // Takes over a call that Python has made, which returned a `hixl.Work` or None. Needs the GIL.
  void add_python_call(py::handle work);

  bool wait(Timeout timeout) override;
  bool isCompleted() override;
  bool isSuccess() const override { return const_cast<Work*>(this)->isCompleted() && !exception(); }
  int sourceRank() const override;
  std::vector<at::Tensor> result() override { return {outputs_.begin(), outputs_.end()}; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  bool has_ended(HixlCall* call);
  void wait_for(HixlCall* call, double seconds);
  void end(std::exception_ptr error);
  void complete_future();

  const std::shared_ptr<Group> group_;
  const c10::SmallVector<at::Tensor, 1> outputs_;
  const bool is_async_;
  const Timeout timeout_;
  c10::SmallVector<HixlCall*, 1> calls_;  // not those that succeeded when they were issued
  std::atomic<bool> has_ended_ = false;
  Held retire_;  // ends the Flight Recorder's entry
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace hixl_torch
