// The two things that the backend calls: hixl's C interface, and the group's `GroupControl`
// (collectives/torch/control.py), for all that is rare or slow.
#pragma once

#include <hixl_calls.h>
#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace hixl_torch {

namespace py = pybind11;
using Tensors = c10::ArrayRef<at::Tensor>;

inline const HixlCalls* calls = nullptr;  // set when the module is imported

// A reference to a Python object that any thread may drop, with or without the GIL.
using Held = std::shared_ptr<PyObject>;
Held hold(py::object object);

// A Python exception on its way through PyTorch's C++ code. It can be raised many times.
struct PythonError : c10::DistBackendError {
  PythonError(const std::string& message, Held error)
      : c10::DistBackendError(message, c10::Backtrace()), error(std::move(error)) {}

  Held error;
};

// These two may be called without the GIL. The first takes over `error`, and ignores null.
void throw_if(PyObject* error);
[[noreturn]] void throw_usage_error(const std::string& message);

// Runs `body` with the GIL. Turns what it raises into a `PythonError`.
void with_python(c10::function_ref<void()> body);
py::list to_python(Tensors tensors);

// A backend's state. Its operations share it, because they may outlive the backend.
class Group {
 public:
  explicit Group(py::object control);

  py::handle control() const { return control_.get(); }
  // Runs Python code only for the first use of a dtype with a reduction.
  const HixlType* type_of(at::ScalarType dtype, std::optional<c10d::ReduceOp::RedOpType> op);

  // Memory for contiguous copies. Large blocks are used again, since new pages are slow.
  struct Block {
    std::unique_ptr<std::byte[]> bytes;
    size_t nbytes = 0;
  };
  Block take_block(size_t nbytes);
  void give_back(Block block);

  const std::string name;
  const bool is_recorded;  // by the Flight Recorder
  HixlCore* const core;

 private:
  static constexpr size_t kNumOps = c10d::ReduceOp::UNUSED + 1;  // the last stands for none

  const Held control_;
  std::atomic<const HixlType*> types_[size_t(at::ScalarType::NumOptions)][kNumOps] = {};
  std::mutex mutex_;
  std::array<Block, 2> spare_blocks_;
};

}  // namespace hixl_torch
