// A communicator as Python holds it, and its calls: checked arguments, and the task that runs them.
//
// A call that goes well needs no Python. Whatever takes longer than a nap, or fails, is given to
// the *supervisor* (collectives/runtime/supervisor.py), which knows deadlines, lost ranks and the
// words for errors. Everything here needs the GIL, unless it says otherwise.
#pragma once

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

// A dtype, and how it is reduced, if it is.
struct ElementType {
  Elements elements;
  bool reduces;
  uint64_t digest;
  std::string dtype_name;
  nb::object kernels;  // keeps a user's alive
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

struct Core {
  Core(nb::handle self, Communicator::Options options, Steps& steps, nb::object supervisor,
       nb::object memory, nb::object map);

  // `op` is None for data that is only moved. Returns an `ElementType`.
  nb::object element_type(nb::handle dtype, nb::handle op, const ElementType*& found);
  std::vector<uint64_t> close(double linger_s, const std::vector<int>& gone);

  const nb::handle self;
  Steps& steps;
  const nb::object supervisor;
  nb::object memory, map;  // the server's segment, and the function behind `PeerMemory::Map`
  // The supervisor's: the handles of what runs in the background, and who has gone.
  const nb::dict collectives, messages, lost, left;
  Signal& signal;
  const bool has_injector;
  const Entry send_entry, recv_entry;
  std::vector<std::pair<const Name*, uint16_t>> names;  // by `CallName`, with its number in traces

  struct KnownType {
    nb::object dtype, op, type;
    const ElementType* found = nullptr;
  };
  std::array<KnownType, 8> known_types;
  size_t next_known_type = 0;

  const OwnedByProcess<Communicator> owned;
  Communicator& communicator = *owned;
};

// It can be copied or moved until it has been run or started.
class Call {
 public:
  explicit Call(Core& core) : core(core), holder_(nb::borrow(core.self)) {}
  virtual ~Call() = default;

  // One of these, once. `run` blocks, and returns the result. `start` returns false, having done
  // nothing, if the call has to wait its turn in Python; otherwise it registers `work`.
  virtual nb::object run() = 0;
  virtual bool start(nb::handle work) = 0;
  // So that it can be run again and again.
  virtual nb::object run_copy() const = 0;

  // Works on it for up to `seconds`. Returns whether it has ended, well or badly.
  bool wait(double seconds, bool eager);
  // Returns false if it has succeeded after all.
  bool cancel();
  void refuse_in_child() const;
  virtual nb::object result() = 0;
  virtual Task& task() = 0;

  Core& core;

 protected:
  // These two need the lock, and not the GIL.
  virtual void post() = 0;
  virtual void withdraw() = 0;

  bool post_and_wait(Caller& caller, size_t nbytes);
  void post_in_background(nb::handle work, nb::handle registry, size_t nbytes);
  nb::object hand_over(const char* method);  // of the supervisor
  void wait_for_slow_call();
  void end_before_destruction();

 private:
  nb::object holder_;
  bool is_posted_ = false;
  int num_hand_overs_ = 0;
};

class CollectiveCall final : public Call {
 public:
  explicit CollectiveCall(Core& core, CallName name = CallName::barrier) : Call(core), name(name) {}
  CollectiveCall(const CollectiveCall&) = default;
  CollectiveCall(CollectiveCall&&) = default;
  ~CollectiveCall() { end_before_destruction(); }

  nb::object run() override;
  // As a part of the step that this thread has begun.
  nb::object run_in_step();
  bool start(nb::handle work) override;
  nb::object run_copy() const override { return CollectiveCall(*this).run(); }
  nb::object result() override;
  Task& task() override { return step; }

  // Posts the tick of the lockstep, and waits for the server. Call it without the GIL.
  void meet();

  const CallName name;
  Step step;
  Operand source, target;
  nb::object type, op = nb::none();  // the `ElementType`, and the reduction as it was given
  nb::object returned = nb::none();  // for new rows, their model; for values, the packed one
  size_t num_elements = 0;           // the count in its signature
  uint64_t digest = 0;

 private:
  size_t prepare(const Name& step_name);
  void post() override { core.communicator.post(step); }
  void withdraw() override { core.communicator.cancel(step); }
};

class MessagesCall final : public Call {
 public:
  using Call::Call;
  MessagesCall(const MessagesCall&) = default;
  MessagesCall(MessagesCall&&) = default;
  ~MessagesCall() { end_before_destruction(); }

  void add(bool is_send, nb::handle array, int peer, int64_t tag);
  nb::object run() override;
  bool start(nb::handle work) override;
  nb::object run_copy() const override { return MessagesCall(*this).run(); }
  nb::object result() override;
  Task& task() override { return batch; }

  Batch batch;
  std::vector<std::pair<Operand, nb::object>> operands;  // by transfer, with the `ElementType`
  nb::object returned = nb::none();
  bool returns_peer = false;

 private:
  size_t prepare(bool is_background);
  void post() override;
  void withdraw() override { core.communicator.messenger().cancel(batch); }

  size_t num_unstaged_ = 0;
  bool is_unstaging_ = false;
};

}  // namespace hixl
