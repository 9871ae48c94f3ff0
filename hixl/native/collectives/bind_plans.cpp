// Python bindings of the algorithm table, and of plans. Tests and simulations use the latter to run
// plans without processes.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "base/view.hpp"
#include "collectives/executor.hpp"

namespace hixl {
namespace {

// Makes a plan and its layout `count` times, with no caching. Returns the mean time in seconds.
double time_planning(const Topology& topology, Operation operation, Algorithm algorithm,
                     int count) {
  const std::vector<size_t> counts(topology.size, 7);
  std::vector<size_t> starts(topology.size + 1);
  const auto began = Clock::now();
  for (int turn = 0; turn < count; ++turn) {
    const Plan plan = make_plan(topology, operation, algorithm, turn % topology.size, false);
    std::inclusive_scan(counts.begin(), counts.end(), starts.begin() + 1);
    asm volatile("" : : "r"(&plan), "r"(starts.data()) : "memory");
  }
  return std::chrono::duration<double>(Clock::now() - began).count() / count;
}

}  // namespace

void bind_plans(nb::module_& m) {
  nb::enum_<Operation>(m, "Operation")
      .value("all_reduce", Operation::all_reduce)
      .value("reduce", Operation::reduce)
      .value("broadcast", Operation::broadcast)
      .value("all_gather", Operation::all_gather)
      .value("gather", Operation::gather)
      .value("scatter", Operation::scatter)
      .value("reduce_scatter", Operation::reduce_scatter)
      .value("all_to_all", Operation::all_to_all)
      .value("send", Operation::send);
  nb::enum_<Algorithm>(m, "Algorithm")
      .value("bandwidth", Algorithm::bandwidth)
      .value("latency", Algorithm::latency);
  m.attr("NUM_SIZE_CLASSES") = Table::kNumSizeClasses;
  nb::class_<Table>(m, "Table")
      .def(nb::init<>())
      .def("set", [](Table& self, Operation operation, size_t size_class, Algorithm algorithm,
                     bool lends_device, bool lends_ordinary, bool past_cache) {
        self.choices[size_t(operation)].at(size_class) = {algorithm, lends_device, lends_ordinary,
                                                          past_cache};
      });

  nb::class_<Topology>(m, "Topology").def(nb::init<int, const std::vector<int>&>());
  nb::class_<Place>(m, "Place")
      .def_prop_ro("space", [](const Place& self) { return int(self.space); })
      .def_ro("piece", &Place::piece)
      .def_ro("slot", &Place::slot);
  nb::class_<Round::Offer>(m, "Offer")
      .def_ro("place", &Round::Offer::place)
      .def_ro("lane", &Round::Offer::lane);
  nb::class_<Round::Transfer>(m, "Transfer")
      .def_ro("peer", &Round::Transfer::peer)
      .def_ro("place", &Round::Transfer::place);
  nb::class_<Round::Source>(m, "Source")
      .def_ro("rank", &Round::Source::rank)
      .def_ro("lane", &Round::Source::lane);
  nb::class_<Round::Step>(m, "Step")
      .def_ro("target", &Round::Step::target)
      .def_ro("own", &Round::Step::own)
      .def_ro("first", &Round::Step::first)
      .def_ro("count", &Round::Step::count);
  nb::class_<Round>(m, "Round")
      .def_ro("is_across", &Round::is_across)
      .def_prop_ro("reduces", [](const Round& self) { return self.stage.has_value(); })
      .def_ro("offers", &Round::offers)
      .def_ro("sends", &Round::sends)
      .def_ro("receives", &Round::receives)
      .def_ro("steps", &Round::steps)
      .def_ro("sources", &Round::sources)
      .def_ro("num_lanes", &Round::num_lanes);
  nb::class_<Plan>(m, "Plan")
      .def_ro("rounds", &Plan::rounds)
      .def_ro("has_opening", &Plan::has_opening)
      .def_ro("is_relayed", &Plan::is_relayed)
      .def_ro("num_pieces", &Plan::num_pieces)
      .def_ro("num_slots", &Plan::num_slots)
      .def_prop_ro("scratch_like", [](const Plan& self) { return int(self.scratch_like); });
  m.def("make_plan", make_plan);
  m.def("window_bytes", Executor::window_bytes);
  m.def("time_planning", time_planning);
}

}  // namespace hixl
