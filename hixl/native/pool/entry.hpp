// The record of one stored value, which is also a Python object.
//
// There may be millions. So it is not a nanobind class: nanobind keeps all instances in one hash
// table, whose growth would pause the pool. Nor does the garbage collector visit it.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstring>
#include <map>

#include "pool/policy.hpp"

namespace hixl::pool {

namespace nb = nanobind;

using Key = std::array<uint64_t, 2>;

inline Key key_of(nb::handle bytes) {
  Key key;
  if (!PyBytes_Check(bytes.ptr()) || PyBytes_GET_SIZE(bytes.ptr()) != sizeof key) {
    throw nb::value_error("a key must have 16 bytes");
  }
  std::memcpy(&key, PyBytes_AS_STRING(bytes.ptr()), sizeof key);
  return key;
}

// A place in a queue, which is a ring. A link that is in no queue points to itself.
struct Link {
  Link *older = this, *newer = this;

  Link() = default;
  Link(const Link&) = delete;
  ~Link() { unlink(); }

  void unlink() {
    older->newer = newer;
    newer->older = older;
    older = newer = this;
  }
  void insert_before(Link& other) {
    unlink();
    older = other.older;
    newer = &other;
    older->newer = newer->older = this;
  }
};

struct Entry;
using ByOffset = std::multimap<int64_t, Entry*>;

struct Entry : PyObject, Link {
  nb::bytes key, version;
  nb::str tenant;
  int64_t nbytes = 0, offset = 0;
  ByOffset::iterator by_offset;  // while it is indexed
  Usage usage;
  int32_t pins = 0;
  bool is_indexed = false;

  std::string_view key_bytes() const { return {key.c_str(), key.size()}; }

  // Raises `TypeError` if the object is not an entry.
  static Entry& from(nb::handle object);
  static void bind(nb::module_& m);
};

}  // namespace hixl::pool
