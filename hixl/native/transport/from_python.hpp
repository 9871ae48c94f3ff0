// Entering a `Progress` from a Python thread.
#pragma once

#include <memory>

#include "base/gil.hpp"
#include "base/view.hpp"
#include "transport/progress.hpp"

namespace hixl {

constexpr double kCheckIntervalS = std::chrono::duration<double>(kCheckInterval).count();

// Raises `hixl.UsageError`. The message is formatted as by `str.format`.
template <class... Values>
[[noreturn]] void refuse(const char* message, const Values&... values) {
  const nb::object error = nb::module_::import_("hixl.errors").attr("UsageError");
  PyErr_SetObject(error.ptr(), nb::str(message).format(values...).ptr());
  throw nb::python_error();
}

// Keeps the GIL through a short call. Letting go costs little by itself, but another thread that
// takes the GIL may then keep it for 5 ms.
class PythonCaller final : public Caller {
 public:
  PythonCaller() = default;
  PythonCaller(const PythonCaller&) = delete;
  ~PythonCaller() {
    if (state_) in_python([&] { PyEval_RestoreThread(state_); });
  }

  void will_block() override {
    if (!state_) state_ = PyEval_SaveThread();
  }

 private:
  PyThreadState* state_ = nullptr;
};

// Holds the lock, and perhaps not the GIL: touch no Python object while this lives.
struct Entered {
  explicit Entered(Progress& progress) : lock(unless_inside(progress), caller) {}

  static Progress& unless_inside(Progress& progress) {
    if (progress.is_mine()) refuse("a kernel or a signal handler began a call inside another");
    return progress;
  }

  PythonCaller caller;
  Progress::Lock lock;
};

struct HeldTransport {
  std::shared_ptr<Transport> transport;

  Transport* operator->() const { return transport.get(); }
};

// Python holds it from the listening until a communicator or an engine takes it over.
struct HeldListener {
  std::shared_ptr<Listener> listener;

  Listener& operator*() const {
    require(listener != nullptr, "the listener is closed");
    return *listener;
  }
};

// Owns what has a progress thread. A forked child has no such thread to stop, and finds the lock
// in any state, so there it is never destroyed.
template <class T>
class OwnedByProcess {
 public:
  explicit OwnedByProcess(T* value) : value_(value) {}
  OwnedByProcess(const OwnedByProcess&) = delete;
  ~OwnedByProcess() {
    if (is_inherited()) return;
    const Unlocked unlocked;  // the thread may be waiting for the GIL
    delete value_;
  }

  bool is_inherited() const { return getpid() != pid_; }
  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  T* const value_;
  const pid_t pid_ = getpid();
};

}  // namespace hixl
