#include "group.hpp"

// Its header takes longer to compile than all of this module.
TORCH_API PyObject* THPVariable_Wrap(const at::TensorBase& tensor);

namespace hixl_torch {
namespace {

constexpr size_t kReusedFromBytes = 64 << 10, kReusedUpToBytes = 256 << 20;

[[noreturn]] void throw_for_torch(py::handle raised) {
  py::object error = py::module_::import("collectives.torch.work").attr("for_torch")(raised);
  const std::string message = py::str(error);
  throw PythonError(message, hold(std::move(error)));
}

template <class T>
T* checked(T* result) {
  if (!result) throw py::error_already_set();
  return result;
}

}  // namespace

Held hold(py::object object) {
  return Held(object.release().ptr(), [](PyObject* held) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    Py_DECREF(held);
  });
}

void throw_if(PyObject* error) {
  if (!error) return;
  const py::gil_scoped_acquire gil;
  throw_for_torch(py::reinterpret_steal<py::object>(error));
}

void throw_usage_error(const std::string& message) {
  const py::gil_scoped_acquire gil;
  throw_for_torch(py::module_::import("hixl.errors").attr("UsageError")(message));
}

void with_python(c10::function_ref<void()> body) {
  const py::gil_scoped_acquire gil;
  try {
    body();
  } catch (const py::error_already_set& raised) {
    throw_for_torch(raised.value());
  }
}

py::list to_python(Tensors tensors) {
  py::list list;
  for (const at::Tensor& tensor : tensors) {
    list.append(py::reinterpret_steal<py::object>(checked(THPVariable_Wrap(tensor))));
  }
  return list;
}

Group::Group(py::object control)
    : name(py::str(control.attr("backend_name"))),
      is_recorded(py::bool_(control.attr("is_recorded"))),
      core(checked(calls->core_of(control.attr("core").ptr()))),
      control_(hold(control)) {}

const HixlType* Group::type_of(at::ScalarType dtype, std::optional<c10d::ReduceOp::RedOpType> op) {
  std::atomic<const HixlType*>& type = types_[size_t(dtype)][op.value_or(c10d::ReduceOp::UNUSED)];
  if (type) return type;
  with_python([&] {
    const std::string dtype_name(c10::getDtypeNames(dtype).first);
    const py::object reduction = op ? py::cast(*op) : py::none();
    const py::tuple ours = control().attr("element_type")(dtype_name, reduction);
    type = checked(calls->type_of(core, ours[0].ptr(), ours[1].ptr()));
  });
  return type;
}

Group::Block Group::take_block(size_t nbytes) {
  if (nbytes >= kReusedFromBytes) {
    const std::lock_guard lock(mutex_);
    for (Block& spare : spare_blocks_) {
      if (spare.nbytes >= nbytes) return std::exchange(spare, {});
    }
  }
  return {std::unique_ptr<std::byte[]>(new std::byte[nbytes]), nbytes};
}

// Keeps the largest blocks, the smaller one first.
void Group::give_back(Block block) {
  if (block.nbytes < kReusedFromBytes || block.nbytes > kReusedUpToBytes) return;
  const std::lock_guard lock(mutex_);
  auto& [smaller, larger] = spare_blocks_;
  if (smaller.nbytes > larger.nbytes) std::swap(smaller, larger);
  if (block.nbytes > smaller.nbytes) std::swap(block, smaller);
  if (smaller.nbytes > larger.nbytes) std::swap(smaller, larger);
}

}  // namespace hixl_torch
