#include "collectives/call.hpp"

#include <map>

#include "collectives/external.hpp"

namespace hixl {
namespace {

constexpr size_t kKeepGilUpToBytes = 64 << 10;

Operation operation_of(CallName name) {
  switch (name) {
    using enum CallName;
    case barrier:
    case all_reduce: return Operation::all_reduce;
    case reduce: return Operation::reduce;
    case broadcast:
    case broadcast_value: return Operation::broadcast;
    case all_gather:
    case all_gather_v:
    case all_gather_values: return Operation::all_gather;
    case gather:
    case gather_values: return Operation::gather;
    case scatter: return Operation::scatter;
    case reduce_scatter:
    case reduce_scatter_v: return Operation::reduce_scatter;
    case all_to_all:
    case all_to_all_v: return Operation::all_to_all;
  }
  __builtin_unreachable();
}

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
      wait_entry(nb::cast<Entry>(supervisor.attr("wait_entry"))),
      owned(make_communicator(std::move(options), steps, map)),
      callbacks(new OrderedCallbacks(communicator, steps)),
      external(new ExternalCalls) {
  for (const char* name : kCallNames) {
    names.emplace_back(&intern(name), nb::cast<uint16_t>(supervisor.attr("name_in_trace")(name)));
  }
}

Core::~Core() = default;

bool Core::can_start_collective() const {
  return steps.holder == 0 && !steps.backlogged && !steps.has_failed && !has_injector &&
         !steps.is_in_callback() && !steps.is_out_of_order();
}

bool Core::can_run_collective() const {
  if (steps.has_failed || has_injector || steps.is_out_of_order()) return false;
  return steps.is_in_callback() ||
         !(steps.backlogged || communicator.has_steps() || callbacks->has_pending());
}

// Without the GIL a size may be out of date, as if the news had come a moment later.
bool Core::must_check_messages() const {
  const bool is_anyone_gone = PyDict_GET_SIZE(lost.ptr()) != 0 || PyDict_GET_SIZE(left.ptr()) != 0;
  return is_anyone_gone || steps.has_failed || has_injector;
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

void Call::post_in_background(Caller& caller, size_t nbytes) {
  Communicator& communicator = core.communicator;
  core.signal.note_work();
  const Progress::Lock lock(communicator.progress, caller);
  if (nbytes > kKeepGilUpToBytes) caller.will_block();
  is_posted_ = true;
  task().signal_end(core.signal);
  if (task().state() == Task::kRunning) post();  // the watchdog may have just cancelled it
  if (communicator.is_busy()) communicator.progress.continue_in_background();
}

// Earlier calls through the C interface are adopted first, so that `registry` stays in order.
void Call::register_and_start(nb::handle work, nb::handle registry) {
  PythonLock::check_not_reentered(core.communicator.progress);
  if (core.external->has_collectives()) core.external->adopt_all();
  registry[work] = nb::none();
  PythonCaller caller;
  start_without_handle(caller);
}

void Call::refuse_in_child() const {
  if (core.is_inherited()) raise_usage_error("this operation is the parent process's");
}

bool Call::wait(double seconds, bool eager) {
  if (task().state() != Task::kRunning) return true;
  refuse_in_child();
  PythonLock::check_not_reentered(core.communicator.progress);
  PythonCaller caller;
  return wait(caller, seconds, eager);
}

bool Call::wait(Caller& caller, double seconds, bool eager) {
  Communicator& communicator = core.communicator;
  // A collective that is still running stands behind the callback.
  if (core.steps.is_in_callback() && !core.steps.has_failed &&
      core.steps.holder != pthread_self() && dynamic_cast<CollectiveCall*>(this)) {
    core.callbacks->skip_running(caller);
  }
  Progress::Lock lock(communicator.progress, caller);
  if (!eager || seconds > WaitTimes::kNoticeableS) caller.will_block();
  communicator.progress.wait(lock, task(), seconds, eager);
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

CollectiveCall::CollectiveCall(Core& core, CallName name, int root, Origin origin)
    : Call(core, origin), name(name), digest(mix(uint64_t(name), root)) {
  step.request.operation = operation_of(name), step.request.root = root;
  if (origin == kFromPython) op = returned = nb::none();
}

size_t CollectiveCall::set_type(const ElementType& type, size_t itemsize, size_t count) {
  digest = mix(mix(digest, type.digest), num_elements = count);
  if (type.reduces) step.request.elements = &type.elements;
  const size_t scale = type.reduces ? 1 : itemsize;
  step.count = count * scale;
  return scale;
}

void CollectiveCall::set_counts(std::vector<size_t> counts, size_t row_length, size_t scale) {
  for (size_t& count : counts)
    digest = mix(digest, count * row_length), count *= row_length * scale;
  step.counts = std::move(counts);
}

// Stages the arrays, and puts them into the request.
void CollectiveCall::stage() {
  Request& request = step.request;
  source.stage(true), target.stage(false);
  if (source) request.input = source.span();
  if (target)
    request.output = target.array().is(source.array()) && !target.needs_staging() ? request.input
                                                                                  : target.span();
}

// Completes the request. Returns the size of the larger array in bytes.
size_t CollectiveCall::prepare(const Name& step_name) {
  step.request.digest = mix(digest, step_name.hash) | 1;
  return std::max(step.request.input.nbytes, step.request.output.nbytes);
}

nb::object CollectiveCall::run() {
  if (core.can_run_collective() && core.collectives.size() == 0) {
    if (const Steps::Turn turn(core.steps); turn) {
      PythonLock::check_not_reentered(core.communicator.progress);
      stage();
      const auto begin = [&] {
        PythonCaller caller;
        return begin_step(caller);
      };
      if (!begin()) end_slow_step();
      return result();
    }
  }
  return call_supervisor("run_step");
}

bool CollectiveCall::begin_step(Caller& caller) {
  std::tie(step.name, step.name_in_trace) = core.names[size_t(name)];
  return post_and_wait(caller, prepare(*step.name));
}

void CollectiveCall::end_slow_step() {
  try {
    wait_for_slow_call();
  } catch (const nb::python_error& error) {
    in_python([&] { return core.supervisor.attr("end_step_with")(error.value()); });
    throw;
  }
}

nb::object CollectiveCall::run_in_step() {
  require(core.steps.holder == pthread_self(), "this thread has not begun a step");
  stage();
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
  if (!core.can_start_collective() || source.needs_staging() || target.needs_staging())
    return false;
  stage();
  register_and_start(work, core.collectives);
  return true;
}

void CollectiveCall::start_without_handle(Caller& caller) {
  std::tie(step.name, step.name_in_trace) = core.names[size_t(name)];
  step.is_background = true;
  post_in_background(caller, prepare(*step.name));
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
  add_transfer(is_send, peer, tag, *type, operand.size(), operand.itemsize());
  operands.emplace_back(std::move(operand), std::move(held));
}

Transfer& MessagesCall::add_transfer(bool is_send, int peer, int64_t tag, const ElementType& type,
                                     size_t count, size_t itemsize) {
  const Entry& entry = is_send ? core.send_entry : core.recv_entry;
  Transfer& transfer =
      batch.transfers.emplace_back(Transfer{is_send, peer, tag, {}, count, type.dtype_name, entry});
  Record& record = transfer.entry.operation;
  record.nbytes = count * itemsize, record.amount = tag;
  if (peer != Transfer::kAnyPeer) {
    record.peer = core.steps.wait_times.member(peer);
    record.path = core.communicator.topology.is_local(peer) ? kShm : kZmq;
  }
  return transfer;
}

// Stages the arrays, and puts them into the transfers.
void MessagesCall::prepare(bool is_background) {
  for (Transfer& transfer : batch.transfers) transfer.entry.operation.is_background = is_background;
  if (core.must_check_messages()) call_supervisor("check_messages");
  PythonLock::check_not_reentered(core.communicator.progress);
  for (size_t index = 0; index < operands.size(); ++index) {
    Transfer& transfer = batch.transfers[index];
    operands[index].first.stage(transfer.is_send);
    transfer.data = operands[index].first.span();
  }
}

size_t MessagesCall::nbytes() const {
  size_t total = 0;
  for (const Transfer& transfer : batch.transfers) total += transfer.data.nbytes;
  return total;
}

void MessagesCall::post() {
  if (core.communicator.is_closed()) return batch.end(Task::kFailed);
  core.communicator.messenger().post(batch);
}

nb::object MessagesCall::run() {
  prepare(false);
  bool has_succeeded;
  {
    PythonCaller caller;
    has_succeeded = post_and_wait(caller, nbytes());
  }
  if (!has_succeeded) wait_for_slow_call();
  return result();
}

bool MessagesCall::start(nb::handle work) {
  prepare(true);
  register_and_start(work, core.messages);
  if (batch.state() == Task::kFailed && batch.failure == Batch::kTooMany) {
    core.messages.attr("pop")(work, nb::none());
    wait_for_slow_call();
  }
  return true;
}

void MessagesCall::start_without_handle(Caller& caller) {
  for (Transfer& transfer : batch.transfers) transfer.entry.operation.is_background = true;
  post_in_background(caller, nbytes());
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
  if (staging) staging->take_output();
  return returns_peer ? nb::int_(batch.transfers[0].peer) : returned;
}

}  // namespace hixl
