// The calls that come through the C interface (hixl/include/hixl_calls.h), without the GIL.
//
// Such a call begins with no Python objects. If it is slow, fails, or must be ordered with Python's
// calls, it is *adopted*: it gets arrays and a `Work`, and the supervisor treats it like any other.
#pragma once

#include <hixl_calls.h>

#include <list>

#include "collectives/call.hpp"

struct HixlType {
  nanobind::object dtype, op, held;
  const hixl::ElementType* elements;
  size_t itemsize;
};

namespace hixl {

// A non-blocking call. The last reference may be dropped with or without the GIL.
struct ExternalCall {
  explicit ExternalCall(Core& core) : core(core) {}
  ~ExternalCall();

  Core& core;
  HixlRequest request = {};
  std::shared_ptr<Staging> staging;
  Call* call = nullptr;         // null if the call waits in Python's queue
  std::unique_ptr<Call> owned;  // until it is adopted
  nb::object adopted, work;     // the GIL guards these
  std::optional<std::list<std::shared_ptr<ExternalCall>>::iterator> position;
};

// Gives a call the Python objects that the supervisor reads. Needs the GIL.
void add_python_parts(Call& call, const HixlRequest& request, std::shared_ptr<Staging> staging);

// The non-blocking calls of one communicator that are neither adopted nor known to have succeeded.
class ExternalCalls {
 public:
  // Returns false if the call is a collective that must wait in Python's queue.
  bool add(const std::shared_ptr<ExternalCall>& external, bool is_collective);
  void remove(ExternalCall& external);
  bool has_collectives() const { return num_collectives_ != 0; }

  // Both need the GIL. The first leaves out the calls that have succeeded.
  void adopt_all();
  void adopt(ExternalCall& external);

 private:
  std::mutex mutex_;                                  // its holder never waits for anything else
  std::list<std::shared_ptr<ExternalCall>> pending_;  // oldest first
  std::atomic<int> num_collectives_ = 0;
};

}  // namespace hixl
