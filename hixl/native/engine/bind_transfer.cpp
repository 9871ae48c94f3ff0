// Python bindings of transfer.hpp.
#include <nanobind/nanobind.h>

#include "base/gil.hpp"
#include "engine/held.hpp"
#include "engine/wire.hpp"

using namespace nanobind::literals;

namespace hixl {
namespace {

Blocks::Column column(const View& view) {
  return {reinterpret_cast<const int64_t*>(view.data()), view.nbytes() / sizeof(int64_t)};
}

// The fast path of Engine.read and Engine.write: copies one small block, and traces it. Returns
// false in every other case, and the caller then takes the general path. It reads the attributes
// `Region._local_window` and `RemoteRegion._remote_window` by name.
bool copy_one(nb::handle local_region, nb::handle local_offset, nb::handle remote_region,
              nb::handle remote_offset, nb::handle length, bool writes) {
  constexpr size_t kMaxBytes = 64 << 10;  // small enough to copy while holding the GIL
  static const nb::handle kLocal = PyUnicode_InternFromString("_local_window");
  static const nb::handle kRemote = PyUnicode_InternFromString("_remote_window");
  const auto integer = [](nb::handle value, size_t& out) {
    return PyLong_CheckExact(value.ptr()) && nb::try_cast(value, out, false);
  };
  Block block;
  if (!integer(local_offset, block.local) || !integer(remote_offset, block.remote) ||
      !integer(length, block.nbytes) || block.nbytes > kMaxBytes) {
    return false;
  }
  const nb::object here = nb::getattr(local_region, kLocal, nb::none());
  const nb::object there = nb::getattr(remote_region, kRemote, nb::none());
  HeldWindow *local, *remote;
  const bool is_plain =
      nb::try_cast(here, local, false) && nb::try_cast(there, remote, false) && local && remote &&
      !remote->entries.empty() && (writes ? remote : local)->writable &&
      local->holds(block.local, block.nbytes) && remote->holds(block.remote, block.nbytes);
  if (!is_plain) return false;
  Entry& entry = remote->entries[writes];
  entry.operation.nbytes = block.nbytes;
  const Ticks arrival = ticks();
  if (copy_blocks(*local, *remote, writes, {&block, 1}, false) != kDone) return false;
  entry.begin(arrival);
  entry.end(kSucceeded);
  return true;
}

}  // namespace

void bind_transfer(nb::module_& m) {
  nb::class_<HeldGate>(m, "Gate")
      .def(nb::init<nb::handle>())
      .def("open", &Gate::open)
      .def("shut", &Gate::shut)
      .def("is_open", &Gate::is_open)
      .def("is_idle", &Gate::is_idle);
  nb::class_<HeldWindow>(m, "Window")
      .def(
          "__init__",
          [](HeldWindow* self, uintptr_t address, size_t nbytes, bool writable, HeldGate& gate,
             nb::object holder, pid_t pid, int liveness_fd) {
            const Window window = {
                reinterpret_cast<std::byte*>(address), nbytes, writable, &gate, pid, liveness_fd};
            new (self) HeldWindow{window, nb::find(gate), holder};
          },
          "address"_a, "nbytes"_a, "writable"_a, "gate"_a, "holder"_a, "pid"_a = 0,
          "liveness_fd"_a = -1)
      .def_ro("nbytes", &Window::nbytes)
      .def_ro("writable", &Window::writable)
      .def_ro("gate", &HeldWindow::gate_holder)
      .def("trace_as",
           [](HeldWindow& self, Entry read, Entry write) { self.entries = {read, write}; });
  nb::class_<Blocks>(m, "Blocks")
      .def("__init__",
           [](Blocks* self, nb::handle local, nb::handle remote, nb::handle lengths,
              size_t local_bytes, size_t remote_bytes) {
             new (self) Blocks(column(View(local)), column(View(remote)), column(View(lengths)),
                               local_bytes, remote_bytes);
           })
      .def_prop_ro("nbytes", &Blocks::nbytes)
      .def_prop_ro("num_batches", &Blocks::num_batches);
  nb::class_<Copy>(m, "Copy")
      .def(nb::init<const Blocks&, const HeldWindow&, const HeldWindow&, bool>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("run", &Copy::run, nb::call_guard<Unlocked>())
      .def("stop", &Copy::stop, nb::call_guard<Unlocked>());
  m.def("copy_one", copy_one, nb::arg().none(), nb::arg().none(), nb::arg().none(),
        nb::arg().none(), nb::arg().none(), nb::arg());
  m.def("copy_addresses", [](nb::handle targets, nb::handle sources, nb::handle lengths) {
    const Blocks blocks(column(View(targets)), column(View(sources)), column(View(lengths)),
                        INT64_MAX, INT64_MAX);
    const Unlocked unlocked;
    copy_addresses(blocks);
  });
  m.def("extents", [](nb::list arrays) {
    std::vector<Extent> spans;
    for (nb::handle array : arrays) {
      const View view(array);
      spans.push_back({reinterpret_cast<uintptr_t>(view.data()), view.nbytes()});
    }
    return nb::bytes(spans.data(), spans.size() * sizeof(Extent));
  });
  m.attr("BATCH_BYTES") = Blocks::kBatchBytes;
  m.attr("DONE") = int(kDone);
  m.attr("RUNNING") = int(kRunning);
  m.attr("STOPPED") = int(kStopped);
}

}  // namespace hixl
