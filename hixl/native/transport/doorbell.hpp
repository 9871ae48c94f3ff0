// Wakes a process on this host that sleeps in `poll`, which a futex cannot do.
//
// A doorbell is an abstract Unix datagram socket with a random name. To *ring* it is to send it an
// empty datagram, so an unexpected ring causes only a spurious wake-up.
#pragma once

#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cinttypes>
#include <cstddef>
#include <cstdio>

#include "transport/descriptor.hpp"

namespace hixl {

class Doorbell {
 public:
  Doorbell() : fd_(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket") {
    if (getrandom(&name_, sizeof name_, 0) < 0) throw_errno("getrandom");
    name_ |= 1;
    const Address address(name_);
    if (bind(fd_, address.get(), address.nbytes) != 0) throw_errno("bind");
  }

  uint64_t name() const { return name_; }  // never 0
  int fd() const { return fd_; }

  // Errors are ignored: they mean that the doorbell has unread rings already, or that its owner has
  // exited.
  void ring(uint64_t name) const {
    const Address address(name);
    sendto(fd_, "", 0, MSG_NOSIGNAL, address.get(), address.nbytes);
  }

 private:
  struct Address {
    explicit Address(uint64_t name) {
      nbytes += 1 + std::snprintf(local.sun_path + 1, 32, "hixl-doorbell-%016" PRIx64, name);
    }
    const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&local); }

    sockaddr_un local = {AF_UNIX, {}};
    socklen_t nbytes = offsetof(sockaddr_un, sun_path);
  };

  Descriptor fd_;
  uint64_t name_ = 0;
};

}  // namespace hixl
