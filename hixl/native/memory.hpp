// Mappings of shared memory, and finding the device segment that an address lies in.
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <cstddef>
#include <map>
#include <stdexcept>
#include <system_error>

#include "executor.hpp"

namespace hixl {

// Unlike Python's mmap, this keeps no file descriptor open. The GIL guards the registry.
class Mapping {
 public:
  Mapping(int fd, size_t nbytes, bool writable) : nbytes_(nbytes) {
    void* const at =
        mmap(nullptr, nbytes, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    if (at == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    data_ = static_cast<std::byte*>(at);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() {
    lendable().erase(data_);
    munmap(data_, nbytes_);
  }

  std::byte* data() const { return data_; }
  size_t nbytes() const { return nbytes_; }

  // Frees whole pages of the file beneath, for every process. They read as zeros afterwards.
  void discard(size_t offset, size_t nbytes) {
    if (offset + nbytes > nbytes_) throw std::out_of_range("the range lies outside the mapping");
    if (madvise(data_ + offset, nbytes, MADV_REMOVE) != 0) {
      throw std::system_error(errno, std::generic_category(), "madvise");
    }
  }

  // Maps many pages at once, which is cheaper than a fault for each. Before Linux 5.14, a no-op.
  void populate(size_t offset, size_t nbytes) {
    constexpr int kPopulateWrite = 23;
    madvise(data_ + offset, nbytes, kPopulateWrite);
  }

  // From now on, collectives let peers read this memory in place.
  void lend_as(uint64_t segment) {
    segment_ = segment;
    lendable()[data_] = this;
  }

  static Loan find(const std::byte* data, size_t nbytes) {
    auto after = lendable().upper_bound(data);
    if (after == lendable().begin()) return {};
    const Mapping& mapping = *(--after)->second;
    if (data + nbytes > mapping.data_ + mapping.nbytes_) return {};
    return {mapping.segment_, static_cast<uint64_t>(data - mapping.data_)};
  }

 private:
  static std::map<const std::byte*, const Mapping*>& lendable() {
    static auto& registry = *new std::map<const std::byte*, const Mapping*>;  // outlives them all
    return registry;
  }

  std::byte* data_;
  const size_t nbytes_;
  uint64_t segment_ = 0;
};

}  // namespace hixl
