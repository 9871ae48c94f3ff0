// Maps shared memory, and finds the device segment that contains an address.
#pragma once

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <map>
#include <mutex>
#include <stdexcept>
#include <system_error>

#include "base/span.hpp"

namespace hixl {

// The size of a huge page: the memory that one page of a page table covers.
inline size_t huge_page_bytes() { return size_t(getpagesize()) * getpagesize() / sizeof(uint64_t); }

// A shared mapping of a file. Unlike Python's mmap, it keeps no file descriptor open.
class Mapping {
 public:
  // A huge page can be mapped only at an aligned address, so this reserves extra address space and
  // places the mapping at such an address.
  Mapping(int fd, size_t nbytes, bool writable)
      : nbytes_(nbytes), slack_(nbytes < huge_page_bytes() ? 0 : huge_page_bytes()) {
    reserved_ = map(nullptr, nbytes_ + slack_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    const size_t skipped = slack_ ? -reinterpret_cast<uintptr_t>(reserved_) % slack_ : 0;
    try {
      const int protection = PROT_READ | (writable ? PROT_WRITE : 0);
      data_ = map(reserved_ + skipped, nbytes_, protection, MAP_SHARED | MAP_FIXED, fd);
    } catch (...) {
      munmap(reserved_, nbytes_ + slack_);
      throw;
    }
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() {
    if (segment_ != 0) {
      const std::lock_guard lock(registry_mutex());
      lendable().erase(data_);
    }
    munmap(reserved_, nbytes_ + slack_);
  }

  std::byte* data() const { return data_; }
  size_t nbytes() const { return nbytes_; }

  // Frees whole pages of the underlying file, for every process. They read as zeros afterwards.
  void discard(size_t offset, size_t nbytes) {
    if (offset + nbytes > nbytes_) throw std::out_of_range("the range lies outside the mapping");
    if (madvise(data_ + offset, nbytes, MADV_REMOVE) != 0) {
      throw std::system_error(errno, std::generic_category(), "madvise");
    }
  }

  // Maps many pages at once, which is cheaper than one fault per page. No-op before Linux 5.14.
  void populate(size_t offset, size_t nbytes) {
    constexpr int kPopulateWrite = 23;
    madvise(data_ + offset, nbytes, kPopulateWrite);
  }

  // Asks for huge pages. Each must already contain a small page. Linux 6.1 and later grant them if
  // any are free, even where shared memory does not get huge pages by default.
  void collapse(size_t offset, size_t nbytes) {
    constexpr int kCollapse = 25;
    madvise(data_ + offset, nbytes, kCollapse);
  }

  // Registers this mapping as a device segment, so that collectives let peers read it in place.
  void lend_as(uint64_t segment) {
    const std::lock_guard lock(registry_mutex());
    segment_ = segment;
    lendable()[data_] = this;
  }

  static Loan find(const std::byte* data, size_t nbytes) {
    const std::lock_guard lock(registry_mutex());
    auto after = lendable().upper_bound(data);
    if (after == lendable().begin()) return {};
    const Mapping& mapping = *(--after)->second;
    if (data + nbytes > mapping.data_ + mapping.nbytes_) return {};
    return {mapping.segment_, static_cast<uint64_t>(data - mapping.data_)};
  }

  // Looking for a device segment costs more than lending could save on a small array.
  static Span span_of(std::byte* data, size_t nbytes) {
    constexpr size_t kLendableFromBytes = 4 << 10;
    return {data, nbytes, nbytes < kLendableFromBytes ? Loan{} : find(data, nbytes)};
  }

 private:
  static std::byte* map(void* at, size_t nbytes, int protection, int flags, int fd) {
    at = mmap(at, nbytes, protection, flags, fd, 0);
    if (at == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    return static_cast<std::byte*>(at);
  }

  static std::map<const std::byte*, const Mapping*>& lendable() {
    // Leaked, so that it outlives every mapping.
    static auto& registry = *new std::map<const std::byte*, const Mapping*>;
    return registry;
  }

  static std::mutex& registry_mutex() {
    static std::mutex mutex;
    constexpr auto unlock = [] { mutex.unlock(); };
    [[maybe_unused]] static const int once = pthread_atfork([] { mutex.lock(); }, unlock, unlock);
    return mutex;
  }

  std::byte *reserved_, *data_;
  const size_t nbytes_, slack_;
  uint64_t segment_ = 0;
};

}  // namespace hixl
