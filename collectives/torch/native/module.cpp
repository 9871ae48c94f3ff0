// The Python module, and the backend's methods that only call its `GroupControl`.
#include "backend.hpp"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace hixl_torch {
namespace {

double seconds_of(Timeout timeout) { return std::chrono::duration<double>(timeout).count(); }

Backend::Child make_backend(py::object control) {
  if (control.is_none()) return nullptr;
  const py::object comm = control.attr("comm");
  return c10::make_intrusive<Backend>(control, py::int_(comm.attr("rank")),
                                      py::int_(comm.attr("size")));
}

}  // namespace

Backend::OptionsPtr Backend::getBackendOptions() {
  double seconds;
  with_python([&] { seconds = py::float_(control().attr("comm").attr("timeout_s")); });
  return c10::make_intrusive<Options>(group_->name, Timeout(int64_t(1000 * seconds)));
}

void Backend::setTimeout(Timeout timeout) {
  with_python([&] { control().attr("comm").attr("timeout_s") = seconds_of(timeout); });
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool) {
  with_python([&] { control().attr("monitored_barrier")(seconds_of(options.timeout)); });
}

Backend::Child Backend::split(const StorePtr&, const std::vector<int>& ranks,
                              const OptionsPtr& options) {
  Child child;
  with_python([&] {
    py::list chosen;
    for (int rank : ranks) chosen.append(rank);
    child = make_backend(
        control().attr("split")(chosen, options->group_name, seconds_of(options->timeout)));
  });
  return child;
}

Backend::Child Backend::merge(const StorePtr& store, const OptionsPtr& options, const int& rank,
                              const int& size) {
  Child child;
  with_python([&] {
    child = make_backend(control().attr("merge")(store, rank, size, options->group_name,
                                                 seconds_of(options->timeout)));
  });
  return child;
}

void Backend::abort() {
  with_python([&] { control().attr("abort")(); });
}

void Backend::shutdown() {
  with_python([&] { control().attr("shutdown")(); });
}

}  // namespace hixl_torch

PYBIND11_MODULE(hixl_c10d, m) {
  using namespace hixl_torch;
  calls = static_cast<const HixlCalls*>(PyCapsule_Import(HIXL_CALLS_CAPSULE, 0));
  if (!calls) throw py::error_already_set();
  if (calls->version != HIXL_CALLS_VERSION) {
    throw py::import_error(
        "hixl's native core has another version than its headers; reinstall hixl");
  }
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const PythonError& raised) {
      PyErr_SetObject(py::type::handle_of(raised.error.get()).ptr(), raised.error.get());
    }
  });
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(m, "Backend")
      .def_property_readonly("control", &Backend::control)
      .def("__getattr__",
           [](const Backend& self, py::str name) { return py::getattr(self.control(), name); });
  m.def("make_backend", make_backend);
}
