#include "collectives/call.hpp"

#include <map>

namespace hixl {
namespace {

constexpr size_t kKeepGilUpToBytes = 64 << 10;

Communicator* make_communicator(Communicator::Options options, Steps& steps, nb::handle map) {
  options.map = [map](size_t peer, uint64_t segment) {
    const WithGil gil;
    try {
      const nb::object mapped = in_python([&] { return map(peer, segment); });
      return PeerMemory::Mapped{nb::cast<uintptr_t>(mapped[0]), nb::cast<uint64_t>(mapped[1])};
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_KeyboardInterrupt)) throw;
      PyErr_SetInterrupt();  // raise it again when the call returns to Python
      return PeerMemory::Mapped{0, 0};
    }
  };
  return new Communicator(std::move(options), steps);
}

}  // namespace

const Name& intern(const std::string& text) {
  static auto& names = *new std::map<std::string, Name>;
  const auto [found, is_new] = names.try_emplace(text, Name{text, 0});
  for (size_t at = 0; is_new && at < text.size(); ++at) {
    found->second.hash = mix(found->second.hash, text[at]);
  }
  return found->second;
}

Core::Core(nb::handle self, Communicator::Options options, Steps& steps, nb::object supervisor,
           nb::object memory, nb::object map)
    : self(self),
      steps(steps),
      supervisor(supervisor),
      memory(memory),
      map(map),
      collectives(supervisor.attr("collectives")),
      messages(supervisor.attr("messages")),
      lost(supervisor.attr("lost")),
      left(supervisor.attr("left")),
      signal(nb::cast<Signal&>(supervisor.attr("signal"))),
      has_injector(nb::cast<bool>(supervisor.attr("has_injector"))),
      send_entry(nb::cast<Entry>(supervisor.attr("message_entry")(true))),
      recv_entry(nb::cast<Entry>(supervisor.attr("message_entry")(false))),
      owned(make_communicator(std::move(options), steps, map)) {
  for (const char* name : kCallNames) {
    names.emplace_back(&intern(name), nb::cast<uint16_t>(supervisor.attr("name_in_trace")(name)));
  }
}

nb::object Core::element_type(nb::handle dtype, nb::handle op, const ElementType*& found) {
  for (const KnownType& known : known_types) {
    if (known.dtype.is(dtype) && known.op.is(op)) return found = known.found, known.type;
  }
  const nb::object type = in_python([&] { return supervisor.attr("element_type")(dtype, op); });
  found = nb::cast<const ElementType*>(type);
  if (memory.is_valid()) {
    known_types[next_known_type++ % known_types.size()] = {nb::borrow(dtype), nb::borrow(op), type,
                                                           found};
  }
  return type;
}

// Also drops every reference that could lead back to this object, because Python's garbage
// collector cannot see the references that C++ holds.
std::vector<uint64_t> Core::close(double linger_s, const std::vector<int>& gone) {
  std::vector<uint64_t> num_delivered;
  {
    const Unlocked unlocked;
    num_delivered = communicator.close(linger_s, gone);
  }
  memory.reset(), map.reset();
  known_types = {};
  return num_delivered;
}

// Returns whether the task has succeeded within one check interval.
bool Call::post_and_wait(Caller& caller, size_t nbytes) {
  Communicator& communicator = core.communicator;
  Progress::Lock lock(communicator.progress, caller);
  if (nbytes > kKeepGilUpToBytes || communicator.is_busy()) caller.will_block();
  is_posted_ = true;
  post();
  communicator.progress.wait(lock, task(), kCheckIntervalS, true);
  if (communicator.is_busy()) communicator.progress.continue_in_background();
  return task().state() == Task::kSucceeded;
}

void Call::post_in_background(nb::handle work, nb::handle registry, size_t nbytes) {
  Communicator& communicator = core.communicator;
  PythonLock::check_not_reentered(communicator.progress);
  registry[work] = nb::none();
  core.signal.note_work();
  PythonLock locked(communicator.progress);
  if (nbytes > kKeepGilUpToBytes) locked.caller.will_block();
  is_posted_ = true;
  task().signal_end(core.signal);
  if (task().state() == Task::kRunning) post();  // the watchdog may have just cancelled it
  if (communicator.is_busy()) communicator.progress.continue_in_background();
}

// In a forked child the group is always marked as failed. Testing that first avoids a system call.
void Call::refuse_in_child() const {
  if (core.steps.has_failed && core.owned.is_inherited())
    raise_usage_error("this operation is the parent process's");
}

