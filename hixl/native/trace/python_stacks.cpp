// This is the only file that depends on the interpreter's internal structures.
#include "trace/python_stacks.hpp"

#define Py_BUILD_CORE
#include <Python.h>
#if PY_VERSION_HEX < 0x030E0000
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe_structs.h>
#endif
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace hixl {
namespace {

// These also end the walk through a list that has changed meanwhile, and now has a cycle.
constexpr size_t kMaxThreads = 256, kMaxFrames = 256;
constexpr size_t kMaxSymbolLength = 500, kMaxLineTableBytes = 1 << 20, kMaxAddresses = 1 << 16;

// Returns the addresses of the frame's code, its current instruction and its globals.
std::array<const void*, 3> addresses_of(const _PyInterpreterFrame& frame) {
#if PY_VERSION_HEX < 0x030D0000
  return {frame.f_code, frame.prev_instr, frame.f_globals};
#elif PY_VERSION_HEX < 0x030E0000
  return {frame.f_executable, frame.instr_ptr, frame.f_globals};
#else
  constexpr uintptr_t kTagBits = 3;
  const auto* const code = reinterpret_cast<const void*>(frame.f_executable.bits & ~kTagBits);
  return {code, frame.instr_ptr, frame.f_globals};
#endif
}

// Decodes `co_linetable`, as CPython's InternalDocs/code_objects.md describes it. Only the first
// byte of an entry has the top bit set. It holds the entry's form, and its number of instructions.
int32_t line_of(std::span<const uint8_t> table, int64_t line, int64_t instruction) {
  for (size_t at = 0; at < table.size() && instruction >= 0; ++at) {
    if (table[at] < 128) continue;
    const int form = table[at] >> 3 & 15;
    instruction -= (table[at] & 7) + 1;
    if (form >= 10 && form <= 12) line += form - 10;
    if (form != 13 && form != 14) continue;
    int64_t number = 0;  // in groups of 6 bits, with the sign in the lowest bit
    for (int shift = 0; shift < 36 && ++at < table.size(); shift += 6) {
      number |= int64_t(table[at] & 63) << shift;
      if (!(table[at] & 64)) break;
    }
    line += number & 1 ? -(number >> 1) : number >> 1;
  }
  return int32_t(line);
}

const std::byte* after(const void* address, size_t nbytes) {
  return reinterpret_cast<const std::byte*>(reinterpret_cast<uintptr_t>(address) + nbytes);
}

}  // namespace

void PythonStacks::forget_pages() {
  for (Page& page : pages_) page.address = 0;
}

bool PythonStacks::copy(const void* source, void* target, size_t nbytes) {
  for (size_t done = 0; done < nbytes;) {
    const uintptr_t at = reinterpret_cast<uintptr_t>(source) + done, offset = at % kPageBytes;
    if (at < kPageBytes) return false;
    Page& page = pages_[at / kPageBytes % pages_.size()];
    if (page.address != at - offset) {
      const iovec here = {page.bytes.data(), kPageBytes};
      const iovec there = {reinterpret_cast<void*>(at - offset), kPageBytes};
      page.address = 0;
      if (process_vm_readv(getpid(), &here, 1, &there, 1, 0) != kPageBytes) return false;
      page.address = at - offset;
    }
    const size_t part = std::min(nbytes - done, kPageBytes - offset);
    memcpy(static_cast<std::byte*>(target) + done, &page.bytes[offset], part);
    done += part;
  }
  return true;
}

template <class T>
std::optional<T> PythonStacks::load(const void* source) {
  T value;
  return copy(source, &value, sizeof value) ? std::optional(value) : std::nullopt;
}

PythonThread PythonStacks::this_thread() {
  return {int32_t(PyThread_get_thread_native_id()),
          reinterpret_cast<uintptr_t>(PyThreadState_Get())};
}

std::vector<PythonThread> PythonStacks::threads() {
  forget_pages();
  std::vector<PythonThread> found;
  // The main interpreter is static data, so these two calls are safe even after it has shut down.
  PyInterpreterState* const interpreter = PyInterpreterState_Main();
  const PyThreadState* next = interpreter ? PyInterpreterState_ThreadHead(interpreter) : nullptr;
  while (found.size() < kMaxThreads) {
    const auto state = load<PyThreadState>(next);
    if (!state || state->interp != interpreter) break;
    found.push_back({int32_t(state->native_thread_id), reinterpret_cast<uintptr_t>(next)});
    next = state->next;
  }
  return found;
}

void PythonStacks::read(PythonThread thread, std::span<uint16_t> stack) {
  forget_pages();
  if (by_address_.size() > kMaxAddresses) by_address_.clear();
  const auto state = load<PyThreadState>(reinterpret_cast<const void*>(thread.state));
  if (!state || state->native_thread_id != unsigned(thread.id)) return;
#if PY_VERSION_HEX < 0x030D0000
  const void* next = load<_PyCFrame>(state->cframe).value_or(_PyCFrame{}).current_frame;
#else
  const void* next = state->current_frame;
#endif
  for (size_t seen = 0, depth = 0; seen < kMaxFrames && depth < stack.size(); ++seen) {
    const auto frame = load<_PyInterpreterFrame>(next);
    if (!frame) return;
    next = frame->previous;
    if (frame->owner > FRAME_OWNED_BY_FRAME_OBJECT) continue;  // it only marks a call from C
    const auto addresses = addresses_of(*frame);
    uint16_t& number = by_address_[addresses];
    if (!number && !(number = add_frame(addresses[0], addresses[1]))) return;
    stack[depth++] = number;
  }
}

// Returns 0 if the memory no longer holds a code object, or if the table is full.
uint16_t PythonStacks::add_frame(const void* code_address, const void* instruction) {
  const auto code = load<PyCodeObject>(code_address);
  if (!code || code->ob_base.ob_base.ob_type != &PyCode_Type) return 0;
  const auto bytes = load<PyVarObject>(code->co_linetable);
  if (!bytes || bytes->ob_base.ob_type != &PyBytes_Type) return 0;
  std::vector<uint8_t> lines(std::min<size_t>(bytes->ob_size, kMaxLineTableBytes));
  const auto* const first = after(code->co_linetable, offsetof(PyBytesObject, ob_sval));
  const auto function = add_symbol(code->co_qualname), file = add_symbol(code->co_filename);
  if (!function || !file || !copy(first, lines.data(), lines.size())) return 0;

  const auto* const start = after(code_address, offsetof(PyCodeObject, co_code_adaptive));
  const int64_t index = (after(instruction, 0) - start) / 2;
  const Frame frame = {*function, *file, line_of(lines, code->co_firstlineno, index)};
  if (const auto known = frame_numbers_.find(frame); known != frame_numbers_.end()) {
    return known->second;
  }
  const size_t count = frame_numbers_.size();
  if (count == table_.frames.size()) return 0;
  table_.frames[count] = frame;
  table_.counts.frames.store(count + 1, std::memory_order_release);
  return frame_numbers_[frame] = count + 1;
}

std::optional<int32_t> PythonStacks::add_symbol(const void* address) {
  const auto string = load<PyASCIIObject>(address);
  if (!string || string->ob_base.ob_type != &PyUnicode_Type || !string->state.compact) return {};
  const size_t width = std::min<size_t>(string->state.kind, sizeof(char32_t));
  const size_t header = string->state.ascii ? sizeof *string : sizeof(PyCompactUnicodeObject);
  std::u32string text(std::min<size_t>(string->length, kMaxSymbolLength), 0);
  const size_t skipped = string->length - text.size();  // the end of a path matters most
  for (size_t at = 0; at < text.size(); ++at) {
    if (!copy(after(address, header + (skipped + at) * width), &text[at], width)) return {};
  }
  std::erase(text, 0);
  if (const auto known = symbol_numbers_.find(text); known != symbol_numbers_.end()) {
    return known->second;
  }
  const size_t used = table_.counts.characters.load(std::memory_order_relaxed);
  if (used + text.size() >= table_.symbols.size()) return {};
  std::ranges::copy(text, &table_.symbols[used]);
  table_.counts.characters.store(used + text.size() + 1, std::memory_order_release);
  return symbol_numbers_.emplace(text, symbol_numbers_.size()).first->second;
}

}  // namespace hixl
