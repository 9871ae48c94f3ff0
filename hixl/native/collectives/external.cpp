#include "collectives/external.hpp"

namespace hixl {
namespace {

bool is_collective(const ExternalCall& external) { return external.request.operation < HIXL_SEND; }

Operand as_operand(const HixlArray& array, const HixlType& type, std::shared_ptr<Staging> staging) {
  const intptr_t length = array.count;
  return Operand::make(type.dtype, {&length, 1}, {staging, static_cast<std::byte*>(array.data)});
}

}  // namespace

void add_python_parts(Call& call, const HixlRequest& request, std::shared_ptr<Staging> staging) {
  const HixlType* const type = request.type;
  call.hold_core();
  if (auto* const messages = dynamic_cast<MessagesCall*>(&call)) {
    const HixlArray& array = request.input.is_used ? request.input : request.output;
    messages->operands = {{as_operand(array, *type, staging), type->held}};
    messages->returned = nb::none();
    return;
  }
  auto& collective = static_cast<CollectiveCall&>(call);
  collective.returned = nb::none(), collective.op = type ? type->op : nb::none();
  if (request.input.is_used) collective.source = as_operand(request.input, *type, staging);
  if (request.output.is_used) collective.target = as_operand(request.output, *type, staging);
}

ExternalCall::~ExternalCall() {
  if (!adopted.is_valid() && !work.is_valid() && !(owned && owned->holds_core())) return;
  if (!Py_IsInitialized()) {
    adopted.release(), work.release(), owned.release();
    return;
  }
  const WithGil gil;
  adopted.reset(), work.reset(), owned.reset();
}

// A Python thread takes its turn before it adopts. So either it finds this call, or this sees it.
bool ExternalCalls::add(const std::shared_ptr<ExternalCall>& external, bool is_collective) {
  const std::lock_guard lock(mutex_);
  num_collectives_ += is_collective;
  if (is_collective && !external->core.can_start_collective()) return --num_collectives_, false;
  external->position = pending_.insert(pending_.end(), external);
  return true;
}

void ExternalCalls::remove(ExternalCall& external) {
  const std::lock_guard lock(mutex_);  // the caller has a reference, so nothing is destroyed here
  if (!external.position) return;
  pending_.erase(*std::exchange(external.position, std::nullopt));
  num_collectives_ -= is_collective(external);
}

void ExternalCalls::adopt_all() {
  const auto copy = [&] {
    const std::lock_guard lock(mutex_);
    return pending_;
  };
  for (const std::shared_ptr<ExternalCall>& external : copy()) {
    if (external->call->task().state() == Task::kSucceeded) {
      external->staging->take_output();
      remove(*external);
    } else {
      adopt(*external);
    }
  }
}

// Python code may let in another thread or a signal handler, which may adopt the same call.
void ExternalCalls::adopt(ExternalCall& external) {
  if (external.work.is_valid()) return;
  Core& core = external.core;
  if (external.owned) {
    add_python_parts(*external.call, external.request, external.staging);
    external.adopted = nb::cast(external.owned.release(), nb::rv_policy::take_ownership);
  }
  const nb::object work =
      in_python([&] { return core.supervisor.attr("handle_of")(external.adopted, true); });
  if (external.work.is_valid()) return;
  const nb::handle registry = is_collective(external) ? core.collectives : core.messages;
  registry[external.work = work] = nb::none();
  remove(external);
  core.signal.note_work();
  if (external.call->task().state() == Task::kFailed) core.signal.raise();
}

}  // namespace hixl
