// The Python module `hixl._native`. `_native.pyi` documents it.
//
// Includes run one way: base < kernels, trace < transport < streams, engine, collectives < moe and
// pool. weights includes only base and kernels.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/gil.hpp"
#include "base/memory.hpp"
#include "base/view.hpp"
#include "base/wait.hpp"
#include "kernels/kernels.hpp"

using namespace nanobind::literals;

namespace hixl {

void bind_calls(nb::module_&);
void bind_channels(nb::module_&);
void bind_engine(nb::module_&);
void bind_external(nb::module_&);
void bind_group(nb::module_&);
void bind_plans(nb::module_&);
void bind_pool(nb::module_&);
void bind_replay(nb::module_&);
void bind_shuffle(nb::module_&);
void bind_streams(nb::module_&);
void bind_trace(nb::module_&);
void bind_transfer(nb::module_&);
void bind_weights(nb::module_&);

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

// Returns the address of the dtype in a DLPack capsule. dlpack.h defines these offsets.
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
  m.attr("CHECK_INTERVAL_S") = hixl::kCheckIntervalS;
  hixl::bind_memory(m);
  hixl::bind_kernels(m);
  hixl::bind_trace(m);
  hixl::bind_replay(m);
  hixl::bind_channels(m);
  hixl::bind_plans(m);
  hixl::bind_group(m);
  hixl::bind_calls(m);
  hixl::bind_external(m);
  hixl::bind_shuffle(m);
  hixl::bind_streams(m);
  hixl::bind_transfer(m);
  hixl::bind_engine(m);
  hixl::bind_weights(m);
  hixl::bind_pool(m);
}
