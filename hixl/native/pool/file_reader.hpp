// Reads the files of the pool's disk tier.
#pragma once

#include <cstddef>
#include <span>

namespace hixl::pool {

// A large file that is not in the page cache is read past the cache (`O_DIRECT`). Filling the cache
// would take several times as much CPU time as the read itself, and the value is kept in the pool's
// memory anyway. Such a read needs aligned memory, so it passes through this reader's buffer.
//
// One thread at a time may use a reader.
class FileReader {
 public:
  FileReader();
  FileReader(const FileReader&) = delete;
  ~FileReader();

  // Fills `header` and then `value`. Returns false if the file is too short for them.
  bool read(const char* path, std::span<std::byte> header, std::span<std::byte> value);

 private:
  std::byte* buffer_;
};

}  // namespace hixl::pool