bool Call::wait(double seconds, bool eager) {
  if (task().state() != Task::kRunning) return true;
  refuse_in_child();
  Communicator& communicator = core.communicator;
  PythonLock locked(communicator.progress);
  if (!eager || seconds > WaitTimes::kNoticeableS) locked.caller.will_block();
  communicator.progress.wait(locked.lock, task(), seconds, eager);
  if (communicator.is_busy()) communicator.progress.continue_in_background();
  return task().state() != Task::kRunning;
}

bool Call::cancel() {
  if (task().state() == Task::kRunning) {
    const PythonLock locked(core.communicator.progress);
    if (task().state() == Task::kRunning) withdraw();
    if (core.communicator.is_busy()) core.communicator.progress.continue_in_background();
  }
  return task().state() != Task::kSucceeded;
}

// Calls a method of the supervisor with this call as its argument. A blocking call lives on the
// stack, but a traceback may keep its Python object for longer. So that object is marked as usable
// only while the method runs.
nb::object Call::call_supervisor(const char* method) {
  const nb::object self = nb::cast(this, nb::rv_policy::reference);
  const bool is_owned = nb::inst_state(self).second;
  const struct Restore {
    Call& call;
    nb::handle borrowed;
    ~Restore() {
      if (--call.num_supervisor_calls_ == 0 && borrowed) nb::inst_set_state(borrowed, false, false);
    }
  } restore = {*this, is_owned ? nb::handle() : nb::handle(self)};
  ++num_supervisor_calls_;
  nb::inst_set_state(self, true, is_owned);
  return in_python([&] { return core.supervisor.attr(method)(self); });
}

// Ctrl-C can interrupt the supervisor anywhere. Cancel the task then: it must not outlive the call.
void Call::wait_for_slow_call() {
  try {
    call_supervisor("wait_for_slow_call");
  } catch (const nb::python_error&) {
    cancel();
    throw;
  }
}

void Call::end_before_destruction() {
  if (is_posted_ && task().state() == Task::kRunning && !core.owned.is_inherited()) cancel();
}

// Stages the arrays and completes the request. Returns the size of the larger array in bytes.
size_t CollectiveCall::prepare(const Name& step_name) {
  Request& request = step.request;
  source.stage(true), target.stage(false);
  if (source) request.input = source.span();
  if (target)
    request.output = target.array().is(source.array()) && !target.needs_staging() ? request.input
                                                                                  : target.span();
  request.digest = mix(digest, step_name.hash) | 1;
  return std::max(request.input.nbytes, request.output.nbytes);
}

nb::object CollectiveCall::run() {
  Steps& steps = core.steps;
  const bool must_wait = steps.holder != 0 || steps.backlogged || core.collectives.size() != 0;
  if (must_wait || steps.has_failed || core.has_injector) return call_supervisor("run_step");

  PythonLock::check_not_reentered(core.communicator.progress);
  const struct Turn {
    unsigned long& holder;
    ~Turn() { holder = 0; }
  } turn = {steps.holder = PyThread_get_thread_ident()};
  std::tie(step.name, step.name_in_trace) = core.names[size_t(name)];
  const size_t nbytes = prepare(*step.name);
  bool has_succeeded;
  {
    PythonCaller caller;
    has_succeeded = post_and_wait(caller, nbytes);
  }
  try {
    if (!has_succeeded) wait_for_slow_call();
  } catch (const nb::python_error& error) {
    in_python([&] { return core.supervisor.attr("end_step_with")(error.value()); });
    throw;
  }
  return result();
}

nb::object CollectiveCall::run_in_step() {
  require(core.steps.holder == PyThread_get_thread_ident(), "this thread has not begun a step");
  const size_t nbytes = prepare(*core.steps.operation.load());
  bool has_succeeded;
  {
    PythonCaller caller;
    has_succeeded = post_and_wait(caller, nbytes);
  }
  if (!has_succeeded) wait_for_slow_call();
  if (step.form != Collective::kExchange) {
    core.steps.entry.operation.nbytes = std::max(nbytes, step.result_bytes);
  }
  return result();
}

void CollectiveCall::local_barrier() {
  std::destroy_at(&step), std::construct_at(&step);
  step.form = Collective::kLocalBarrier;
  if (Caller plain; post_and_wait(plain, 0)) return;
  const WithGil gil;
  wait_for_slow_call();
}

