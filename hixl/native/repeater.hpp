// Repeating a collective with no checks in Python, and on one server without a line of it.
//
// A small collective takes less time than Python needs to check its arguments. So once Python has
// checked and run a call, it is remembered here under everything those checks looked at. Anything
// new or unusual is declined, and takes the ordinary way through `Communicator._issue`.
#pragma once

#include <tuple>
#include <unordered_map>

#include "executor.hpp"
#include "memory.hpp"
#include "view.hpp"

namespace hixl {

// A program and how much of each buffer it touches, so that no call can run past an array's end.
class BoundProgram {
 public:
  using Bytes = std::span<std::byte>;

  BoundProgram(Executor& executor, Program program);

  bool run(uint64_t digest, size_t start, size_t stop, Bytes scratch, Bytes input,
           Bytes output) const;

 private:
  Executor& executor_;
  Program program_;
  std::array<size_t, kNumSpaces> reach_ = {};
};

// How far a rank has come in its group, and whose turn it is. The GIL guards it.
struct Steps {
  Steps(Entry like, std::vector<int32_t> members) : entry(like), tally(entry, std::move(members)) {}
  Steps(const Steps&) = delete;

  Entry entry;  // of the latest step
  Tally tally;
  int64_t begun = -1, done = -1;
  nb::object operation = nb::str("set-up");
  unsigned long holder = 0;  // the thread that is in a step
  bool backlogged = false;   // non-blocking calls come first

  bool is_mine() const { return holder == PyThread_get_thread_ident(); }
  void take_turn();
  void begin(nb::object name, uint16_t name_in_trace, int64_t nbytes, bool is_background);
  void end(uint8_t status);
};

class Repeater {
 public:
  using Shortcut = std::tuple<const BoundProgram*, uint64_t, size_t>;  // with digest and length

  // `as_array` views what is neither an array nor a buffer, such as a tensor.
  Repeater(nb::object group, Steps& steps, nb::type_object array_type, nb::type_object buffer_type,
           nb::callable as_array);

  // `option` is the reduction's name or the root. `call` has the method `raise_mismatch`.
  // `plan` is a Python function of input and output, which returns whether the ranks agreed. If all
  // that it does is to run a whole program, `shortcut` says which.
  void remember(nb::str operation, nb::object option, nb::handle input, nb::handle output,
                nb::object call, nb::object plan, std::optional<Shortcut> shortcut);
  // Returns false, having done nothing, unless this very call is remembered and may start now.
  bool repeat(nb::handle operation, nb::handle option, nb::handle input, nb::handle output);
  void forget() { known_.clear(); }

 private:
  struct Operand;
  struct Known {
    nb::object option, call, plan, operation, input_dtype, output_dtype;  // all kept alive
    std::optional<Shortcut> shortcut;
    uint16_t name_in_trace;
  };
  using Key = std::array<uintptr_t, 8>;
  struct Hash {
    size_t operator()(const Key& key) const;
  };

  static bool run(const Known& known, const Operand& input, const Operand& output);
  nb::object view(nb::handle value) const;
  Operand inspect(nb::object held, int flags) const;
  static std::optional<Key> key(nb::handle operation, nb::handle option, const Operand& input,
                                const Operand& output);

  nb::object group_, array_type_, buffer_type_, as_array_;
  nb::str array_name_, failure_name_;
  Steps& steps_;
  std::unordered_map<Key, Known, Hash> known_;
};

}  // namespace hixl
