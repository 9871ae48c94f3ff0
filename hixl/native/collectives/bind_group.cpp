// Python bindings of `Steps`, `Core` and the `Call` classes.
#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/memory.hpp"
#include "collectives/external.hpp"

using namespace nanobind::literals;

namespace hixl {
namespace {

using ProcessFields = std::tuple<pid_t, uintptr_t, uint64_t>;
using PeerFields = std::tuple<std::string, int, nb::bytes, nb::bytes>;

// Waits until no other thread is making a blocking call on this communicator. Threads seldom
// compete for a communicator, so polling is enough.
void take_turn(Steps& steps) {
  while (!steps.try_take_turn()) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const Unlocked unlocked;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

void bind_steps(nb::module_& m) {
  nb::class_<Steps> steps(m, "Steps");
  bind_atomic<&Steps::begun>(steps, "begun");
  bind_atomic<&Steps::done>(steps, "done");
  bind_atomic<&Steps::has_failed>(steps, "has_failed");
  bind_atomic<&Steps::holder>(steps, "holder");
  bind_atomic<&Steps::callback_thread>(steps, "callback_thread");
  bind_atomic<&Steps::backlogged>(steps, "backlogged");
  steps.def(nb::init<Entry, std::vector<int32_t>>())
      .def_ro("entry", &Steps::entry)
      .def_ro("wait_times", &Steps::wait_times)
      .def("begin",
           [](Steps& self, const std::string& name, uint16_t name_in_trace, bool is_background) {
             self.begin(intern(name), name_in_trace, 0, is_background);
           })
      .def("succeed", &Steps::succeed)
      .def_prop_ro("operation", [](Steps& self) { return self.operation.load()->text; })
      .def("is_mine", [](Steps& self) { return self.holder == pthread_self(); })
      .def("is_in_callback", &Steps::is_in_callback)
      .def("is_out_of_order", &Steps::is_out_of_order)
      .def("place", &Steps::place)
      .def("count_queued", [](Steps& self) { self.num_queued += !self.is_in_callback(); })
      .def("note_attached_at",
           [](Steps& self, int64_t place) {
             if (self.is_in_callback() && place > self.place()) running_callback.is_late = true;
           })
      .def("__enter__", take_turn)
      .def("__exit__", [](Steps& self, nb::args) { self.holder = 0; });
}

Links::Token as_token(const nb::bytes& bytes) {
  Links::Token token;
  require(bytes.size() == token.size(), "a token has 16 bytes");
  std::memcpy(token.data(), bytes.data(), token.size());
  return token;
}

void make_core(nb::pointer_and_handle<Core> self, Steps& steps, nb::object supervisor, int rank,
               std::vector<int> servers, nb::object segment, size_t slot_bytes, bool is_crowded,
               bool is_strict, const Table& table, nb::object map,
               const std::vector<ProcessFields>& processes, const std::vector<PeerFields>& peers,
               HeldTransport* transport, HeldListener* listener) {
  const Mapping& mapping = nb::cast<Mapping&>(segment.attr("mapping"));
  const Topology topology(rank, servers);
  require(Communicator::shared_bytes(topology.local_ranks().size(), slot_bytes) <= mapping.nbytes(),
          "the shared segment is too small");
  require(topology.num_servers() == 1 || (transport && listener && peers.size() == servers.size()),
          "a group on several servers needs a transport, a listener and all peers");
  const auto reserve = [fd = nb::cast<int>(segment.attr("fd")),
                        base = mapping.data()](MutableBytes ring) {
    if (const int code = posix_fallocate(fd, ring.data() - base, ring.size())) {
      throw_errno("the host refused shared memory for messages", code);
    }
  };
  Communicator::Options options = {
      rank, servers, mapping.data(), reserve, slot_bytes, is_crowded, is_strict, table, {}, {}, {},
      {},   {}};
  for (const auto& [pid, address, canary] : processes)
    options.processes.push_back({pid, address, canary});
  for (const auto& [ip, port, mine, theirs] : peers) {
    options.peers.push_back({ip, port, as_token(mine), as_token(theirs)});
  }
  if (transport && listener) {
    options.transport = transport->transport, options.listener = std::move(listener->listener);
  }
  new (self.p) Core(self.h, std::move(options), steps, supervisor, segment, map);
}

// A callback that is still running uses the core, which then must never be destroyed.
void stop_callbacks(Core& core) {
  core.is_closed = true;
  const auto stop = [&] {
    const Unlocked unlocked;
    return core.callbacks->stop();
  };
  if (!stop()) core.self.inc_ref();
}

void bind_core(nb::module_& m) {
  nb::class_<ElementType>(m, "ElementType")
      .def("__init__",
           [](ElementType* self, std::string dtype_name, uint64_t digest, nb::tuple kernels) {
             require(dtype_name.size() <= Transfer::kMaxDtypeBytes, "the dtype's name is too long");
             Elements elements;
             for (size_t stage = 0; stage < kernels.size(); ++stage) {
               elements.kernels.at(stage) = nb::cast<Kernel>(kernels[stage]);
             }
             elements.itemsize = elements.kernel(Stage::whole).source_itemsize;
             elements.partial_itemsize = elements.kernel(Stage::to_partial).target_itemsize;
             new (self) ElementType{elements, kernels.size() != 0, digest, dtype_name, kernels};
           });
  m.def("can_read_process", [](pid_t pid, uintptr_t address, uint64_t canary) {
    return PeerMemory::read({pid, address, canary}, address, {});
  });
  m.attr("MAX_PENDING") = Messenger::kMaxPending;
  nb::class_<Core>(m, "Core", nb::is_weak_referenceable())
      .def("__init__", make_core, "steps"_a, "supervisor"_a, "rank"_a, "servers"_a, "segment"_a,
           "slot_bytes"_a, "is_crowded"_a, "is_strict"_a, "table"_a, "map"_a, "processes"_a,
           "peers"_a, "transport"_a.none(), "listener"_a.none(), nb::keep_alive<1, 2>())
      .def_static("shared_bytes", Communicator::shared_bytes)
      .def_static("reserved_bytes", Communicator::reserved_bytes)
      .def("holds_lock", [](Core& self) { return self.communicator.progress.is_mine(); })
      .def("is_busy",
           [](Core& self) {
             const PythonLock locked(self.communicator.progress);
             return self.communicator.has_calls() || self.callbacks->has_pending();
           })
      .def("use_table",
           [](Core& self, const Table& table) {
             const PythonLock locked(self.communicator.progress);
             self.communicator.table = table;
           })
      .def("sweep",
           [](Core& self) {
             PythonLock locked(self.communicator.progress);
             locked.caller.will_block();
             self.communicator.advance(true);
           })
      .def("resume",
           [](Core& self) {
             const PythonLock locked(self.communicator.progress);
             self.communicator.resume();
             self.communicator.progress.continue_in_background();
           })
      .def("num_received",
           [](Core& self, size_t peer) -> uint64_t {
             require(peer < size_t(self.communicator.topology.size), "no such rank");
             const PythonLock locked(self.communicator.progress);
             return self.communicator.is_closed()
                        ? 0
                        : self.communicator.messenger().num_received(peer);
           })
      .def(
          "borrow",
          [](Core& self, size_t peer, uint64_t segment) {
            const PythonLock locked(self.communicator.progress);
            return reinterpret_cast<uintptr_t>(self.communicator.memory().find(peer, {segment, 0}));
          })
      .def("adopt_calls",
           [](Core& self) {
             if (!self.is_inherited()) self.external->adopt_all();
           })
      .def("has_callbacks",
           [](Core& self) { return !self.is_inherited() && self.callbacks->has_pending(); })
      .def(
          "wait_for_callbacks", [](Core& self) { return self.callbacks->wait(); },
          nb::call_guard<Unlocked>())
      .def("callback_asleep_s", [](Core& self) { return self.callbacks->asleep_s(); })
      .def("skip_callback",
           [](Core& self) {
             PythonCaller caller;
             self.callbacks->skip_running(caller);
           })
      .def("stop_callbacks", stop_callbacks)
      .def("close", &Core::close);
}

void bind_call(nb::module_& m) {
  nb::class_<Call>(m, "Call")
      .def_prop_ro("core", [](Call& self) { return nb::borrow(self.core.self); })
      .def("run", &Call::run_copy)
      .def("start", &Call::start)
      .def("wait", nb::overload_cast<double, bool>(&Call::wait))
      .def("cancel", &Call::cancel)
      .def("has_ended", [](Call& self) { return self.task().state() != Task::kRunning; })
      .def("has_succeeded", [](Call& self) { return self.task().state() == Task::kSucceeded; })
      .def("signal_success",
           [](Call& self) {
             self.refuse_in_child();
             const PythonLock locked(self.core.communicator.progress);
             self.task().signal_success();
           })
      .def("result", [](Call& self) {
        require(self.task().state() == Task::kSucceeded, "the call has not succeeded");
        return self.result();
      });
}

// Replaces an operand with the array that the fault injector has made from it.
void replace(Operand& source, nb::handle array) {
  const Operand other = Operand::readable(array);
  require(other.size() == source.size() && other.has_dtype_of(source),
          "the replacement array has a different size or dtype");
  source = other;
}

void bind_collective_call(nb::module_& m) {
  nb::class_<CollectiveCall, Call>(m, "CollectiveCall")
      .def("run_in_step", &CollectiveCall::run_in_step)
      .def_prop_ro("name", [](CollectiveCall& self) { return kCallNames[size_t(self.name)]; })
      .def_prop_rw(
          "source",
          [](CollectiveCall& self) {
            if (self.step.staging) self.step.staging->fill_input();
            return self.source ? nb::borrow(self.source.array()) : nb::none();
          },
          [](CollectiveCall& self, nb::handle array) { replace(self.source, array); })
      .def_prop_ro("target",
                   [](CollectiveCall& self) {
                     return self.target ? nb::borrow(self.target.array()) : nb::none();
                   })
      .def_ro("op", &CollectiveCall::op)
      .def_prop_ro("root", [](CollectiveCall& self) { return self.step.request.root; })
      .def_ro("count", &CollectiveCall::num_elements)
      .def_prop_ro("counts", [](CollectiveCall& self) { return self.step.counts; })
      .def_prop_ro("expected_rows", [](CollectiveCall& self) { return self.step.expected_rows; })
      .def_prop_ro("out_starts", [](CollectiveCall& self) { return self.step.out_starts; })
      .def_prop_ro("result_bytes", [](CollectiveCall& self) { return self.step.result_bytes; })
      .def_prop_ro("has_begun", [](CollectiveCall& self) { return self.step.has_begun; })
      .def_prop_ro("is_mismatch", [](CollectiveCall& self) { return self.step.is_mismatch; })
      .def("raise_error",
           [](CollectiveCall& self) {
             if (self.step.error) std::rethrow_exception(self.step.error);
           })
      .def("waiting", [](CollectiveCall& self) {
        const PythonLock locked(self.core.communicator.progress);
        const auto [peer, idle_s] = self.core.communicator.waiting(self.step);
        Steps& steps = self.core.steps;
        if (peer >= 0) steps.entry.still_waiting(steps.wait_times.member(peer));
        return std::pair(peer, idle_s);
      });
}

void bind_messages_call(nb::module_& m) {
  nb::enum_<Batch::Failure>(m, "Failure")
      .value("CANCELLED", Batch::kCancelled)
      .value("MISMATCH", Batch::kMismatch)
      .value("CANCELLED_BY_PEER", Batch::kCancelledByPeer)
      .value("BROKEN", Batch::kBroken)
      .value("TOO_MANY", Batch::kTooMany);
  nb::class_<MessagesCall, Call>(m, "MessagesCall")
      .def("__len__", [](MessagesCall& self) { return self.operands.size(); })
      .def("describe",
           [](MessagesCall& self, size_t index) {
             const Transfer& transfer = self.batch.transfers.at(index);
             return std::tuple(transfer.is_send, transfer.peer, transfer.tag);
           })
      .def("array", [](MessagesCall& self,
                       size_t index) { return nb::borrow(self.operands.at(index).first.array()); })
      .def("replace_array", [](MessagesCall& self, size_t index,
                               nb::handle array) { replace(self.operands.at(index).first, array); })
      .def("delay", [](MessagesCall& self, size_t index,
                       double seconds) { self.batch.transfers.at(index).delay_s = seconds; })
      .def(
          "entry",
          [](MessagesCall& self, size_t index) -> Entry& {
            return self.batch.transfers.at(index).entry;
          },
          nb::rv_policy::reference_internal)
      .def("failure",
           [](MessagesCall& self) {
             const Batch& batch = self.batch;
             const nb::object reason = nb::steal(
                 PyUnicode_DecodeUTF8(batch.reason.data(), batch.reason.size(), "replace"));
             return nb::make_tuple(batch.failure, batch.failed_index, reason);
           })
      .def("waiting", [](MessagesCall& self) {
        std::vector<std::pair<size_t, double>> waiting;
        const PythonLock locked(self.core.communicator.progress);
        const Ticks now = ticks();
        const double tick_s = seconds_per_tick();
        for (Transfer& transfer : self.batch.transfers) {
          if (!transfer.batch) continue;
          transfer.entry.still_waiting(transfer.entry.operation.peer);
          const Ticks moved = self.core.communicator.messenger().last_moved(transfer);
          waiting.emplace_back(&transfer - self.batch.transfers.data(), (now - moved) * tick_s);
        }
        return waiting;
      });
}

}  // namespace

void bind_group(nb::module_& m) {
  bind_steps(m);
  bind_core(m);
  bind_call(m);
  bind_collective_call(m);
  bind_messages_call(m);
}

}  // namespace hixl
