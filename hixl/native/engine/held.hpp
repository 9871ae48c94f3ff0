// Gates and windows as Python holds them.
#pragma once

#include "base/view.hpp"
#include "engine/transfer.hpp"
#include "trace/trace.hpp"

namespace hixl {

// Keeps alive the memory that its word lies in.
struct HeldGate : View, Gate {
  explicit HeldGate(nb::handle cell) : View(cell, PyBUF_WRITABLE), Gate(word<Word>()) {}
};

struct HeldWindow : Window {
  nb::object gate_holder, memory_holder;
  std::vector<Entry> entries = {};  // for a read and a write; without them, all go the long way
};

}  // namespace hixl
