// The Python face of the native core. `_native.pyi` documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "executor.hpp"
#include "mailbox.hpp"
#include "memory.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace hixl {
namespace {

// The bytes of a contiguous Python object, held in place. None has no bytes.
class View {
 public:
  explicit View(nb::handle object, int flags = PyBUF_SIMPLE) {
    if (!object.is_none() && PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) {
      throw nb::python_error();
    }
  }
  View(View&& other) : view_(std::exchange(other.view_, {})) {}
  ~View() { PyBuffer_Release(&view_); }

  std::byte* data() const { return static_cast<std::byte*>(view_.buf); }
  size_t nbytes() const { return view_.len; }
  Mailbox::Bytes bytes() const { return {data(), nbytes()}; }

 private:
  Py_buffer view_ = {};
};

void require(bool condition, const char* what) {
  if (!condition) throw nb::value_error(what);
}

// A program and how much of each buffer it touches, so that no call can run past an array's end.
struct CheckedProgram : Program {
  std::array<size_t, kNumSpaces> reach = {};

  CheckedProgram(Program program, size_t rank) : Program(std::move(program)) {
    const auto touch = [&](Place place, size_t count, size_t itemsize) {
      if (place.space == kScratch) return;  // sized by the window, not by the span
      reach[place.space] = std::max(reach[place.space], place.offset + count * itemsize);
    };
    for (const Round& round : rounds) {
      for (const Offer& offer : round.offers) touch(offer.place, offer.count, offer.itemsize);
      for (const Step& step : round.steps) {
        touch(step.target, step.count, step.kernel.target_itemsize);
        for (const Source& source : step.sources) {
          if (source.rank == rank) touch(source.place, step.count, step.kernel.source_itemsize);
        }
      }
    }
  }
};

bool run(Executor& executor, const CheckedProgram& program, uint64_t digest, size_t start,
         size_t stop, nb::handle scratch, nb::handle input, nb::handle output) {
  const View views[] = {View(input), View(output, PyBUF_WRITABLE), View(scratch, PyBUF_WRITABLE)};
  Buffers buffers;
  for (size_t space = 0; space < kNumSpaces; ++space) {
    const View& view = views[space];
    require(view.nbytes() >= program.reach[space], "an array is smaller than its plan");
    buffers[space] = {view.data(),
                      program.lends ? Mapping::find(view.data(), view.nbytes()) : Loan{}};
  }
  nb::gil_scoped_release unlocked;
  return executor.run(program, digest, buffers, start, stop);
}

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
  nb::gil_scoped_release unlocked;
  kernel.reduce(result.data(), operands.data(), operands.size(), count, num_ranks);
}

std::optional<Kernel> find_kernel(Type type, Op op, Stage stage, const std::string& instructions) {
  for (const Kernels* kernels : usable_kernels()) {
    if (!instructions.empty() && instructions != kernels->name) continue;
    const Kernel kernel = kernels->find(type, op, stage);
    return kernel.reduce ? std::optional(kernel) : std::nullopt;
  }
  throw nb::value_error("this processor lacks those instructions");
}

std::optional<ptrdiff_t> overlap(nb::handle first, nb::handle second) {
  const View a(first), b(second);
  if (a.data() >= b.data() + b.nbytes() || b.data() >= a.data() + a.nbytes()) return std::nullopt;
  return a.data() - b.data();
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
  nb::class_<Mapping>(m, "Mapping", nb::is_weak_referenceable())
      .def(nb::init<int, size_t, bool>(), "fd"_a, "nbytes"_a, "writable"_a)
      .def_prop_ro("address",
                   [](Mapping& self) { return reinterpret_cast<uintptr_t>(self.data()); })
      .def_prop_ro("nbytes", &Mapping::nbytes)
      .def("discard", &Mapping::discard, nb::call_guard<nb::gil_scoped_release>())
      .def("lend_as", &Mapping::lend_as);
  m.def("overlap", overlap, "first"_a.none(), "second"_a.none());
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
  nb::class_<Offer>(m, "Offer").def(nb::init<Place, size_t, size_t>());
  nb::class_<Source>(m, "Source").def(nb::init<size_t, size_t, Place>());
  nb::class_<Step>(m, "Step")
      .def(nb::init<Place, size_t, std::vector<Source>, Kernel>())
      .def("__init__", [](Step* self, Place target, size_t count, Source source, size_t itemsize) {
        new (self) Step{target, count, {source}, {nullptr, itemsize, itemsize}};
      });
  nb::class_<Round>(m, "Round").def(nb::init<std::vector<Offer>, std::vector<Step>>());
  nb::class_<CheckedProgram>(m, "Program")
      .def(
          "__init__",
          [](CheckedProgram* self, std::vector<Round> rounds, size_t rank, size_t chunk,
             size_t lane_bytes, size_t num_lanes, size_t num_ranks, bool lends, bool streams) {
            require(chunk > 0, "a chunk cannot be empty");
            new (self) CheckedProgram(
                {std::move(rounds), chunk, lane_bytes, num_lanes, num_ranks, lends, streams}, rank);
          },
          "rounds"_a, "rank"_a, "chunk"_a, "lane_bytes"_a, "num_lanes"_a, "num_ranks"_a, "lends"_a,
          "streams"_a);
  nb::class_<Executor>(m, "Executor")
      .def(
          "__init__",
          [](Executor* self, Mapping& shared, size_t rank, size_t size, size_t slot_bytes,
             bool crowded, Executor::OnIdle on_idle,
             std::function<uintptr_t(size_t, uint64_t)> borrow) {
            require(Executor::shared_bytes(size, slot_bytes) <= shared.nbytes(),
                    "too little memory");
            new (self) Executor(shared.data(), rank, size, slot_bytes, crowded, std::move(on_idle),
                                [borrow](size_t peer, uint64_t segment) {
                                  return reinterpret_cast<const std::byte*>(borrow(peer, segment));
                                });
          },
          nb::keep_alive<1, 2>())
      .def_static("shared_bytes", Executor::shared_bytes)
      .def("run", run, "program"_a, "digest"_a, "start"_a, "stop"_a, "scratch"_a.none(),
           "input"_a.none(), "output"_a.none())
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
               deliver(peer, lend(header), lend(payload));
             });
           })
      .def("bell", &Mailbox::bell)
      .def("ring", &Mailbox::ring)
      .def("wait", &Mailbox::wait, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace
}  // namespace hixl

NB_MODULE(_native, m) {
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
  hixl::bind_executor(m);
  hixl::bind_mailbox(m);
}
