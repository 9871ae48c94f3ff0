#include "work.hpp"

#include <ATen/record_function.h>

namespace hixl_torch {
namespace {

double factor_of(const c10d::ReduceOp& op) {
  if (!op.supplement_) throw_usage_error("PREMUL_SUM needs a factor");
  const auto& given = static_cast<const c10d::PreMulSumSupplement&>(*op.supplement_);
  return given.tensor_factor.defined() ? given.tensor_factor.item<double>() : given.double_factor;
}

py::object work_of(HixlCall* call) {
  PyObject* const work = calls->work_of(call);
  if (!work) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(work);
}

}  // namespace

// The arguments for the profiler are made only while it runs.
Work::Work(std::shared_ptr<Group> group, int rank, const Description& description)
    : c10d::Work(rank, description.type,
                 at::hasCallbacks() ? (group->name + ":" + description.name).c_str() : nullptr,
                 at::hasCallbacks() ? std::optional(description.inputs.vec()) : std::nullopt),
      group_(std::move(group)),
      outputs_(description.outputs.begin(), description.outputs.end()),
      is_async_(description.is_async),
      timeout_(std::max(description.timeout, kNoTimeout)) {
  if (!group_->is_recorded) return;
  with_python([&] {
    retire_ =
        hold(group_->control().attr("record")(description.name, to_python(description.inputs),
                                              to_python(description.outputs), description.peer));
  });
}

Work::~Work() {
  try {
    if (retire_ && Py_IsInitialized()) isCompleted();
  } catch (const PythonError&) {
    // The entry stays open, as it does for an operation that is still running.
  }
  for (HixlCall* call : calls_) calls->release(call);
}

void Work::issue(HixlOperation operation, Operand input, Operand output, int peer,
                 const c10d::ReduceOp* op, int tag) {
  HixlRequest request = {.operation = operation, .peer = peer, .tag = tag};
  request.will_wait = !is_async_ && timeout_ == kNoTimeout;
  if (input.is_used() && output.is_used() && input.dtype() != output.dtype()) {
    throw_usage_error(
        c10::str("the output has dtype ", output.dtype(), ", but the input has ", input.dtype()));
  }
  if (operation != HIXL_BARRIER) {
    const at::ScalarType dtype = (input.is_used() ? input : output).dtype();
    request.type = group_->type_of(dtype, op ? std::optional(op->op_) : std::nullopt);
  }
  std::optional<double> factor;
  if (op && op->op_ == c10d::ReduceOp::PREMUL_SUM) factor = factor_of(*op);
  Operands::hand_over(
      std::unique_ptr<Operands>(new Operands{group_, std::move(input), std::move(output), factor}),
      request);
  HixlCall* call;
  throw_if(calls->issue(group_->core, &request, &call));
  if (!call) return;
  calls_.push_back(call);
  if (!is_async_) wait_for(call, std::chrono::duration<double>(timeout_).count());
}

void Work::add_python_call(py::handle work) {
  if (!work.is_none()) calls_.push_back(calls->call_of(group_->core, work.ptr()));
}

bool Work::wait(Timeout timeout) {
  const std::chrono::duration<double> limit = timeout > kNoTimeout ? timeout : timeout_;
  try {
    for (HixlCall* call : calls_) wait_for(call, limit.count());
  } catch (const PythonError&) {
    isCompleted();  // the operation goes on if only this wait has failed
    throw;
  }
  end(nullptr);
  synchronize();
  return true;
}

bool Work::isCompleted() {
  if (has_ended_) return true;
  for (HixlCall* call : calls_) {
    if (!has_ended(call)) return false;
  }
  try {
    for (HixlCall* call : calls_) wait_for(call, 0);
    end(nullptr);
  } catch (const PythonError&) {
    end(std::current_exception());
  }
  return true;
}

int Work::sourceRank() const {
  if (opType_ != c10d::OpType::RECV && opType_ != c10d::OpType::RECVANYSOURCE) {
    throw_usage_error("only a receive has a source rank");
  }
  const_cast<Work*>(this)->wait(kNoTimeout);
  return calls->sender_of(calls_[0]);
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  {
    const std::lock_guard lock(mutex_);
    if (future_) return future_;
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  }
  const auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
  if (c10d::isP2POp(opType_)) {  // which must not hold back the collectives
    with_python([&] {
      const py::cpp_function complete([self] {
        const py::gil_scoped_release unlocked;
        self->complete_future();
      });
      py::module_::import("collectives.torch.work")
          .attr("call_after_message")(work_of(calls_[0]), complete);
    });
    return future_;
  }
  const auto callback = [](void* work) {
    c10::intrusive_ptr<Work>::reclaim(static_cast<Work*>(work))->complete_future();
  };
  HixlCall* const last = calls_.empty() ? nullptr : calls_.back();
  throw_if(calls->call_in_order(group_->core, last, callback, c10::intrusive_ptr(self).release()));
  return future_;
}

bool Work::has_ended(HixlCall* call) {
  const HixlState state = calls->wait(call, 0);
  bool is_done = state == HIXL_SUCCEEDED;
  if (state == HIXL_ASK_WORK)
    with_python([&] { is_done = py::bool_(work_of(call).attr("done")()); });
  return is_done;
}

// With 0 seconds, only the group's timeout applies.
void Work::wait_for(HixlCall* call, double seconds) {
  if (calls->wait(call, seconds > 0 ? seconds : INFINITY) == HIXL_SUCCEEDED) return;
  with_python([&] {
    py::module_::import("collectives.torch.work").attr("wait_for")(work_of(call), seconds);
  });
}

void Work::end(std::exception_ptr error) {
  if (has_ended_.exchange(true)) return;
  finish(error);
  if (retire_) with_python([&] { py::handle(retire_.get())(!error); });
}

void Work::complete_future() {
  try {
    wait(kNoTimeout);
  } catch (const std::exception&) {
    return future_->setError(std::current_exception());
  }
  future_->markCompleted(c10::IValue(result()));
}

}  // namespace hixl_torch