// A call that needs staging cannot start here: its copy must wait until earlier calls have ended.
bool CollectiveCall::start(nb::handle work) {
  const Steps& steps = core.steps;
  if (steps.holder != 0 || steps.backlogged || steps.has_failed || core.has_injector ||
      source.needs_staging() || target.needs_staging()) {
    return false;
  }
  std::tie(step.name, step.name_in_trace) = core.names[size_t(name)];
  step.is_background = true;
  post_in_background(work, core.collectives, prepare(*step.name));
  return true;
}

nb::object CollectiveCall::result() {
  const auto unpack = [&](size_t start, size_t stop) {
    const nb::bytes packed(step.allocated.get() + start, stop - start);
    return in_python([&] { return core.supervisor.attr("unpack")(packed); });
  };
  switch (name) {
    case CallName::broadcast_value:
      if (step.allocated) return unpack(0, step.result_bytes);
      return in_python([&] { return core.supervisor.attr("unpack")(returned); });
    case CallName::gather_values:
    case CallName::all_gather_values: {
      if (!step.allocated) return nb::none();
      nb::list values;
      for (size_t rank = 0; rank + 1 < step.out_starts.size(); ++rank) {
        values.append(unpack(step.out_starts[rank], step.out_starts[rank + 1]));
      }
      return values;
    }
    default: break;
  }
  if (!step.allocated) return target.unstage(), returned;
  std::vector<intptr_t> shape(source.shape().begin(), source.shape().end());
  shape[0] = step.num_rows;
  return Operand::make(source.dtype(), shape, step.allocated).like(returned);
}

void MessagesCall::add(bool is_send, nb::handle array, int peer, int64_t tag) {
  Operand operand = is_send ? Operand::readable(array) : Operand::writable(array);
  const ElementType* type;
  nb::object held = core.element_type(operand.dtype(), nb::none(), type);
  const Entry& entry = is_send ? core.send_entry : core.recv_entry;
  Transfer& transfer = batch.transfers.emplace_back(
      Transfer{is_send, peer, tag, {}, operand.size(), type->dtype_name, entry});
  Record& record = transfer.entry.operation;
  record.nbytes = operand.size() * operand.itemsize(), record.amount = tag;
  if (peer != Transfer::kAnyPeer) {
    record.peer = core.steps.wait_times.member(peer);
    record.path = core.communicator.topology.is_local(peer) ? kShm : kZmq;
  }
  operands.emplace_back(std::move(operand), std::move(held));
}

// Stages the arrays. Returns their total size in bytes.
size_t MessagesCall::prepare(bool is_background) {
  for (Transfer& transfer : batch.transfers) transfer.entry.operation.is_background = is_background;
  const bool is_anyone_gone = core.lost.size() != 0 || core.left.size() != 0;
  if (is_anyone_gone || core.steps.has_failed || core.has_injector)
    call_supervisor("check_messages");
  PythonLock::check_not_reentered(core.communicator.progress);
  size_t nbytes = 0;
  for (size_t index = 0; index < operands.size(); ++index) {
    Transfer& transfer = batch.transfers[index];
    operands[index].first.stage(transfer.is_send);
    transfer.data = operands[index].first.span();
    nbytes += transfer.data.nbytes;
  }
  return nbytes;
}

void MessagesCall::post() {
  if (core.communicator.is_closed()) return batch.end(Task::kFailed);
  core.communicator.messenger().post(batch);
}

nb::object MessagesCall::run() {
  const size_t nbytes = prepare(false);
  bool has_succeeded;
  {
    PythonCaller caller;
    has_succeeded = post_and_wait(caller, nbytes);
  }
  if (!has_succeeded) wait_for_slow_call();
  return result();
}

bool MessagesCall::start(nb::handle work) {
  post_in_background(work, core.messages, prepare(true));
  if (batch.state() == Task::kFailed && batch.failure == Batch::kTooMany) {
    core.messages.attr("pop")(work, nb::none());
    wait_for_slow_call();
  }
  return true;
}

// Copies staged arrays back to the program's arrays. Several threads may call this at once, and a
// copy releases the GIL. Each copy must be made only once, because the program may use the array as
// soon as one of those threads has returned.
nb::object MessagesCall::result() {
  while (is_unstaging_) {
    const Unlocked unlocked;
    sched_yield();
  }
  const struct Unstaging {
    bool& is_on;
    ~Unstaging() { is_on = false; }
  } unstaging = {is_unstaging_ = true};
  for (; num_unstaged_ < operands.size(); ++num_unstaged_) {
    if (!batch.transfers[num_unstaged_].is_send) operands[num_unstaged_].first.unstage();
  }
  return returns_peer ? nb::int_(batch.transfers[0].peer) : returned;
}

}  // namespace hixl
