// The bytes of a contiguous Python object. They cannot move or be freed while the view exists.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <span>
#include <utility>

namespace hixl {

namespace nb = nanobind;

class View {
 public:
  // None gives an empty view.
  explicit View(nb::handle object, int flags = PyBUF_SIMPLE) {
    if (!object.is_none() && PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) {
      throw nb::python_error();
    }
  }
  View(View&& other) : view_(std::exchange(other.view_, {})) {}
  ~View() { PyBuffer_Release(&view_); }

  std::byte* data() const { return static_cast<std::byte*>(view_.buf); }
  size_t nbytes() const { return view_.len; }
  std::span<std::byte> bytes() const { return {data(), nbytes()}; }

  // Interprets the bytes as an atomic word, or as a structure of atomic words.
  template <class T>
  T& word() const {
    if (nbytes() < sizeof(T) || reinterpret_cast<uintptr_t>(data()) % alignof(T) != 0) {
      throw nb::value_error("the cell is too small, or is not aligned");
    }
    return *reinterpret_cast<T*>(data());
  }

 private:
  Py_buffer view_ = {};
};

// Binds an atomic field as an ordinary Python attribute.
template <auto kField, class Class>
void bind_atomic(nb::class_<Class>& bound, const char* name) {
  using Value = decltype((std::declval<Class>().*kField).load());
  bound.def_prop_rw(
      name, [](Class& self) { return (self.*kField).load(); },
      [](Class& self, Value value) { self.*kField = value; });
}

inline void require(bool condition, const char* what) {
  if (!condition) throw nb::value_error(what);
}

}  // namespace hixl
