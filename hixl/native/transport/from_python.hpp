// Helpers for Python threads that call into a `Progress`, and for the objects that Python owns.
#pragma once

#include <memory>

#include "base/gil.hpp"
#include "base/view.hpp"
#include "transport/progress.hpp"

namespace hixl {

// Raises `hixl.UsageError`. The message is formatted as by `str.format`.
template <class... Values>
[[noreturn]] void raise_usage_error(const char* message, const Values&... values) {
  const nb::object error = nb::module_::import_("hixl.errors").attr("UsageError");
  PyErr_SetObject(error.ptr(), nb::str(message).format(values...).ptr());
  throw nb::python_error();
}

// Keeps the GIL during a short call. Releasing it is cheap, but another thread that takes the GIL
// may then keep it for 5 ms.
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

// Holds the lock of a `Progress`. It may release the GIL, so use no Python object during its
// lifetime.
struct PythonLock {
  explicit PythonLock(Progress& progress) : lock(check_not_reentered(progress), caller) {}

  static Progress& check_not_reentered(Progress& progress) {
    if (progress.is_mine())
      raise_usage_error("a kernel or a signal handler began a call inside another");
    return progress;
  }

  PythonCaller caller;
  Progress::Lock lock;
};

struct HeldTransport {
  std::shared_ptr<Transport> transport;

  Transport* operator->() const { return transport.get(); }
};

// Python holds a listener until a communicator or an engine takes it over.
struct HeldListener {
  std::shared_ptr<Listener> listener;

  Listener& operator*() const {
    require(listener != nullptr, "the listener is closed");
    return *listener;
  }
};

// Owns an object that has a progress thread. In a forked child that thread does not exist, and the
// lock may be in any state, so the child never destroys the object.
template <class T>
class OwnedByProcess {
 public:
  explicit OwnedByProcess(T* value) : value_(value) {}
  OwnedByProcess(const OwnedByProcess&) = delete;
  ~OwnedByProcess() {
    if (is_inherited()) return;
    const Unlocked unlocked;  // the progress thread may be waiting for the GIL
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
