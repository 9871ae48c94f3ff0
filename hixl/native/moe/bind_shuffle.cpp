// Python bindings of routes.hpp and shuffle.hpp.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/gil.hpp"
#include "base/view.hpp"
#include "collectives/call.hpp"
#include "moe/shuffle.hpp"

namespace hixl {
namespace {

// A `Dispatch` or a `Combine`, with views that keep its arrays alive.
template <class Phase>
struct Held {
  Phase phase;
  std::array<View, 3> views;
};

std::byte* sized(const View& view, size_t nbytes) {
  require(view.nbytes() == nbytes, "an array's size does not match the routes");
  return view.data();
}

nb::bytes as_bytes(const std::vector<int64_t>& values) {
  return nb::bytes(values.data(), values.size() * sizeof(int64_t));
}

RowKernels row_kernels(int type, const std::string& instructions) {
  const RowKernels kernels = kernels_named(instructions).find_for_rows(Type(type));
  require(kernels.weighted_sum, "tokens cannot have this type");
  return kernels;
}

void make_dispatch(Held<Dispatch>* self, const Routes& routes, RowKernels kernels, size_t hidden,
                   const std::string& code, size_t group, nb::handle tokens, nb::handle rows,
                   nb::handle scales, bool streams) {
  require(group > 0, "a group cannot be empty");
  const auto quantize = code == "int8" ? kernels.to_int8 : code == "fp8" ? kernels.to_fp8 : nullptr;
  const Encoding encoding = {hidden, kernels.itemsize, quantize, group};
  const size_t num_tokens = routes.num_tokens[routes.expert_map.rank];
  std::array views = {View(tokens), View(rows, PyBUF_WRITABLE), View(scales, PyBUF_WRITABLE)};
  const Dispatch dispatch = {routes,
                             encoding,
                             sized(views[0], num_tokens * hidden * kernels.itemsize),
                             sized(views[1], routes.num_rows * encoding.value_bytes()),
                             sized(views[2], routes.num_rows * encoding.scale_bytes()),
                             streams};
  dispatch.clear_padding();
  new (self) Held<Dispatch>{dispatch, std::move(views)};
}

void make_combine(Held<Combine>* self, const Routes& routes, RowKernels kernels, size_t hidden,
                  nb::handle rows, nb::handle weights, nb::handle output,
                  const std::vector<uintptr_t>& lent) {
  const size_t num_tokens = routes.num_tokens[routes.expert_map.rank];
  std::array views = {View(rows), View(weights), View(output, PyBUF_WRITABLE)};
  Combine combine = {
      routes,
      kernels,
      hidden,
      sized(views[0], routes.num_rows * hidden * kernels.itemsize),
      reinterpret_cast<float*>(sized(views[1], num_tokens * routes.num_slots * sizeof(float))),
      sized(views[2], num_tokens * hidden * kernels.itemsize),
      {}};
  for (uintptr_t address : lent) combine.lent.push_back(reinterpret_cast<std::byte*>(address));
  new (self) Held<Combine>{std::move(combine), std::move(views)};
}

template <class Phase>
size_t pack(const Held<Phase>& self, size_t start, size_t stop, size_t peer, nb::handle packet) {
  require(peer < self.phase.routes.num_tokens.size(), "no such rank");
  const View room(packet, PyBUF_WRITABLE);
  const Unlocked unlocked;
  return self.phase.pack(start, stop, peer, room.bytes());
}

template <class Phase>
void run(const Held<Phase>& self, Core& core, size_t start, size_t stop, size_t lane_bytes,
         bool streams_lanes, nb::dict packets) {
  Chunk chunk = {start,
                 stop,
                 lane_bytes,
                 streams_lanes,
                 std::vector<Packet>(self.phase.routes.num_tokens.size()),
                 {}};
  std::vector<View> views;
  for (const auto [sender, packet] : packets) {
    chunk.packets.at(nb::cast<size_t>(sender)) = views.emplace_back(packet).bytes();
  }
  CollectiveCall call(core);
  chunk.local_barrier = [&] { call.local_barrier(); };
  Lockstep& lockstep = core.communicator.lockstep();
  try {
    const Unlocked unlocked;
    self.phase.run(lockstep, chunk);
  } catch (const std::exception&) {
    lockstep.abandon();
    throw;
  }
}

}  // namespace

void bind_shuffle(nb::module_& m) {
  using Numbers = std::vector<int32_t>;
  nb::class_<RowKernels>(m, "RowKernels");
  m.def("row_kernels", row_kernels);
  nb::class_<ExpertMap>(m, "ExpertMap")
      .def(nb::init<int32_t, Numbers, Numbers, Numbers, Numbers>());
  nb::class_<Routes>(m, "Routes")
      .def(
          "__init__",
          [](Routes* self, const ExpertMap& expert_map, nb::handle table,
             std::vector<size_t> starts, std::vector<size_t> num_tokens, size_t num_slots,
             size_t alignment) {
            const View view(table);
            const std::span experts(reinterpret_cast<int32_t*>(view.data()), view.nbytes() / 4);
            new (self) Routes(expert_map, experts, starts, num_tokens, num_slots, alignment);
          },
          nb::keep_alive<1, 2>())
      .def_ro("num_rows", &Routes::num_rows)
      .def("counts", [](const Routes& self) { return as_bytes(self.counts); })
      .def("first_rows", [](const Routes& self) { return as_bytes(self.first_rows); })
      .def("tokens_from", [](const Routes& self) { return as_bytes(self.tokens_from); })
      .def("rows_from", [](const Routes& self) { return as_bytes(self.rows_from); })
      .def("origins", [](const Routes& self) { return as_bytes(self.origins()); });
  nb::class_<Held<Dispatch>>(m, "Dispatch")
      .def("__init__", make_dispatch, nb::keep_alive<1, 2>())
      .def("pack", pack<Dispatch>)
      .def("run", run<Dispatch>);
  nb::class_<Held<Combine>>(m, "Combine")
      .def("__init__", make_combine, nb::keep_alive<1, 2>())
      .def("pack", pack<Combine>)
      .def("run", run<Combine>);
}

}  // namespace hixl
