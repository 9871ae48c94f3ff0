#include "transport/tcp.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>

#include "transport/zmtp.hpp"

namespace hixl {
namespace {

constexpr int kMaxUnaccepted = 1024;

void set_option(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

// `ip` must be numeric: no name is resolved.
auto address_of(const std::string& ip, int port) {
  addrinfo hints = {}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, hints.ai_socktype = SOCK_STREAM;
  if (getaddrinfo(ip.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw_errno("getaddrinfo", EINVAL);
  }
  return std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>(found, freeaddrinfo);
}

Descriptor new_socket(int family) {
  return {socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket"};
}

}  // namespace

class TcpTransport::TcpListener final : public Listener {
 public:
  TcpListener(const TcpTransport& transport, const addrinfo& address)
      : transport_(transport), socket_(new_socket(address.ai_family)) {
    set_option(socket_, SOL_SOCKET, SO_REUSEADDR, 1);
    if (bind(socket_, address.ai_addr, address.ai_addrlen) != 0) throw_errno("bind");
    if (::listen(socket_, kMaxUnaccepted) != 0) throw_errno("listen");
  }

  std::unique_ptr<Channel> accept(Activity& activity) override {
    // `poll` is several times cheaper than an `accept` that finds no connection.
    pollfd waiting = {socket_, POLLIN, 0};
    if (poll(&waiting, 1, 0) <= 0) return nullptr;
    const int fd = accept4(socket_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    is_short_of_descriptors_ = fd < 0 && (errno == EMFILE || errno == ENFILE);
    if (fd < 0) return nullptr;
    transport_.configure(fd);
    ++activity;
    return std::make_unique<ZmtpChannel>(Descriptor(fd, "accept"), transport_.max_payload_bytes_,
                                         activity);
  }

  // A connection that cannot be accepted would make `poll` return at once, forever. So the socket
  // is not watched then, and the next sweep tries again.
  void watch(Watchlist& list) override {
    if (!is_short_of_descriptors_) list.add(socket_, POLLIN);
  }

  int port() const override {
    sockaddr_in6 address = {};  // the port has the same offset for IPv4
    socklen_t nbytes = sizeof address;
    getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &nbytes);
    return ntohs(address.sin6_port);
  }

 private:
  const TcpTransport transport_;
  const Descriptor socket_;
  bool is_short_of_descriptors_ = false;
};

void TcpTransport::configure(int socket) const {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  if (silence_s_ <= 0) return;
  const int probe_s = std::clamp(silence_s_ / 10, 1.0, 3600.0);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, probe_s);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, probe_s);
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, std::min(silence_s_, 1e6) * 1000);
}

std::unique_ptr<Listener> TcpTransport::listen(const std::string& ip, int port) {
  return std::make_unique<TcpListener>(*this, *address_of(ip, port));
}

std::unique_ptr<Channel> TcpTransport::connect(const std::string& ip, int port,
                                               Activity& activity) {
  const auto address = address_of(ip, port);
  Descriptor socket = new_socket(address->ai_family);
  configure(socket);
  const int code = ::connect(socket, address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
  auto channel = std::make_unique<ZmtpChannel>(std::move(socket), max_payload_bytes_, activity);
  if (code != 0 && code != EINPROGRESS && code != EINTR) channel->fail_to_connect(code);
  return channel;
}

}  // namespace hixl
