// Gates and windows that Python owns. They keep alive the Python objects that they point into.
#pragma once

#include "base/view.hpp"
#include "engine/transfer.hpp"
#include "trace/trace.hpp"

namespace hixl {

// Keeps alive the memory that holds the gate's word.
struct HeldGate : View, Gate {
  explicit HeldGate(nb::handle cell) : View(cell, PyBUF_WRITABLE), Gate(word<Word>()) {}
};

struct HeldWindow : Window {
  nb::object gate_holder, memory_holder;
  // The trace entries for a read and for a write. If there are none, `copy_one` declines the copy.
  std::vector<Entry> entries = {};
};

}  // namespace hixl
