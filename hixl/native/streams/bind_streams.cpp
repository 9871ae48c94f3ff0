// Python bindings for streams: kernel launches, user-defined reductions, and event counters.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <functional>

#include "base/gil.hpp"
#include "base/view.hpp"
#include "streams/launch.hpp"

namespace hixl {
namespace {

// Launches that run one after another, with no Python between them.
struct Launches {
  std::vector<Launch> launches;
  nb::object holder;  // keeps their code and their memory alive
};

// Reduces by folding one source after another into a total.
struct Fold : Reducer {
  using Into = std::function<void(std::byte* total, const std::byte* next, size_t count)>;

  Fold(size_t itemsize, Into into) : itemsize(itemsize), into(std::move(into)) {}

  void reduce(std::byte* target, const std::byte* const* sources, size_t num_sources,
              size_t count) const override {
    if (count == 0) return;
    const size_t nbytes = count * itemsize;
    const bool is_source = std::count(sources + 1, sources + num_sources, target) > 0;
    std::vector<std::byte> aside(is_source ? nbytes : 0);
    std::byte* const total = is_source ? aside.data() : target;
    std::memmove(total, sources[0], nbytes);
    for (size_t source = 1; source < num_sources; ++source) into(total, sources[source], count);
    if (is_source) std::memcpy(target, total, nbytes);
  }

  const size_t itemsize;
  const Into into;
};

// A number in shared memory that one process increases and others wait for.
class Counter : View {
 public:
  explicit Counter(nb::handle cell) : View(cell, PyBUF_WRITABLE), words_(word<Words>()) {}

  uint64_t get() const { return words_.value; }
  void set(uint64_t value) {
    words_.value = value;
    ++words_.num_changes;
    wake(words_.num_changes, words_.sleepers);
  }

  // Sleeps for one check interval at most. Returns whether the number has reached `wanted`.
  bool wait_for(uint64_t wanted) {
    const uint32_t seen = words_.num_changes;
    if (get() < wanted) futex_wait(words_.num_changes, words_.sleepers, seen);
    return get() >= wanted;
  }

 private:
  struct Words {
    std::atomic<uint64_t> value;
    Word num_changes, sleepers;
  } & words_;
};

uintptr_t address(const std::byte* data) { return reinterpret_cast<uintptr_t>(data); }

Launch kernel_launch(uintptr_t entry, int64_t num_blocks, const nb::bytes& words) {
  std::vector<uint64_t> arguments(words.size() / sizeof(uint64_t) + 1);
  std::memcpy(arguments.data(), words.data(), words.size());
  return {reinterpret_cast<BlockFunction*>(entry), num_blocks, arguments};
}

}  // namespace

void bind_streams(nb::module_& m) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const BadTiling& error) {
      PyErr_SetString(nb::module_::import_("hixl.errors").attr("UsageError").ptr(), error.what());
    }
  });
  nb::class_<Launches>(m, "Launches")
      .def_ro_static("MAX_BLOCKS", &Launch::kMaxBlocks)
      .def_static("of_kernel",
                  [](uintptr_t entry, int64_t num_blocks, nb::bytes words, nb::object holder) {
                    return Launches{{kernel_launch(entry, num_blocks, words)}, holder};
                  })
      .def_static("of_tiled_kernel",
                  [](uintptr_t tile, const std::vector<uintptr_t>& variants, int64_t num_blocks,
                     nb::bytes words, nb::object holder) {
                    Launch launch = kernel_launch(0, num_blocks, words);
                    launch.tile = reinterpret_cast<TilingFunction*>(tile);
                    for (uintptr_t entry : variants) {
                      launch.variants.push_back(reinterpret_cast<BlockFunction*>(entry));
                    }
                    return Launches{{launch}, holder};
                  })
      .def_static("of_copy",
                  [](nb::handle target, nb::handle source) {
                    const View to(target, PyBUF_WRITABLE), from(source);
                    require(to.nbytes() == from.nbytes(), "the operands differ in size");
                    return Launches{{Launch::copy(to.data(), from.data(), to.nbytes())},
                                    nb::make_tuple(target, source)};
                  })
      .def_static("join",
                  [](nb::tuple parts) {
                    Launches whole = {{}, parts};
                    for (nb::handle part : parts) {
                      const auto& more = nb::cast<const Launches&>(part).launches;
                      whole.launches.insert(whole.launches.end(), more.begin(), more.end());
                    }
                    return whole;
                  })
      .def(
          "__call__",
          [](const Launches& self) {
            for (const Launch& launch : self.launches) launch.run();
          },
          nb::call_guard<Unlocked>());
  nb::class_<Fold>(m, "Fold")
      .def("__init__",
           [](Fold* self, size_t itemsize, uintptr_t entry) {
             new (self) Fold(itemsize, [=](std::byte* total, const std::byte* next, size_t count) {
               const uint64_t arguments[] = {address(total), address(next), count};
               reinterpret_cast<BlockFunction*>(entry)(0, 1, arguments);
             });
           })
      .def("__init__",
           [](Fold* self, size_t itemsize, nb::callable function) {
             new (self) Fold(itemsize, [into = Callback<void>{function}](
                                           std::byte* total, const std::byte* next, size_t count) {
               into(address(total), address(next), count);
             });
           })
      .def(
          "kernel",
          [](const Fold& self) { return Kernel{nullptr, self.itemsize, self.itemsize, &self}; },
          nb::keep_alive<0, 1>());
  nb::class_<Counter>(m, "Counter")
      .def(nb::init<nb::handle>())
      .def_prop_rw("value", &Counter::get, &Counter::set)
      .def("wait_for", &Counter::wait_for, nb::call_guard<Unlocked>());
}

}  // namespace hixl
