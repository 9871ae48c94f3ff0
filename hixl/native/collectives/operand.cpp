#include "collectives/operand.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include "base/memory.hpp"
#include "transport/from_python.hpp"

namespace hixl {
namespace {

PyArrayObject* numpy(nb::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }

// The Python functions and types that convert arrays. Loaded on first use, and never freed.
struct Library {
  static const Library& get() {
    static const Library* loaded = nullptr;  // a static's guard could deadlock with the GIL
    return *(loaded ? loaded : loaded = new Library);
  }

  Library() {
    if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  }

  const nb::object arrays = nb::module_::import_("hixl.base.arrays");
  const nb::object as_array = arrays.attr("as_array"), like = arrays.attr("like");
  const nb::object buffer_type = nb::module_::import_("hixl.memory.buffer").attr("Buffer");
  const nb::object array_of_buffer = nb::steal(PyUnicode_InternFromString("_array"));
};

// Views any array as a NumPy array. It reads the attribute `Buffer._array` by name.
nb::object view(nb::handle value) {
  const Library& library = Library::get();
  if (PyArray_CheckExact(value.ptr())) return nb::borrow(value);
  if (value.type().is(library.buffer_type)) {
    nb::object array = nb::getattr(value, library.array_of_buffer);
    if (!array.is_none()) return array;
  }
  return in_python([&] { return library.as_array(value); });
}

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace

Operand::Operand(nb::object array) : array_(std::move(array)) {
  PyArrayObject* const self = numpy(array_);
  dtype_ = reinterpret_cast<PyObject*>(PyArray_DESCR(self));
  data_ = static_cast<std::byte*>(PyArray_DATA(self));
  size_ = 1, itemsize_ = PyArray_ITEMSIZE(self);
  for (intptr_t length : shape()) size_ *= length;
  is_contiguous_ = PyArray_IS_C_CONTIGUOUS(self);
}

Operand Operand::readable(nb::handle value) { return Operand(view(value)); }

Operand Operand::writable(nb::handle value) {
  Operand operand(view(value));
  PyArrayObject* const array = numpy(operand.array_);
  if (!PyArray_ISWRITEABLE(array)) raise_usage_error("the output array is read-only");
  for (int axis = 0; !operand.is_contiguous_ && axis < PyArray_NDIM(array); ++axis) {
    if (PyArray_STRIDE(array, axis) == 0 && PyArray_DIM(array, axis) > 1) {
      raise_usage_error("the output array is expanded: its elements share memory");
    }
  }
  return operand;
}

Operand Operand::make(nb::handle dtype, Shape shape, std::shared_ptr<std::byte[]> memory) {
  Library::get();
  nb::object array = checked(PyArray_NewFromDescr(
      &PyArray_Type, reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr()), shape.size(),
      shape.data(), nullptr, memory.get(), memory ? NPY_ARRAY_CARRAY : 0, nullptr));
  if (memory) {
    using Owner = decltype(memory);
    nb::capsule owner(new Owner(std::move(memory)),
                      [](void* held) noexcept { delete static_cast<Owner*>(held); });
    PyArray_SetBaseObject(numpy(array), owner.release().ptr());
  }
  return Operand(std::move(array));
}

nb::object Operand::like(nb::handle model) const {
  if (PyArray_CheckExact(model.ptr())) return array_;
  return in_python([&] { return Library::get().like(model, array_); });
}

bool Operand::has_dtype_of(const Operand& other) const {
  return dtype_.is(other.dtype_) || dtype_.equal(other.dtype_);
}

Shape Operand::shape() const {
  return {PyArray_DIMS(numpy(array_)), size_t(PyArray_NDIM(numpy(array_)))};
}

void Operand::stage(bool copies_in) {
  if (is_contiguous_) return;
  PyArrayObject* const array = numpy(array_);
  staged_ = checked(in_python([&] {
    return copies_in ? PyArray_NewCopy(array, NPY_CORDER)
                     : PyArray_NewLikeArray(array, NPY_CORDER, nullptr, 0);
  }));
  data_ = static_cast<std::byte*>(PyArray_DATA(numpy(staged_)));
}

void Operand::unstage() const {
  if (staged_.is_valid() &&
      in_python([&] { return PyArray_CopyInto(numpy(array_), numpy(staged_)); }) < 0) {
    throw nb::python_error();
  }
}

Span Operand::span() const { return Mapping::span_of(data_, size_ * itemsize_); }

std::optional<std::span<const int64_t>> as_int64_row(nb::handle value) {
  Library::get();
  PyArrayObject* const array = numpy(value);
  const bool is_plain = PyArray_CheckExact(value.ptr()) && PyArray_NDIM(array) == 1 &&
                        PyArray_TYPE(array) == NPY_INT64 && PyArray_ISCARRAY_RO(array);
  if (!is_plain) return {};
  return std::span(static_cast<const int64_t*>(PyArray_DATA(array)), PyArray_DIM(array, 0));
}

}  // namespace hixl
