// Leaving and entering Python from any thread, also while the interpreter shuts down.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

namespace hixl {

// Runs `body`, which takes the GIL or runs Python code. At shutdown, Python before 3.14 ends a
// daemon thread that wants the GIL by unwinding its stack, and a `noexcept` frame on the way
// aborts the process. Such a thread sleeps here instead, as it would in later versions.
template <class Body>
auto in_python(Body body) {
  try {
    return body();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// Other threads run Python for as long as this lives.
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

// This thread may run Python for as long as this lives, whether or not it could before.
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
