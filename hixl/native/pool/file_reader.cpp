#include "pool/file_reader.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "kernels/kernels.hpp"
#include "transport/descriptor.hpp"

namespace hixl::pool {
namespace {

using Bytes = std::span<std::byte>;

constexpr size_t kBufferBytes = 2 << 20;
constexpr size_t kDirectFromBytes = 32 << 10;
constexpr size_t kBlockBytes = 4096;  // the unit of a direct read

bool is_mostly_cached(int fd, size_t nbytes) {
  std::vector<unsigned char> pages((nbytes - 1) / getpagesize() + 1);
  void* const mapped = mmap(nullptr, nbytes, PROT_READ, MAP_SHARED, fd, 0);
  if (mapped == MAP_FAILED) return false;
  mincore(mapped, nbytes, pages.data());
  munmap(mapped, nbytes);
  const size_t num_cached = std::ranges::count_if(pages, [](int page) { return page & 1; });
  return 2 * num_cached > pages.size();
}

// Drops `nbytes` from the front of the two parts, as if they were joined.
void advance(Bytes& header, Bytes& value, size_t nbytes) {
  const size_t of_header = std::min(nbytes, header.size());
  header = header.subspan(of_header);
  value = value.subspan(std::min(nbytes - of_header, value.size()));
}

}  // namespace

// A disk takes larger requests if the memory is physically contiguous, as a huge page is.
FileReader::FileReader() {
  void* const memory =
      mmap(nullptr, kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw_errno("mmap");
  madvise(memory, kBufferBytes, MADV_HUGEPAGE);
  // After a fork, a copy on write could take the pages away from a running direct read.
  madvise(memory, kBufferBytes, MADV_WIPEONFORK);
  buffer_ = static_cast<std::byte*>(memory);
}

FileReader::~FileReader() { munmap(buffer_, kBufferBytes); }

bool FileReader::read(const char* path, Bytes header, Bytes value) {
  const Descriptor fd(open(path, O_RDONLY | O_CLOEXEC), "open");
  const auto num_left = [&] { return header.size() + value.size(); };
  off_t position = 0;

  // If the file system refuses a direct read, the ordinary read below takes over.
  if (num_left() >= kDirectFromBytes && !is_mostly_cached(fd, num_left()) &&
      fcntl(fd, F_SETFL, O_DIRECT) == 0) {
    while (num_left() != 0) {
      const size_t wanted = (num_left() + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
      const ssize_t got = pread(fd, buffer_, std::min(wanted, kBufferBytes), position);
      if (got <= 0) break;
      const size_t of_header = std::min<size_t>(got, header.size());
      copy_bytes(header.data(), buffer_, of_header);
      copy_bytes(value.data(), buffer_ + of_header, std::min(got - of_header, value.size()));
      advance(header, value, got);
      position += got;
    }
    if (num_left() != 0) fcntl(fd, F_SETFL, 0);
  }
  while (num_left() != 0) {
    const iovec parts[] = {{header.data(), header.size()}, {value.data(), value.size()}};
    const ssize_t got = preadv(fd, parts, 2, position);
    if (got == 0) return false;
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw_errno("read");
    advance(header, value, got);
    position += got;
  }
  return true;
}

}  // namespace hixl::pool
