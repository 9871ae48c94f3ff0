// The functions of the C interface. hixl/include/hixl_calls.h documents them.
#include <nanobind/stl/function.h>

#include "base/memory.hpp"
#include "collectives/external.hpp"

struct HixlCall {
  std::shared_ptr<hixl::ExternalCall> external;
};

namespace hixl {
namespace {

static_assert(int(CallName::all_to_all_v) == HIXL_ALL_TO_ALL_V);

// A thread that may or may not hold the GIL.
class AnyCaller final : public Caller {
 public:
  void will_block() override {
    if (!unlocked_ && Py_IsInitialized() && PyGILState_Check()) unlocked_.emplace();
  }

 private:
  std::optional<Unlocked> unlocked_;
};

class OwnersStaging final : public Staging {
 public:
  explicit OwnersStaging(HixlOwner owner) : owner_(owner) {}
  ~OwnersStaging() { owner_.release(owner_.context); }

  void fill_input() override { std::call_once(filled_, owner_.fill_input, owner_.context); }
  void take_output() override { std::call_once(taken_, owner_.take_output, owner_.context); }

 private:
  const HixlOwner owner_;
  std::once_flag filled_, taken_;
};

Core& from_c(HixlCore* core) { return *reinterpret_cast<Core*>(core); }

// No C++ exception may cross the interface. Returns it as a Python exception, or null.
PyObject* catch_error(auto body) {
  try {
    return body(), nullptr;
  } catch (const nb::python_error& error) {
    const WithGil gil;
    return nb::borrow(error.value()).release().ptr();
  } catch (const std::exception& error) {
    const WithGil gil;
    return PyObject_CallFunction(PyExc_RuntimeError, "s", error.what());
  }
}

template <class Body>
auto* null_on_error(Body body) {
  decltype(body()) result = nullptr;
  if (const nb::object error = nb::steal(catch_error([&] { result = body(); }))) {
    PyErr_SetObject(error.type().ptr(), error.ptr());
  }
  return result;
}

Span span_of(const HixlArray& array, const HixlType* type) {
  if (!array.is_used) return {};
  return Mapping::span_of(static_cast<std::byte*>(array.data), array.count * type->itemsize);
}

// Makes the same call as bind_calls.cpp does for one-dimensional arrays.
void describe(CollectiveCall& call, const HixlRequest& request) {
  const HixlArray &input = request.input, &output = request.output;
  const HixlType* const type = request.type;
  const size_t size = call.core.communicator.topology.size;
  const auto set_type = [&](size_t count) {
    return call.set_type(*type->elements, type->itemsize, count);
  };
  switch (request.operation) {
    case HIXL_BARRIER: break;
    case HIXL_BROADCAST: set_type(input.is_used ? input.count : output.count); break;
    case HIXL_SCATTER:
    case HIXL_REDUCE_SCATTER: set_type(output.count); break;
    case HIXL_ALL_TO_ALL: set_type(input.count / size); break;
    case HIXL_REDUCE_SCATTER_V:
      call.set_counts({input.counts, input.counts + size}, 1, set_type(0));
      break;
    case HIXL_ALL_TO_ALL_V:
      call.step.counts.assign(input.counts, input.counts + size);
      [[fallthrough]];
    case HIXL_ALL_GATHER_V:
      set_type(0);
      call.step.form = Collective::kRows, call.step.has_output = true;
      call.step.num_rows = input.count, call.step.row_bytes = type->itemsize;
      call.step.expected_rows.assign(output.counts, output.counts + size);
      break;
    default: set_type(input.count);
  }
  call.step.request.input = span_of(input, type), call.step.request.output = span_of(output, type);
}

void refuse_in_child(const Core& core) {
  if (!core.is_inherited()) return;
  const WithGil gil;
  raise_usage_error("a forked process cannot use its parent's group or operations");
}

// Returns false, and does nothing, unless the call can begin at once. A slow call gets Python
// objects. This then takes `gil`, which the caller must keep until the call is destroyed.
bool try_run(CollectiveCall& call, const HixlRequest& request, std::optional<WithGil>& gil) {
  Core& core = call.core;
  if (!core.can_run_collective() || core.communicator.progress.is_mine()) return false;
  const Steps::Turn turn(core.steps);
  if (!turn) return false;
  if (AnyCaller caller; call.begin_step(caller)) return true;
  gil.emplace();
  add_python_parts(call, request, call.step.staging);
  call.end_slow_step();
  return true;
}

void start(const std::shared_ptr<ExternalCall>& external) {
  Core& core = external->core;
  const bool is_collective = external->request.operation < HIXL_SEND;
  Call& call = *(external->call = external->owned.get());
  const bool needs_python =
      core.communicator.progress.is_mine() || (!is_collective && core.must_check_messages());
  if (!needs_python && core.external->add(external, is_collective)) {
    AnyCaller caller;
    return call.start_without_handle(caller);
  }
  const WithGil gil;
  add_python_parts(call, external->request, external->staging);
  external->adopted = nb::cast(external->owned.release(), nb::rv_policy::take_ownership);
  external->work =
      in_python([&] { return core.supervisor.attr("start")(external->adopted, true); });
  if (!call.is_posted()) external->call = nullptr;
}

std::unique_ptr<Call> make_message(Core& core, const HixlRequest& request,
                                   std::shared_ptr<Staging> staging) {
  auto call = std::make_unique<MessagesCall>(core, Call::kWithoutPython);
  const bool is_send = request.operation == HIXL_SEND;
  const HixlArray& array = is_send ? request.input : request.output;
  const HixlType& type = *request.type;
  call->add_transfer(is_send, request.peer, request.tag, *type.elements, array.count, type.itemsize)
      .data = span_of(array, &type);
  staging->fill_input();
  call->staging = std::move(staging);
  return call;
}

PyObject* issue(HixlCore* from, const HixlRequest* request, HixlCall** handle) {
  *handle = nullptr;
  return catch_error([&] {
    Core& core = from_c(from);
    const auto staging = std::make_shared<OwnersStaging>(request->owner);
    refuse_in_child(core);
    std::unique_ptr<Call> call;
    if (request->operation >= HIXL_SEND) {
      call = make_message(core, *request, staging);
    } else {
      std::optional<WithGil> gil;
      CollectiveCall collective(core, CallName(request->operation), request->peer,
                                Call::kWithoutPython);
      describe(collective, *request);
      collective.step.staging = staging;
      if (request->will_wait || core.steps.is_in_callback()) {
        if (try_run(collective, *request, gil)) return;
        if (!core.can_start_collective()) {
          gil.emplace();
          add_python_parts(collective, *request, staging);
          return void(collective.run());
        }
      }
      ++core.steps.num_queued;
      call = std::make_unique<CollectiveCall>(std::move(collective));
    }
    const auto external = std::make_shared<ExternalCall>(core);
    external->request = *request, external->staging = staging, external->owned = std::move(call);
    start(external);
    *handle = new HixlCall{external};
  });
}

bool has_succeeded(const ExternalCall& external) {
  return external.call && external.call->task().state() == Task::kSucceeded;
}

void make_progress(ExternalCall& external, double seconds) {
  Core& core = external.core;
  Call& call = *external.call;
  AnyCaller caller;
  if (call.wait(caller, WaitTimes::kNoticeableS, true)) return;
  Entry entry = core.wait_entry;
  entry.begin();
  call.wait(caller, std::min(seconds, kCheckIntervalS), true);
  entry.end(kSucceeded);
}

HixlState wait(HixlCall* handle, double seconds) {
  ExternalCall& external = *handle->external;
  Core& core = external.core;
  if (!external.call || core.is_inherited() || core.communicator.progress.is_mine()) {
    return HIXL_ASK_WORK;
  }
  if (seconds > 0 && external.call->task().state() == Task::kRunning) {
    make_progress(external, seconds);
  }
  if (const Task::State state = external.call->task().state(); state != Task::kSucceeded) {
    return state == Task::kRunning ? HIXL_RUNNING : HIXL_ASK_WORK;
  }
  external.staging->take_output();
  core.external->remove(external);
  return HIXL_SUCCEEDED;
}

// The trace shows the program as waiting from now until the callback begins.
void post_callback(Core& core, std::function<void()> callback, int64_t place) {
  if (core.steps.is_in_callback() || core.is_inherited() || core.is_closed) return callback();
  Entry entry = core.wait_entry;
  entry.begin();
  AnyCaller caller;
  core.callbacks->add([=]() mutable { entry.end(kSucceeded), callback(); }, place, caller);
  core.signal.note_work();
}

void call_in_order(Core& core, bool has_ended, std::function<void()> callback) {
  const int64_t place = core.steps.num_queued += !core.steps.is_in_callback();
  if (core.steps.backlogged && !core.steps.is_in_callback()) {
    const WithGil gil;
    const auto post = nb::cpp_function([=, &core] { post_callback(core, callback, place); },
                                       nb::call_guard<Unlocked>());
    in_python([&] { return core.supervisor.attr("backlog").attr("call_in_turn")(post); });
  } else if (has_ended && !core.callbacks->has_pending()) {
    callback();
  } else {
    post_callback(core, std::move(callback), place);
  }
}

constexpr HixlCalls kCalls = {
    .version = HIXL_CALLS_VERSION,
    .core_of =
        [](PyObject* core) {
          return null_on_error(
              [&] { return reinterpret_cast<HixlCore*>(&nb::cast<Core&>(nb::handle(core))); });
        },
    .type_of = [](HixlCore* core, PyObject* dtype, PyObject* op) -> const HixlType* {
      return null_on_error([&] {
        static auto& known = *new std::map<const ElementType*, HixlType>;
        HixlType type = {nb::borrow(dtype), nb::borrow(op), {}, nullptr, 0};
        type.held = from_c(core).element_type(dtype, op, type.elements);
        type.itemsize = nb::cast<size_t>(type.dtype.attr("itemsize"));
        return &known.try_emplace(type.elements, type).first->second;
      });
    },
    .call_of =
        [](HixlCore* core, PyObject* work) {
          auto* const handle = new HixlCall{std::make_shared<ExternalCall>(from_c(core))};
          return handle->external->work = nb::borrow(work), handle;
        },
    .work_of =
        [](HixlCall* handle) {
          return null_on_error([&] {
            ExternalCall& external = *handle->external;
            refuse_in_child(external.core);
            external.core.external->adopt_all();
            external.core.external->adopt(external);
            return external.work.inc_ref().ptr();
          });
        },
    .issue = issue,
    .wait = wait,
    .call_in_order =
        [](HixlCore* core, HixlCall* handle, void (*callback)(void*), void* context) {
          return catch_error([&] {
            const bool has_ended = !handle || has_succeeded(*handle->external);
            call_in_order(from_c(core), has_ended, [=] { callback(context); });
          });
        },
    .sender_of =
        [](HixlCall* handle) {
          return static_cast<MessagesCall*>(handle->external->call)->batch.transfers[0].peer;
        },
    .release = [](HixlCall* handle) { delete handle; },
};

}  // namespace

void bind_external(nb::module_& m) {
  m.attr("CALLS") = nb::capsule(&kCalls, HIXL_CALLS_CAPSULE);
  m.def("call_or_sleep_at_exit", [](nb::handle function, nb::handle argument) {
    return in_python([&] { return function(argument); });
  });
  m.def("call_in_order", [](Core& core, bool has_ended, std::function<void()> callback) {
    call_in_order(core, has_ended, [callback] {
      const WithGil gil;
      try {
        in_python(callback);
      } catch (nb::python_error& error) {
        error.discard_as_unraisable("a callback");
      }
    });
  });
}

}  // namespace hixl
