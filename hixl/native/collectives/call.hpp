// The communicator that Python holds (`Core`), and its calls. A `Call` has the checked arguments
// and the task that runs them.
//
// A call that succeeds quickly runs no Python code. A call that fails, or takes longer than one
// check interval, goes to the *supervisor* (collectives/runtime/supervisor.py), which handles
// deadlines and lost ranks, and writes the error messages. Everything here needs the GIL, unless
// its comment says otherwise.
#pragma once

#include "collectives/callbacks.hpp"
#include "collectives/communicator.hpp"
#include "collectives/operand.hpp"
#include "transport/from_python.hpp"

namespace hixl {

constexpr uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
  return hash ^ hash >> 32;
}

const Name& intern(const std::string& text);

// A dtype, with its reduction kernels if the call reduces.
struct ElementType {
  Elements elements;
  bool reduces;
  uint64_t digest;
  std::string dtype_name;
  nb::object kernels;  // keeps a user-defined kernel alive
};

// clang-format off
enum class CallName {
  barrier, all_reduce, reduce, broadcast, all_gather, gather, scatter, reduce_scatter, all_to_all,
  all_gather_v, reduce_scatter_v, all_to_all_v, broadcast_value, gather_values, all_gather_values,
};
inline constexpr std::array kCallNames = {
  "barrier", "all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter",
  "reduce_scatter", "all_to_all", "all_gather_v", "reduce_scatter_v", "all_to_all_v",
  "broadcast_value", "gather_values", "all_gather_values",
};
// clang-format on

class ExternalCalls;

struct Core {
  Core(nb::handle self, Communicator::Options options, Steps& steps, nb::object supervisor,
       nb::object memory, nb::object map);
  ~Core();

  // Returns the Python object of the `ElementType`, and sets `found` to point into it. `op` is None
  // for data that is not reduced.
  nb::object element_type(nb::handle dtype, nb::handle op, const ElementType*& found);
  std::vector<uint64_t> close(double linger_s, const std::vector<int>& gone);

  // These need no GIL. Without the supervisor, a collective can *start* in the background, or even
  // *run* as a blocking call.
  bool can_start_collective() const;
  bool can_run_collective() const;
  bool must_check_messages() const;
  // In a forked child the group is always marked as failed. Testing that first avoids a system
  // call.
  bool is_inherited() const { return steps.has_failed && owned.is_inherited(); }

  const nb::handle self;
  Steps& steps;
  const nb::object supervisor;
  nb::object memory, map;  // the server's segment, and the function behind `PeerMemory::Map`
  // The supervisor's dictionaries: the background operations, and the ranks that are lost or have
  // left.
  const nb::dict collectives, messages, lost, left;
  Signal& signal;
  const bool has_injector;
  const Entry send_entry, recv_entry, wait_entry;
  // By `CallName`: the name and its trace code.
  std::vector<std::pair<const Name*, uint16_t>> names;

  struct KnownType {
    nb::object dtype, op, type;
    const ElementType* found = nullptr;
  };
  std::array<KnownType, 8> known_types;
  size_t next_known_type = 0;

  const OwnedByProcess<Communicator> owned;
  Communicator& communicator = *owned;
  const OwnedByProcess<OrderedCallbacks> callbacks;
  const OwnedByProcess<ExternalCalls> external;
  std::atomic<bool> is_closed = false;
};

// One call of an operation. It can be copied or moved until it has been run or started.
class Call {
 public:
  // A call that is made `kWithoutPython` has no Python objects, so it needs no GIL until it is
  // given some. See external.hpp.
  enum Origin { kFromPython, kWithoutPython };

  Call(Core& core, Origin origin) : core(core) {
    if (origin == kFromPython) hold_core();
  }
  virtual ~Call() = default;

  void hold_core() { holder_ = nb::borrow(core.self); }
  bool holds_core() const { return holder_.is_valid(); }

  // Call one of these two, once. `run` blocks, and returns the result. `start` registers `work` and
  // starts the call in the background. If the call must first wait in Python's queue, `start` does
  // nothing and returns false.
  virtual nb::object run() = 0;
  virtual bool start(nb::handle work) = 0;
  // Like `start`, for a caller that has checked that the call can start. It needs no GIL.
  virtual void start_without_handle(Caller& caller) = 0;
  bool is_posted() const { return is_posted_; }
  // Runs a copy, so that this call can be repeated.
  virtual nb::object run_copy() const = 0;

