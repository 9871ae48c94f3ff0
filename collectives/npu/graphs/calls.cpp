// Captured calls of PyTorch's CPU kernels, which are replayed without Python or the GIL.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "prepared.hpp"

namespace {

// A CPU tensor at the same address. Like a card's graph, it does not keep the memory allocated.
at::Tensor at_address(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
  at::Tensor view = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                                  at::TensorOptions(tensor.dtype()));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

c10::IValue on_cpu(const c10::IValue& value) {
  if (value.isTensor()) return at_address(value.toTensor());
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& each : value.toListRef()) list.push_back(on_cpu(each));
  return list;
}

class Calls {
 public:
  // Returns the call's index. Each tensor that the operator returns is copied to the next of
  // `outputs`, unless that is None. An operator that writes its results in place needs none.
  size_t add(const std::string& name, const std::string& overload, const py::tuple& arguments,
             const py::dict& named, const std::vector<std::optional<at::Tensor>>& outputs) {
    Call call = {c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str())};
    c10::InferenceMode inference;  // so the dispatcher skips autograd for the new tensors
    torch::jit::ToIValueAllowNumbersAsTensors allow(true);
    for (const c10::IValue& each :
         torch::jit::createStackForSchema(call.op.schema(), arguments, named, std::nullopt)) {
      call.arguments.push_back(on_cpu(each));
    }
    for (const auto& each : outputs)
      call.outputs.push_back(each ? at_address(*each) : at::Tensor());
    call.prepared = graphs::prepare(name + "." + overload, call.arguments);
    calls_.push_back(std::move(call));
    return calls_.size() - 1;
  }

  void run(size_t start, size_t stop) const {
    c10::InferenceMode inference;
    // The caller's autocast and dispatch modes must not change what was captured.
    c10::impl::ForceDispatchKeyGuard plain(
        c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    torch::jit::Stack stack;
    for (size_t index = start; index < stop; ++index) {
      const Call& call = calls_.at(index);
      if (call.prepared) {
        call.prepared();
        continue;
      }
      stack.assign(call.arguments.begin(), call.arguments.end());
      call.op.callBoxed(stack);
      if (!call.outputs.empty()) copy_results(stack, call.outputs);
    }
  }

 private:
  struct Call {
    c10::OperatorHandle op;
    torch::jit::Stack arguments;
    std::vector<at::Tensor> outputs;
    graphs::Prepared prepared;  // if set, it does the same as the call, in less time
  };

  static void copy_results(const torch::jit::Stack& results, const std::vector<at::Tensor>& to) {
    size_t next = 0;
    const auto copy = [&](const c10::IValue& result) {
      const at::Tensor& output = to.at(next++);
      // Some results for the backward pass are empty on the CPU, whatever shape was predicted.
      if (output.defined() && result.toTensor().defined() && result.toTensor().numel() > 0) {
        output.copy_(result.toTensor());
      }
    };
    for (const c10::IValue& result : results) {
      if (result.isList()) {
        for (const c10::IValue& each : result.toListRef()) copy(each);
      } else {
        copy(result);
      }
    }
  }

  std::vector<Call> calls_;
};

}  // namespace

PYBIND11_MODULE(hixl_graph_calls, module) {
  py::class_<Calls>(module, "Calls")
      .def(py::init<>())
      .def("add", torch::wrap_pybind_function(
                      [](Calls& self, const std::string& name, const std::string& overload,
                         const py::tuple& arguments, const py::dict& named,
                         const std::vector<std::optional<at::Tensor>>& outputs) {
                        return self.add(name, overload, arguments, named, outputs);
                      }))
      .def("run", torch::wrap_pybind_function_no_gil(
                      [](const Calls& self, size_t start, size_t stop) { self.run(start, stop); }));
}
