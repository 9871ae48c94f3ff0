// Python bindings of trace.hpp.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "base/view.hpp"
#include "trace/sampler.hpp"

using namespace nanobind::literals;

namespace hixl {
namespace {

template <class T>
std::span<T> array_of(nb::handle memory) {
  const View view(memory, PyBUF_WRITABLE);
  return {&view.word<T>(), view.nbytes() / sizeof(T)};
}

// The ring and its memory are never freed, so no entry can outlive them.
Ring& make_ring(nb::handle counts, nb::handle totals, nb::handle operations, nb::handle waits,
                nb::handle waited_s) {
  Ring& ring =
      *new Ring{array_of<Ring::Counts>(counts)[0], array_of<Totals>(totals),
                array_of<Record>(operations), array_of<Wait>(waits), array_of<double>(waited_s)};
  require(std::has_single_bit(ring.operations.size()) && std::has_single_bit(ring.waits.size()),
          "a ring's size must be a power of two");
  for (nb::handle memory : {counts, totals, operations, waits, waited_s}) memory.inc_ref();
  return ring;
}

Sampler& start_sampler(const Ring& ring, nb::handle counts, nb::handle samples, nb::handle frames,
                       nb::handle symbols, nb::bytes cpu_stat) {
  struct Counts {
    std::atomic<int64_t> samples;
    FrameTable::Counts table;
  }& shared = array_of<Counts>(counts)[0];
  const FrameTable table = {shared.table, array_of<Frame>(frames), array_of<char32_t>(symbols)};
  require(
      std::has_single_bit(array_of<Sample>(samples).size()) && table.frames.size() <= UINT16_MAX,
      "the samples must be a power of two, and a frame's number must fit 16 bits");
  for (nb::handle memory : {counts, samples, frames, symbols}) memory.inc_ref();
  return *new Sampler(ring, shared.samples, array_of<Sample>(samples), table, cpu_stat.c_str());
}

Entry make_entry(Ring& ring, uint8_t kind, uint16_t name, int32_t group, uint8_t path, int32_t peer,
                 int64_t sequence, int64_t nbytes, int64_t amount, uint16_t detail,
                 bool is_background) {
  require(kind < ring.totals.size(), "no such kind");
  return {ring,
          {0,
           0,
           sequence,
           nbytes,
           amount,
           0,
           group,
           peer,
           name,
           detail,
           kind,
           path,
           0,
           0,
           is_background,
           {}}};
}

template <auto kField>
void bind_field(nb::class_<Entry>& entry, const char* name) {
  entry.def_prop_rw(
      name, [](Entry& self) { return self.operation.*kField; },
      [](Entry& self, int64_t value) { self.operation.*kField = value; });
}

}  // namespace

void bind_trace(nb::module_& m) {
  m.def("ticks", ticks);
  m.def("fence", [] { std::atomic_thread_fence(std::memory_order_seq_cst); });
  m.def("seconds_per_tick", seconds_per_tick);
  nb::class_<Ring> ring(m, "Ring");
  bind_atomic<&Ring::step>(ring, "step");
  bind_atomic<&Ring::is_on>(ring, "is_on");
  bind_atomic<&Ring::clock_offset_ns>(ring, "clock_offset_ns");
  ring.def_static("over", make_ring, nb::rv_policy::reference)
      .def("watch_run_queue",
           [](Ring& self, bool is_crowded) { self.run_queue.watch_this_thread(is_crowded); })
      .def("entry", make_entry, "kind"_a, "name"_a, "group"_a = -1, "path"_a = 0, "peer"_a = -1,
           "sequence"_a = -1, "nbytes"_a = 0, "amount"_a = 0, "detail"_a = 0,
           "is_background"_a = false);
  nb::class_<Sampler>(m, "Sampler")
      .def_static("start", start_sampler, nb::rv_policy::reference)
      .def("sample_now", &Sampler::sample_now)
      .def("on_collection", [](Sampler& self, nb::str phase, nb::handle) {
        self.on_collection(std::string_view(phase.c_str()) == "start");
      });
  nb::class_<Entry> entry(m, "Entry");
  entry.def("begin", [](Entry& self) { self.begin(); })
      .def("still_waiting", &Entry::still_waiting)
      .def("add_wait", &Entry::add_wait)
      .def("end", [](Entry& self, uint8_t status) { self.end(status); });
  bind_field<&Record::sequence>(entry, "sequence");
  bind_field<&Record::nbytes>(entry, "nbytes");
  bind_field<&Record::amount>(entry, "amount");
  bind_field<&Record::detail>(entry, "detail");
  bind_field<&Record::path>(entry, "path");
  nb::class_<WaitTimes>(m, "WaitTimes")
      .def("add", [](WaitTimes& self, size_t peer, double waited_s, double transit_s,
                     double nbytes) { self.add(peer, {waited_s, transit_s, nbytes}); })
      .def("waited_s",
           [](WaitTimes& self) {
             std::vector<double> seconds;
             for (const WaitTimes::PeerWait& wait : self.by_peer())
               seconds.push_back(wait.waited_s);
             return seconds;
           })
      .def("flush", &WaitTimes::flush)
      .def("take_counts", &WaitTimes::take_counts);
}

}  // namespace hixl
