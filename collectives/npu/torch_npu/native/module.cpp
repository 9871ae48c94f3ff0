// The Python module, and the calls back into Python.
#include <torch/csrc/utils/pybind.h>

#include "allocators.hpp"
#include "device.hpp"
#include "host.hpp"
#include "operators.hpp"
#include "views.hpp"

namespace npu {
namespace {

pybind11::handle python_host;

template <typename Result, typename... Arguments>
Result call_host(const char* method, const Arguments&... arguments) {
  AllocateOnDevice ordinary_memory(-1);  // Python may run any finalizer meanwhile
  pybind11::gil_scoped_acquire gil;
  return python_host.attr(method)(arguments...).template cast<Result>();
}

// A tensor on the memory of `tensor`. Even a resize of `tensor` does not free that memory.
at::Tensor view_on(const at::Tensor& tensor, c10::Device device) {
  const c10::Storage& source = tensor.storage();
  c10::Storage storage = relabel(source, device);
  if (owns_block(source.data_ptr())) {
    c10::DataPtr data = share_block(source.data_ptr());
    data.unsafe_set_device(device);
    storage.set_data_ptr_noswap(std::move(data));
  }
  storage.unsafeGetStorageImpl()->set_resizable(false);
  return tensor_like(tensor, std::move(storage));
}

}  // namespace

char* host::reserve(size_t nbytes, std::string& why_not) {
  auto [address, message] = call_host<std::pair<uintptr_t, std::string>>("reserve", nbytes);
  why_not = message;
  return reinterpret_cast<char*>(address);
}

void host::release(char* chunk) { call_host<void>("release", reinterpret_cast<uintptr_t>(chunk)); }

std::pair<size_t, size_t> host::memory_info() {
  return call_host<std::pair<size_t, size_t>>("memory_info");
}

void host::synchronize() { call_host<void>("synchronize"); }

void host::refuse(const std::string& what) {
  call_host<void>("refuse", what);
  std::terminate();
}

}  // namespace npu

PYBIND11_MODULE(hixl_npu, module) {
  module.def("register_backend", [](pybind11::object host) {
    npu::python_host = host.release();
    npu::register_device();
    npu::register_allocators();
  });
  module.def("register_operators", &npu::register_operators);
  module.def("register_autocast", &npu::register_autocast);
  module.def("set_device_count", &npu::set_device_count);
  module.def("default_generator",
             [](c10::DeviceIndex index) -> at::Generator { return npu::default_generator(index); });
  module.def("as_cpu", [](const at::Tensor& tensor) { return npu::view_on(tensor, c10::kCPU); });
  module.def("as_npu", [](const at::Tensor& tensor, c10::DeviceIndex index) {
    return npu::view_on(tensor, npu::resolve_device(index));
  });
}
