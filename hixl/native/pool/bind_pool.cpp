// Python bindings of the pool's index and file reader.
#include "base/gil.hpp"
#include "base/view.hpp"
#include "pool/file_reader.hpp"
#include "pool/index.hpp"

namespace hixl {
namespace {

using pool::FileReader, pool::Index, pool::key_of, pool::Table;

nb::object or_none(pool::Entry* entry) { return entry ? nb::borrow(entry) : nb::none(); }

// Returns `describe(entry or null)` for each key.
template <class Describe>
nb::list for_each_key(const Table& table, nb::iterable keys, Describe describe) {
  std::vector<pool::Key> wanted;
  for (nb::handle key : keys) wanted.push_back(key_of(key));
  for (const pool::Key& key : wanted) table.prefetch(key);
  nb::list results;
  for (const pool::Key& key : wanted) results.append(describe(table.find(key)));
  return results;
}

void bind_table(nb::module_& m) {
  nb::class_<Table>(m, "PoolTable")
      .def("__len__", &Table::size)
      .def("__contains__",
           [](Table& self, nb::bytes key) { return self.find(key_of(key)) != nullptr; })
      .def("_keys_of_shard", &Table::keys_of_shard)
      .def("__iter__",
           [](nb::handle self) {  // it copies the keys of one shard at a time
             const nb::object numbers = nb::builtins()["range"](Table::kNumShards);
             const nb::object copies = nb::builtins()["map"](self.attr("_keys_of_shard"), numbers);
             return nb::module_::import_("itertools").attr("chain").attr("from_iterable")(copies);
           })
      .def("get", [](Table& self, nb::bytes key) { return or_none(self.find(key_of(key))); })
      .def("get_each",
           [](Table& self, nb::iterable keys) { return for_each_key(self, keys, or_none); })
      .def("has_each", [](Table& self, nb::iterable keys) {
        return for_each_key(self, keys, [](pool::Entry* entry) { return entry != nullptr; });
      });
}

}  // namespace

void bind_pool(nb::module_& m) {
  pool::Entry::bind(m);
  bind_table(m);
  nb::class_<Index>(m, "PoolIndex")
      .def(nb::init<bool>())
      .def_ro("entries", &Index::entries)
      .def_rw("pinned_bytes", &Index::pinned_bytes)
      .def("pin", &Index::pin)
      .def("unpin", &Index::unpin)
      .def("use", &Index::use)
      .def("add", &Index::add)
      .def("remove", [](Index& self, nb::handle entry) { self.remove(pool::Entry::from(entry)); })
      .def("least_useful",
           [](Index& self, nb::str tenant) { return or_none(self.least_useful(tenant)); })
      .def("evict", [](Index& self, nb::handle entry) { self.evict(pool::Entry::from(entry)); })
      .def("evict_of_size", &Index::evict_of_size)
      .def("first_from", [](Index& self, int64_t at) { return or_none(self.first_from(at)); });
  nb::class_<FileReader>(m, "FileReader")
      .def(nb::init<>())
      .def("read", [](FileReader& self, nb::bytes path, nb::handle header, nb::handle value) {
        const View first(header, PyBUF_WRITABLE), second(value, PyBUF_WRITABLE);
        const char* const name = path.c_str();
        const Unlocked unlocked;
        return self.read(name, first.bytes(), second.bytes());
      });
}

}  // namespace hixl
