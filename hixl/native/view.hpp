// The bytes of a contiguous Python object, held in place for as long as the view lives.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <optional>
#include <span>
#include <utility>

namespace hixl {

namespace nb = nanobind;

class View {
 public:
  // None has no bytes.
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

  // The bytes as a structure of atomic words.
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

// How many bytes after `b` does `a` begin, if the two share any?
inline std::optional<ptrdiff_t> overlap(std::span<std::byte> a, std::span<std::byte> b) {
  if (a.data() >= b.data() + b.size() || b.data() >= a.data() + a.size()) return {};
  return a.data() - b.data();
}

inline void require(bool condition, const char* what) {
  if (!condition) throw nb::value_error(what);
}

}  // namespace hixl
