// Releases and takes the GIL from any thread, also while the interpreter shuts down.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

namespace hixl {

// Runs `body`, which takes the GIL or runs Python code. At shutdown, Python before 3.14 ends a
// daemon thread that wants the GIL by unwinding its stack, and a `noexcept` frame on that stack
// aborts the process. Such a thread sleeps here forever instead, as it does in later versions.
template <class Body>
auto in_python(Body body) {
  try {
    return body();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// Releases the GIL for the lifetime of this object.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() {
    in_python([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* const state_;
};

// Holds the GIL for the lifetime of this object, whether or not the thread held it before.
class WithGil {
 public:
  WithGil() = default;
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  const PyGILState_STATE state_ = in_python(PyGILState_Ensure);
};

// A Python callable that may be called under `Unlocked`.
template <class Result>
struct Callback {
  nanobind::callable function;

  template <class... Arguments>
  Result operator()(Arguments... arguments) const {
    const WithGil gil;
    [[maybe_unused]] const auto result = in_python([&] { return function(arguments...); });
    if constexpr (!std::is_void_v<Result>) return nanobind::cast<Result>(result);
  }
};

}  // namespace hixl
