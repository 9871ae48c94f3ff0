// A file descriptor that is closed when its owner is destroyed.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace hixl {

[[noreturn]] inline void throw_errno(const char* call, int code = errno) {
  throw std::system_error(code, std::generic_category(), call);
}

class Descriptor {
 public:
  Descriptor() = default;
  // `fd` is the result of the system call named `call`. Throws if that call failed.
  Descriptor(int fd, const char* call) : fd_(fd) {
    if (fd < 0) throw_errno(call);
  }
  Descriptor(Descriptor&& other) : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) close(fd_);
  }

  operator int() const { return fd_; }

 private:
  int fd_ = -1;
};

}  // namespace hixl
