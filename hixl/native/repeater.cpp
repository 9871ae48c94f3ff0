#include "repeater.hpp"

// Only NumPy's inline accessors are used, so its C API need not be imported.
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/ndarraytypes.h>

#include <algorithm>
#include <thread>

#include "gil.hpp"

namespace hixl {

namespace {

constexpr size_t kMaxKnown = 512;
constexpr int kReadable = NPY_ARRAY_C_CONTIGUOUS, kWritable = kReadable | NPY_ARRAY_WRITEABLE;

uintptr_t identity(nb::handle object) { return reinterpret_cast<uintptr_t>(object.ptr()); }

nb::str interned(const char* name) { return nb::steal<nb::str>(PyUnicode_InternFromString(name)); }

}  // namespace

BoundProgram::BoundProgram(Executor& executor, Program program)
    : executor_(executor), program_(std::move(program)) {
  require(program_.chunk > 0, "a chunk cannot be empty");
  const auto touch = [&](Place place, size_t count, size_t itemsize) {
    if (place.space == kScratch) return;  // sized by the window, not by the span
    reach_[place.space] = std::max(reach_[place.space], place.offset + count * itemsize);
  };
  for (const Round& round : program_.rounds) {
    for (const Offer& offer : round.offers) touch(offer.place, offer.count, offer.itemsize);
    for (const Step& step : round.steps) {
      touch(step.target, step.count, step.kernel.target_itemsize);
      for (const Source& source : step.sources) {
        if (source.rank != executor.rank()) continue;
        touch(source.place, step.count, step.kernel.source_itemsize);
      }
    }
  }
}

bool BoundProgram::run(uint64_t digest, size_t start, size_t stop, Bytes scratch, Bytes input,
                       Bytes output) const {
  const Bytes spaces[kNumSpaces] = {input, output, scratch};
  Buffers buffers;
  for (size_t space = 0; space < kNumSpaces; ++space) {
    const Bytes bytes = spaces[space];
    require(bytes.size() >= reach_[space], "an array is smaller than its plan");
    buffers[space].data = bytes.data();
    if (program_.lends) buffers[space].loan = Mapping::find(bytes.data(), bytes.size());
  }
  const Unlocked unlocked;
  return executor_.run(program_, digest, buffers, start, stop);
}

// Threads seldom compete for a communicator, so polling is enough.
void Steps::take_turn() {
  while (holder != 0) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    const Unlocked unlocked;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  holder = PyThread_get_thread_ident();
}

void Steps::begin(nb::object name, uint16_t name_in_trace, int64_t nbytes, bool is_background) {
  operation = std::move(name);
  Operation& record = entry.operation;
  record.sequence = ++begun, record.name = name_in_trace, record.nbytes = nbytes;
  record.amount = record.detail = 0, record.peer = -1, record.is_background = is_background;
  entry.begin();
}

void Steps::end(uint8_t status) {
  tally.flush();
  if (entry.operation.peer >= 0) entry.operation.peer = -1;
  entry.end(status);
}

struct Repeater::Operand {
  bool usable = false;
  nb::object array = {}, dtype = {};
  BoundProgram::Bytes bytes = {};
  npy_intp num_rows = -1;
};

size_t Repeater::Hash::operator()(const Key& key) const {
  size_t hash = 0;
  for (uintptr_t word : key) hash = hash * 31 + word;
  return hash;
}

Repeater::Repeater(nb::object group, Steps& steps, nb::type_object array_type,
                   nb::type_object buffer_type, nb::callable as_array)
    : group_(group),
      array_type_(array_type),
      buffer_type_(buffer_type),
      as_array_(as_array),
      array_name_(interned("_array")),
      failure_name_(interned("failure")),
      steps_(steps) {}

nb::object Repeater::view(nb::handle value) const {
  if (value.is_none() || value.type().is(array_type_)) return nb::borrow(value);
  if (value.type().is(buffer_type_)) {
    if (nb::object array = nb::getattr(value, array_name_); !array.is_none()) return array;
  }
  return in_python([&] { return as_array_(value); });
}

Repeater::Operand Repeater::inspect(nb::object held, int flags) const {
  if (held.is_none()) return {.usable = true, .array = held};
  auto* const array = reinterpret_cast<PyArrayObject*>(held.ptr());
  if (!held.type().is(array_type_) || !PyArray_CHKFLAGS(array, flags)) return {};
  size_t nbytes = PyArray_DESCR(array)->elsize;
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) nbytes *= PyArray_DIM(array, axis);
  return {true,
          std::move(held),
          nb::borrow(reinterpret_cast<PyObject*>(PyArray_DESCR(array))),
          {static_cast<std::byte*>(PyArray_DATA(array)), nbytes},
          PyArray_NDIM(array) > 0 ? PyArray_DIM(array, 0) : -1};
}