  // Makes progress for up to `seconds`. Returns whether the call has succeeded or failed.
  bool wait(double seconds, bool eager);
  bool wait(Caller& caller, double seconds, bool eager);  // needs no GIL
  // Returns false if the call has already succeeded.
  bool cancel();
  void refuse_in_child() const;
  virtual nb::object result() = 0;
  virtual Task& task() = 0;

  Core& core;

 protected:
  // These two need the lock of the `Progress`, but not the GIL.
  virtual void post() = 0;
  virtual void withdraw() = 0;

  bool post_and_wait(Caller& caller, size_t nbytes);
  void post_in_background(Caller& caller, size_t nbytes);
  void register_and_start(nb::handle work, nb::handle registry);
  nb::object call_supervisor(const char* method);
  void wait_for_slow_call();
  void end_before_destruction();

 private:
  nb::object holder_;
  bool is_posted_ = false;
  int num_supervisor_calls_ = 0;
};

class CollectiveCall final : public Call {
 public:
  explicit CollectiveCall(Core& core, CallName name = CallName::barrier, int root = 0,
                          Origin origin = kFromPython);
  CollectiveCall(const CollectiveCall&) = default;
  CollectiveCall(CollectiveCall&&) = default;
  ~CollectiveCall() { end_before_destruction(); }

  // These two add to the digest, and need no GIL. The first returns how many of the executor's
  // elements make one element. The executor treats data that is not reduced as bytes.
  size_t set_type(const ElementType& type, size_t itemsize, size_t count);
  // Sets the number of rows for each rank, where all ranks know these counts.
  void set_counts(std::vector<size_t> counts, size_t row_length, size_t scale);

  nb::object run() override;
  // The two halves of `run`, for a thread that holds the turn. The first needs no GIL, and returns
  // whether the call has succeeded within one check interval.
  bool begin_step(Caller& caller);
  void end_slow_step();
  // Runs the call as a part of the step that this thread has begun.
  nb::object run_in_step();
  bool start(nb::handle work) override;
  void start_without_handle(Caller& caller) override;
  nb::object run_copy() const override { return CollectiveCall(*this).run(); }
  nb::object result() override;
  Task& task() override { return step; }

  // Posts the lockstep's current tick, and waits until all local peers have posted it. Call this
  // without the GIL.
  void local_barrier();

  const CallName name;
  Step step;
  Operand source, target;
  nb::object type, op;  // the `ElementType`, and the reduction as it was given
  // What the call returns. If the result is allocated later, this is the input, whose kind (array
  // or tensor) the result copies. In a call that moves Python values, it is the packed value.
  nb::object returned;
  size_t num_elements = 0;  // the element count that all ranks must agree on
  uint64_t digest = 0;

 private:
  void stage();
  size_t prepare(const Name& step_name);
  void post() override { core.communicator.post(step); }
  void withdraw() override { core.communicator.cancel(step); }
};

class MessagesCall final : public Call {
 public:
  explicit MessagesCall(Core& core, Origin origin = kFromPython) : Call(core, origin) {
    if (origin == kFromPython) returned = nb::none();
  }
  MessagesCall(const MessagesCall&) = default;
  MessagesCall(MessagesCall&&) = default;
  ~MessagesCall() { end_before_destruction(); }

  void add(bool is_send, nb::handle array, int peer, int64_t tag);
  // The part of `add` that needs no GIL. It leaves the transfer's data unset.
  Transfer& add_transfer(bool is_send, int peer, int64_t tag, const ElementType& type, size_t count,
                         size_t itemsize);
  nb::object run() override;
  bool start(nb::handle work) override;
  void start_without_handle(Caller& caller) override;
  nb::object run_copy() const override { return MessagesCall(*this).run(); }
  nb::object result() override;
  Task& task() override { return batch; }

  Batch batch;
  std::vector<std::pair<Operand, nb::object>> operands;  // by transfer, with the `ElementType`
  std::shared_ptr<Staging> staging;                      // may be null
  nb::object returned;
  bool returns_peer = false;

 private:
  void prepare(bool is_background);
  size_t nbytes() const;
  void post() override;
  void withdraw() override { core.communicator.messenger().cancel(batch); }

  size_t num_unstaged_ = 0;
  bool is_unstaging_ = false;
};

}  // namespace hixl
