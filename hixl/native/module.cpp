// The Python face of the native core. `_native.pyi` documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "executor.hpp"
#include "gil.hpp"
#include "mailbox.hpp"
#include "memory.hpp"
#include "repeater.hpp"
#include "view.hpp"

using namespace nanobind::literals;

namespace hixl {

void bind_shuffle(nb::module_&);
void bind_streams(nb::module_&);
void bind_trace(nb::module_&);
void bind_transfer(nb::module_&);

namespace {

void reduce(const Kernel& kernel, nb::handle target, nb::list sources, size_t num_ranks) {
  const View result(target, PyBUF_WRITABLE);
  const size_t count = result.nbytes() / kernel.target_itemsize;
  std::vector<View> views;
  std::vector<const std::byte*> operands;
  for (nb::handle source : sources) {
    const View& view = views.emplace_back(source);
    require(view.nbytes() == count * kernel.source_itemsize, "the operands differ in size");
    operands.push_back(view.data());
  }
  require(!operands.empty(), "there is nothing to reduce");
  const Unlocked unlocked;
  kernel(result.data(), operands, count, num_ranks);
}

std::optional<Kernel> find_kernel(Type type, Op op, Stage stage, const std::string& instructions) {
  const Kernel kernel = kernels_named(instructions).find(type, op, stage);
  return kernel.reduce ? std::optional(kernel) : std::nullopt;
}

// The type code and width in a DLPack capsule, by the offsets that dlpack.h fixes.
uint8_t* dlpack_dtype(nb::capsule capsule) {
  constexpr size_t kTensorInVersioned = 32, kDtypeInTensor = 20;
  const std::string name = capsule.name() ? capsule.name() : "";
  require(name == "dltensor" || name == "dltensor_versioned", "not an unused DLPack capsule");
  const size_t tensor = name == "dltensor" ? 0 : kTensorInVersioned;
  return static_cast<uint8_t*>(capsule.data()) + tensor + kDtypeInTensor;
}

void bind_memory(nb::module_& m) {
  m.attr("HUGE_PAGE") = huge_page_bytes();
  nb::class_<Mapping>(m, "Mapping", nb::is_weak_referenceable())
      .def(nb::init<int, size_t, bool>(), "fd"_a, "nbytes"_a, "writable"_a)
      .def_prop_ro("address",
                   [](Mapping& self) { return reinterpret_cast<uintptr_t>(self.data()); })
      .def_prop_ro("nbytes", &Mapping::nbytes)
      .def("discard", &Mapping::discard, nb::call_guard<Unlocked>())
      .def("populate", &Mapping::populate, nb::call_guard<Unlocked>())
      .def("collapse", &Mapping::collapse, nb::call_guard<Unlocked>())
      .def("lend_as", &Mapping::lend_as);
  m.def("locate", [](uintptr_t address, size_t nbytes) {
    const Loan loan = Mapping::find(reinterpret_cast<const std::byte*>(address), nbytes);
    return nb::make_tuple(loan.segment, loan.offset);
  });
  m.def(
      "overlap",
      [](nb::handle first, nb::handle second) {
        return overlap(View(first).bytes(), View(second).bytes());
      },
      "first"_a.none(), "second"_a.none());
  m.def("dlpack_type_code", [](nb::capsule capsule) { return *dlpack_dtype(capsule); });
  m.def("set_dlpack_type_code",
        [](nb::capsule capsule, uint8_t code) { *dlpack_dtype(capsule) = code; });
}

void bind_kernels(nb::module_& m) {
  nb::class_<Kernel>(m, "Kernel")
      .def_ro("source_itemsize", &Kernel::source_itemsize)
      .def_ro("target_itemsize", &Kernel::target_itemsize)
      .def("__call__", reduce);
  m.def("find_kernel", [](int type, int op, int stage, const std::string& instructions) {
    return find_kernel(Type(type), Op(op), Stage(stage), instructions);
  });
  m.def("copy", [](nb::handle target, nb::handle source) {
    const View to(target, PyBUF_WRITABLE), from(source);
    require(to.nbytes() == from.nbytes(), "the operands differ in size");
    fastest_kernels().copy(to.data(), from.data(), to.nbytes());
  });
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
}

void bind_executor(nb::module_& m) {
  nb::class_<Place>(m, "Place").def("__init__", [](Place* self, uint8_t space, size_t offset) {
    require(space < kNumSpaces, "no such space");
    new (self) Place{Space(space), offset};
  });
  nb::class_<Offer>(m, "Offer").def(nb::init<Place, size_t, size_t, size_t>());
  nb::class_<Source>(m, "Source").def(nb::init<size_t, size_t, Place>());
  nb::class_<Step>(m, "Step")
      .def(nb::init<Place, size_t, std::vector<Source>, Kernel>())
      .def("__init__", [](Step* self, Place target, size_t count, Source source, size_t itemsize) {
        new (self) Step{target, count, {source}, {nullptr, itemsize, itemsize}};
      });
  nb::class_<Round>(m, "Round").def(nb::init<std::vector<Offer>, std::vector<Step>, bool>());
  nb::class_<BoundProgram>(m, "Program")
      .def(
          "__init__",
          [](BoundProgram* self, Executor& executor, std::vector<Round> rounds, size_t chunk,
             size_t lane_bytes, size_t num_lanes, size_t num_ranks, bool lends, bool streams) {
            new (self) BoundProgram(executor, {std::move(rounds), chunk, lane_bytes, num_lanes,
                                               num_ranks, lends, streams});
          },
          "executor"_a, "rounds"_a, "chunk"_a, "lane_bytes"_a, "num_lanes"_a, "num_ranks"_a,
          "lends"_a, "streams"_a, nb::keep_alive<1, 2>())
      .def(
          "__call__",
          [](const BoundProgram& self, uint64_t digest, size_t start, size_t stop,
             nb::handle scratch, nb::handle input, nb::handle output) {
            return self.run(digest, start, stop, View(scratch, PyBUF_WRITABLE).bytes(),
                            View(input).bytes(), View(output, PyBUF_WRITABLE).bytes());
          },
          "digest"_a, "start"_a, "stop"_a, "scratch"_a.none(), "input"_a.none(), "output"_a.none());
  nb::class_<Steps>(m, "Steps")
      .def(nb::init<Entry, std::vector<int32_t>>())
      .def_ro("entry", &Steps::entry)
      .def_ro("tally", &Steps::tally)
      .def("begin", &Steps::begin)
      .def("end", &Steps::end)
      .def_ro("begun", &Steps::begun)
      .def_rw("done", &Steps::done)
      .def_ro("operation", &Steps::operation)
      .def_rw("holder", &Steps::holder)
      .def("is_mine", &Steps::is_mine)
      .def_rw("backlogged", &Steps::backlogged)
      .def("__enter__", &Steps::take_turn)
      .def("__exit__", [](Steps& self, nb::args) { self.holder = 0; });
  nb::class_<Repeater>(m, "Repeater")
      .def(nb::init<nb::object, Steps&, nb::type_object, nb::type_object, nb::callable>(),
           nb::keep_alive<1, 3>())
      .def("remember", &Repeater::remember, "operation"_a, "option"_a, "input"_a.none(),
           "output"_a.none(), "call"_a, "plan"_a, "shortcut"_a.none())
      .def("repeat", &Repeater::repeat, "operation"_a, "option"_a.none(), "input"_a.none(),
           "output"_a.none())
      .def("forget", &Repeater::forget);
  nb::class_<Executor>(m, "Executor")
      .def(
          "__init__",
          [](Executor* self, Mapping& shared, size_t rank, std::vector<size_t> server,
             size_t slot_bytes, bool crowded, Steps& steps, nb::callable on_idle,
             nb::callable borrow) {
            require(Executor::shared_bytes(server.size(), slot_bytes) <= shared.nbytes(),
                    "too little memory");
            new (self)
                Executor(shared.data(), rank, server, slot_bytes, crowded, steps.tally,
                         Callback<void>{on_idle},
                         [borrow = Callback<uintptr_t>{borrow}](size_t peer, uint64_t segment) {
                           return reinterpret_cast<const std::byte*>(borrow(peer, segment));
                         });
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 7>())
      .def_static("shared_bytes", Executor::shared_bytes)
      .def_prop_ro("pair_bytes", &Executor::pair_bytes)
      .def("forget_borrowed", &Executor::forget_borrowed);
}

void bind_mailbox(nb::module_& m) {
  nb::class_<Mailbox>(m, "Mailbox")
      .def(
          "__init__",
          [](Mailbox* self, Mapping& shared, size_t offset, size_t rank, size_t size,
             size_t ring_bytes, bool crowded) {
            new (self) Mailbox(shared.data() + offset, rank, size, ring_bytes, crowded);
          },
          nb::keep_alive<1, 2>())
      .def_static("control_bytes", Mailbox::control_bytes)
      .def("ring_offset", &Mailbox::ring_offset)
      .def("put",
           [](Mailbox& self, size_t peer, nb::handle header, nb::handle payload) {
             return self.put(peer, View(header).bytes(), View(payload).bytes());
           })
      .def("drain",
           [](Mailbox& self, nb::callable deliver) {
             const auto lend = [](Mailbox::Bytes bytes) {
               auto* data = reinterpret_cast<char*>(const_cast<std::byte*>(bytes.data()));
               return nb::steal(PyMemoryView_FromMemory(data, bytes.size(), PyBUF_READ));
             };
             self.drain([&](size_t peer, Mailbox::Bytes header, Mailbox::Bytes payload) {
               const nb::object header_view = lend(header), payload_view = lend(payload);
               in_python([&] { return deliver(peer, header_view, payload_view); });
             });
           })
      .def("bell", &Mailbox::bell)
      .def("ring", &Mailbox::ring)
      .def("wait", &Mailbox::wait, nb::call_guard<Unlocked>());
}

}  // namespace
}  // namespace hixl

NB_MODULE(_native, m) {
  namespace nb = nanobind;
  nb::set_leak_warnings(false);  // devices and communicators live until the process ends
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });
  m.attr("NAP_S") = std::chrono::duration<double>(hixl::kNap).count();
  hixl::bind_memory(m);
  hixl::bind_kernels(m);
  hixl::bind_trace(m);
  hixl::bind_executor(m);
  hixl::bind_mailbox(m);
  hixl::bind_shuffle(m);
  hixl::bind_streams(m);
  hixl::bind_transfer(m);
}