std::optional<Repeater::Key> Repeater::key(nb::handle operation, nb::handle option,
                                           const Operand& input, const Operand& output) {
  const bool plain_option = PyUnicode_CheckExact(option.ptr()) || PyLong_CheckExact(option.ptr());
  if (!input.usable || !output.usable || !plain_option) return {};
  return Key{identity(operation),
             static_cast<uintptr_t>(nb::hash(option)),
             identity(input.dtype),
             identity(output.dtype),
             input.bytes.size(),
             output.bytes.size(),
             static_cast<uintptr_t>(input.num_rows),
             static_cast<uintptr_t>(overlap(input.bytes, output.bytes).value_or(PTRDIFF_MIN))};
}

void Repeater::remember(nb::str operation, nb::object option, nb::handle input, nb::handle output,
                        nb::object call, nb::object plan, std::optional<Shortcut> shortcut) {
  if (!operation.equal(steps_.operation)) return;  // it was only a part of another
  const Operand source = inspect(view(input), kReadable), target = inspect(view(output), kWritable);
  if (const auto found = key(operation, option, source, target)) {
    if (known_.size() >= kMaxKnown) known_.clear();
    known_.try_emplace(*found, option, call, plan, operation, source.dtype, target.dtype, shortcut,
                       steps_.entry.operation.name);
  }
}

bool Repeater::run(const Known& known, const Operand& input, const Operand& output) {
  if (!known.shortcut) {
    return nb::cast<bool>(in_python([&] { return known.plan(input.array, output.array); }));
  }
  const auto [program, digest, length] = *known.shortcut;
  return program->run(digest, 0, length, {}, input.bytes, output.bytes);
}

bool Repeater::repeat(nb::handle operation, nb::handle option, nb::handle input,
                      nb::handle output) {
  if (known_.empty()) return false;
  // First, since viewing may run Python, and so let another thread in.
  const nb::object read = view(input), written = output.is(input) ? read : view(output);
  if (steps_.holder != 0 || steps_.backlogged || !nb::getattr(group_, failure_name_).is_none())
    return false;
  const Operand source = inspect(read, kReadable), target = inspect(written, kWritable);
  const auto found = key(operation, option, source, target);
  const auto entry = found ? known_.find(*found) : known_.end();
  if (entry == known_.end() || !entry->second.option.equal(option)) return false;

  // The turn keeps the entry alive too: only its holder remembers or forgets.
  struct Turn {
    unsigned long& holder;
    ~Turn() { holder = 0; }
  } turn = {steps_.holder = PyThread_get_thread_ident()};
  const Known& known = entry->second;
  steps_.begin(known.operation, known.name_in_trace,
               std::max(source.bytes.size(), target.bytes.size()), false);
  try {
    if (!run(known, source, target)) {
      in_python([&] { return known.call.attr("raise_mismatch")(); });
    }
  } catch (const nb::python_error& error) {
    in_python([&] { return group_.attr("end_step_with")(error.value()); });
    throw;
  }
  steps_.end(kSucceeded);
  ++steps_.done;
  return true;
}

}  // namespace hixl
