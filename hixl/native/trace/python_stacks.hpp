// Reads the Python stacks of this process's threads, without the GIL and without stopping them.
//
// A thread may free its frames while they are read. So no pointer is followed directly: the kernel
// copies the memory (`process_vm_readv`), and a bad address only ends the stack early.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace hixl {

struct Frame {
  int32_t function, file;  // indices of symbols
  int32_t line;

  auto operator<=>(const Frame&) const = default;
};

// The distinct frames and their names, in shared memory. Both lists only grow, and an item is
// written before its count is increased.
struct FrameTable {
  struct Counts {
    std::atomic<int64_t> frames, characters;
  };

  Counts& counts;
  std::span<Frame> frames;
  std::span<char32_t> symbols;  // each ends with a zero
};

struct PythonThread {
  int32_t id;       // as Linux numbers it
  uintptr_t state;  // the address of its `PyThreadState`
};

class PythonStacks {
 public:
  explicit PythonStacks(FrameTable table) : table_(table) {}

  static PythonThread this_thread();  // needs the GIL

  std::vector<PythonThread> threads();

  // Writes the innermost frames first, each as its index in the table plus 1. Writes nothing if the
  // thread has ended. A frame that is new when the table is full ends the stack.
  void read(PythonThread thread, std::span<uint16_t> stack);

 private:
  static constexpr size_t kPageBytes = 4096;

  struct Page {
    uintptr_t address = 0;
    std::array<std::byte, kPageBytes> bytes;
  };

  void forget_pages();
  bool copy(const void* source, void* target, size_t nbytes);
  template <class T>
  std::optional<T> load(const void* source);

  uint16_t add_frame(const void* code, const void* instruction);
  std::optional<int32_t> add_symbol(const void* string);

  FrameTable table_;
  std::array<Page, 8> pages_;  // a stack's frames lie together, so a few copies read all of them
  // By the addresses of the code, the instruction and the globals. The last tells a module's code
  // from that of an earlier module, which was freed after its import.
  std::map<std::array<const void*, 3>, uint16_t> by_address_;
  std::map<Frame, uint16_t> frame_numbers_;
  std::map<std::u32string, int32_t> symbol_numbers_;
};

}  // namespace hixl
