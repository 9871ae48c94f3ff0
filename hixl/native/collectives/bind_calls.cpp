// The operations of a communicator. Each checks its arguments and makes a `Call`.
//
// The checks are in C++ because in Python they would take longer than a small collective does. They
// raise `UsageError` before any data moves. The last argument of each operation, `issue`, is None
// to run the call at once, or a function that receives the `Call`. `collectives/api/operations.py`
// documents the operations.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "collectives/call.hpp"

namespace hixl {
namespace {

using nb::handle;

int64_t as_integer(const char* name, handle value) {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid())
    PyErr_Clear(), raise_usage_error("{} must be an integer, not {!r}", name, value);
  int overflow;
  const int64_t number = PyLong_AsLongLongAndOverflow(index.ptr(), &overflow);
  if (overflow) raise_usage_error("{} {} does not fit in 64 bits", name, index);
  return number;
}

int as_rank(Core& core, const char* name, handle value) {
  const int64_t rank = as_integer(name, value), size = core.communicator.topology.size;
  if (rank < 0 || rank >= size)
    raise_usage_error("{} is {}, but the ranks are 0 to {}", name, rank, size - 1);
  return rank;
}

std::vector<size_t> as_counts(Core& core, handle given, size_t num_rows) {
  const int size = core.communicator.topology.size;
  if (PyObject_Length(given.ptr()) != size) {
    PyErr_Clear(), raise_usage_error("counts must have one entry for each of the {} ranks", size);
  }
  std::vector<int64_t> counts;
  if (const auto row = as_int64_row(given)) {
    counts.assign(row->begin(), row->end());
  } else {
    for (handle count : given) counts.push_back(as_integer("a count", count));
    require(std::ssize(counts) == size,
            "counts yields a different number of entries than len(counts)");
  }
  int64_t sum = 0;
  for (int64_t count : counts) {
    if (count < 0) raise_usage_error("counts cannot be negative: {}", counts);
    if (__builtin_add_overflow(sum, count, &sum))
      raise_usage_error("counts add up to more than 64 bits hold");
  }
  if (size_t(sum) != num_rows)
    raise_usage_error("counts add up to {}, but the array has {} rows", sum, num_rows);
  return {counts.begin(), counts.end()};
}

size_t product(Shape shape) {
  size_t count = 1;
  for (intptr_t length : shape) count *= length;
  return count;
}

Operand as_rows(handle value) {
  Operand rows = Operand::readable(value);
  if (rows.shape().empty())
    raise_usage_error("an uneven operation counts rows, so the array needs at least one axis");
  return rows;
}

// The shape of one rank's share of the first axis. If the array has exactly one row per rank and
// more than one axis, the first axis is dropped, which is the inverse of stacking.
std::vector<intptr_t> piece_shape(Core& core, const Operand& whole) {
  const Shape shape = whole.shape();
  const int size = core.communicator.topology.size;
  if (shape.empty() || shape[0] % size != 0) {
    raise_usage_error("an array of shape {} does not split by rows among {} ranks",
                      whole.array().attr("shape"), size);
  }
  const bool drops_axis = shape[0] == size && shape.size() > 1;
  std::vector<intptr_t> piece(shape.begin() + drops_axis, shape.end());
  if (!drops_axis) piece[0] /= size;
  return piece;
}

// `out` may have any shape, but must have the input's dtype and hold `count` elements.
void use_output(CollectiveCall& call, handle out, const Operand& input,
                std::optional<size_t> count) {
  call.target = Operand::writable(out);
  call.returned = nb::borrow(out);
  if (!call.target.has_dtype_of(input)) {
    raise_usage_error("out has dtype {}, but the input has {}", call.target.dtype(), input.dtype());
  }
  if (count && call.target.size() != *count) {
    raise_usage_error("out has {} elements, but the result has {}", call.target.size(), *count);
  }
}

// Uses `out` if it is given. Otherwise allocates an array or a tensor of the same kind as `model`.
// `input` is the NumPy view of `model`.
void set_output(CollectiveCall& call, handle out, handle model, const Operand& input, Shape shape) {
  if (!out.is_none()) return use_output(call, out, input, product(shape));
  call.target = Operand::make(input.dtype(), shape);
  call.returned = call.target.like(model);
}

void set_output_in_place(CollectiveCall& call, handle out, handle array) {
  if (!out.is_none() && !out.is(array))
    return use_output(call, out, call.source, call.source.size());
  call.target = Operand::writable(call.source.array());
  call.returned = nb::borrow(array);
}

void set_stacked_output(CollectiveCall& call, handle out, handle array) {
  const int size = call.core.communicator.topology.size;
  if (!out.is_none()) return use_output(call, out, call.source, call.source.size() * size);
  std::vector<intptr_t> shape = {size};
  shape.insert(shape.end(), call.source.shape().begin(), call.source.shape().end());
  set_output(call, out, array, call.source, shape);
}

size_t set_type(CollectiveCall& call, const Operand& operand, size_t count, handle op = {}) {
  if (op.is_valid() && op.is_none()) raise_usage_error("op must be a name or a kernel, not None");
  if (op.is_valid()) call.op = nb::borrow(op);
  const ElementType* type;
  call.type = call.core.element_type(operand.dtype(), call.op, type);
  return call.set_type(*type, operand.itemsize(), count);
}

void set_counts(CollectiveCall& call, std::vector<size_t> counts, size_t scale) {
  call.set_counts(std::move(counts), product(call.source.shape().subspan(1)), scale);
}

void set_rows(CollectiveCall& call, handle array, handle out) {
  const Shape shape = call.source.shape();
  set_type(call, call.source, 0);
  for (intptr_t length : shape.subspan(1)) call.digest = mix(call.digest, length);
  call.step.form = Collective::kRows, call.step.num_rows = shape[0];
  call.step.row_bytes = product(shape.subspan(1)) * call.source.itemsize();
  call.step.has_output = !out.is_none();
  call.returned = nb::borrow(array);
  if (call.step.has_output) use_output(call, out, call.source, std::nullopt);
}

void set_expected_rows(CollectiveCall& call, handle expected) {
  if (expected.is_none()) return;
  require(call.target && !call.target.shape().empty(), "expected counts need an output with rows");
  call.step.expected_rows = as_counts(call.core, expected, call.target.shape()[0]);
}

void set_value(CollectiveCall& call, Collective::Form form, nb::bytes packed) {
  call.step.form = form, call.step.row_bytes = 1, call.step.num_rows = packed.size();
  call.step.request.input = {static_cast<std::byte*>(const_cast<void*>(packed.data())),
                             packed.size()};
  call.returned = packed;
}

// Runs the call, or passes it to `issue`. This cannot use `nb::cast`, which may return the Python
// object of an earlier call that had the same stack address.
template <class Kind>
nb::object finish(Kind& call, handle issue) {
  if (issue.is_none()) return call.run();
  const nb::object held = nb::inst_alloc(nb::type<Kind>());
  new (nb::inst_ptr<Kind>(held)) Kind(std::move(call));
  nb::inst_mark_ready(held);
  return in_python([&] { return issue(held); });
}

bool is_me(Core& core, int rank) { return core.communicator.topology.rank == rank; }

nb::object barrier(Core& core, handle issue) {
  CollectiveCall call(core, CallName::barrier);
  return finish(call, issue);
}

nb::object all_reduce(Core& core, handle array, handle op, handle out, handle issue) {
  CollectiveCall call(core, CallName::all_reduce);
  call.source = Operand::readable(array);
  set_output_in_place(call, out, array);
  set_type(call, call.source, call.source.size(), op);
  return finish(call, issue);
}

nb::object reduce(Core& core, handle array, handle op, handle root, handle out, handle issue) {
  CollectiveCall call(core, CallName::reduce, as_rank(core, "root", root));
  call.source = Operand::readable(array);
  set_type(call, call.source, call.source.size(), op);
  if (is_me(core, call.step.request.root)) set_output_in_place(call, out, array);
  return finish(call, issue);
}

nb::object broadcast(Core& core, handle array, handle root, handle issue) {
  CollectiveCall call(core, CallName::broadcast, as_rank(core, "root", root));
  const Operand& operand = is_me(core, call.step.request.root)
                               ? call.source = Operand::readable(array)
                               : call.target = Operand::writable(array);
  set_type(call, operand, operand.size());
  call.returned = nb::borrow(array);
  return finish(call, issue);
}

nb::object all_gather(Core& core, handle array, handle out, handle issue) {
  CollectiveCall call(core, CallName::all_gather);
  call.source = Operand::readable(array);
  set_type(call, call.source, call.source.size());
  set_stacked_output(call, out, array);
  return finish(call, issue);
}

nb::object gather(Core& core, handle array, handle root, handle out, handle issue) {
  CollectiveCall call(core, CallName::gather, as_rank(core, "root", root));
  call.source = Operand::readable(array);
  set_type(call, call.source, call.source.size());
  if (is_me(core, call.step.request.root)) set_stacked_output(call, out, array);
  return finish(call, issue);
}

nb::object scatter(Core& core, handle array, handle root, handle out, handle issue) {
  CollectiveCall call(core, CallName::scatter, as_rank(core, "root", root));
  const bool is_root = is_me(core, call.step.request.root);
  if (!is_root && !out.is_none()) {
    call.target = Operand::writable(out), call.returned = nb::borrow(out);
  } else if (array.is_none()) {
    raise_usage_error("scatter needs the array on the root, and out= on the other ranks");
  } else {
    const Operand whole = Operand::readable(array);
    set_output(call, out, array, whole, piece_shape(core, whole));
    if (is_root) call.source = whole;
  }
  set_type(call, call.target, call.target.size());
  return finish(call, issue);
}

nb::object reduce_scatter(Core& core, handle array, handle op, handle out, handle issue) {
  CollectiveCall call(core, CallName::reduce_scatter);
  call.source = Operand::readable(array);
  set_type(call, call.source, call.source.size() / core.communicator.topology.size, op);
  set_output(call, out, array, call.source, piece_shape(core, call.source));
  return finish(call, issue);
}

nb::object all_to_all(Core& core, handle array, handle out, handle issue) {
  CollectiveCall call(core, CallName::all_to_all);
  call.source = Operand::readable(array);
  set_type(call, call.source, product(piece_shape(core, call.source)));
  set_output(call, out, array, call.source, call.source.shape());
  return finish(call, issue);
}

// Both `counts` and `expected` give the number of rows on each rank, and are optional. `counts`
// saves one round, but all ranks must give it. `expected` is only checked.
nb::object all_gather_v(Core& core, handle array, handle counts, handle expected, handle out,
                        handle issue) {
  CollectiveCall call(core, CallName::all_gather_v);
  call.source = as_rows(array);
  if (counts.is_none()) {
    set_rows(call, array, out), set_expected_rows(call, expected);
    return finish(call, issue);
  }

  const Topology& topology = core.communicator.topology;
  const auto rows = nb::cast<std::vector<size_t>>(counts);
  std::vector<intptr_t> shape(call.source.shape().begin(), call.source.shape().end());
  require(std::ssize(rows) == topology.size && rows[topology.rank] == size_t(shape[0]),
          "the counts do not match the group or this rank's rows");
  shape[0] = std::accumulate(rows.begin(), rows.end(), size_t{0});
  set_counts(call, rows, set_type(call, call.source, 0));
  set_output(call, out, array, call.source, shape);
  return finish(call, issue);
}

nb::object reduce_scatter_v(Core& core, handle array, handle counts, handle op, handle out,
                            handle issue) {
  CollectiveCall call(core, CallName::reduce_scatter_v);
  call.source = as_rows(array);
  std::vector<intptr_t> shape(call.source.shape().begin(), call.source.shape().end());
  std::vector<size_t> rows = as_counts(core, counts, shape[0]);
  shape[0] = rows[core.communicator.topology.rank];
  set_counts(call, std::move(rows), set_type(call, call.source, 0, op));
  set_output(call, out, array, call.source, shape);
  return finish(call, issue);
}

// `expected` gives the number of rows that each rank must send to this one. It is optional.
nb::object all_to_all_v(Core& core, handle array, handle counts, handle expected, handle out,
                        handle issue) {
  CollectiveCall call(core, CallName::all_to_all_v);
  call.source = as_rows(array);
  call.step.counts = as_counts(core, counts, call.source.shape()[0]);
  set_rows(call, array, out);
  set_expected_rows(call, expected);
  return finish(call, issue);
}

// Only the root calls `pack`.
nb::object broadcast_value(Core& core, handle value, handle pack, handle root, handle issue) {
  const int rank = as_rank(core, "root", root);
  CollectiveCall call(core, CallName::broadcast_value, rank);
  const auto packed = [&] { return nb::bytes(pack(value)); };
  set_value(call, Collective::kValue, is_me(core, rank) ? in_python(packed) : nb::bytes(""));
  return finish(call, issue);
}

nb::object gather_values(Core& core, nb::bytes packed, handle root, handle issue) {
  CollectiveCall call(core, CallName::gather_values, as_rank(core, "root", root));
  return set_value(call, Collective::kRows, packed), finish(call, issue);
}

nb::object all_gather_values(Core& core, nb::bytes packed, handle issue) {
  CollectiveCall call(core, CallName::all_gather_values);
  return set_value(call, Collective::kRows, packed), finish(call, issue);
}

nb::object send(Core& core, handle array, handle peer, handle tag, handle issue) {
  MessagesCall call(core);
  call.add(true, array, as_rank(core, "peer", peer), as_integer("tag", tag));
  return finish(call, issue);
}

nb::object recv(Core& core, handle array, handle peer, handle tag, handle issue) {
  MessagesCall call(core);
  call.add(false, array, as_rank(core, "peer", peer), as_integer("tag", tag));
  call.returned = nb::borrow(array);
  return finish(call, issue);
}

nb::object recv_any(Core& core, handle array, handle tag, handle issue) {
  MessagesCall call(core);
  call.add(false, array, Transfer::kAnyPeer, as_integer("tag", tag));
  call.returns_peer = true;
  return finish(call, issue);
}

// An entry is a named tuple of the array, the peer and the tag.
nb::object batch(Core& core, handle entries, handle send_type, handle recv_type, handle issue) {
  MessagesCall call(core);
  call.batch.transfers.reserve(2), call.operands.reserve(2);
  for (handle entry : entries) {
    const auto is = [&](handle type) {
      return PyObject_TypeCheck(entry.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
    };
    if (!(is(send_type) || is(recv_type)) || PyTuple_GET_SIZE(entry.ptr()) != 3) {
      raise_usage_error("a batch holds Send and Recv, not {}", entry.type().attr("__name__"));
    }
    const auto field = [&](int index) { return handle(PyTuple_GET_ITEM(entry.ptr(), index)); };
    call.add(is(send_type), field(0), as_rank(core, "peer", field(1)), as_integer("tag", field(2)));
  }
  return finish(call, issue);
}

// Sends one packet to each receiver, and receives one from each sender. This is a part of the step
// that the calling thread has begun.
nb::dict exchange(Core& core, std::vector<std::pair<int, handle>> outgoing,
                  std::vector<int> senders) {
  const auto is_remote = [&](int peer) {
    const Topology& topology = core.communicator.topology;
    return peer >= 0 && peer < topology.size && !topology.is_local(peer);
  };
  require(std::ranges::all_of(senders, is_remote), "each sender must be a rank on another server");
  AcrossServers::Packets packets = {{}, senders};
  std::vector<View> views;
  for (const auto& [peer, packet] : outgoing) {
    require(is_remote(peer), "each receiver must be a rank on another server");
    packets.outgoing.emplace_back(peer, views.emplace_back(packet).bytes());
  }
  CollectiveCall call(core);
  call.step.form = Collective::kExchange, call.step.packets = &packets;
  call.run_in_step();
  nb::dict incoming;
  for (size_t index = 0; index < senders.size(); ++index) {
    const Bytes packet = packets.incoming[index];
    auto* const data = packet.empty() ? "" : reinterpret_cast<const char*>(packet.data());
    incoming[nb::int_(senders[index])] =
        nb::steal(PyMemoryView_FromMemory(const_cast<char*>(data), packet.size(), PyBUF_READ));
  }
  return incoming;
}

// Binds a function whose arguments may all be None. The operations are functions of the module
// because Python calls those faster than methods.
template <class... Arguments>
void def(nb::module_& m, const char* name, nb::object (*function)(Core&, Arguments...)) {
  m.def(name, function, nb::arg(), (void(sizeof(Arguments)), nb::arg().none())...);
}

}  // namespace

void bind_calls(nb::module_& m) {
  def(m, "barrier", barrier);
  def(m, "all_reduce", all_reduce);
  def(m, "reduce", reduce);
  def(m, "broadcast", broadcast);
  def(m, "all_gather", all_gather);
  def(m, "gather", gather);
  def(m, "scatter", scatter);
  def(m, "reduce_scatter", reduce_scatter);
  def(m, "all_to_all", all_to_all);
  def(m, "all_gather_v", all_gather_v);
  def(m, "reduce_scatter_v", reduce_scatter_v);
  def(m, "all_to_all_v", all_to_all_v);
  def(m, "broadcast_value", broadcast_value);
  def(m, "gather_values", gather_values);
  def(m, "all_gather_values", all_gather_values);
  def(m, "send", send);
  def(m, "recv", recv);
  def(m, "recv_any", recv_any);
  def(m, "batch", batch);
  m.def("exchange", exchange);
}

}  // namespace hixl
