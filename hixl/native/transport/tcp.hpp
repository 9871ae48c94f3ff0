// Plain TCP, with a `ZmtpChannel` on each connection. Nothing is encrypted.
#pragma once

#include "transport/channel.hpp"

namespace hixl {

class TcpTransport final : public Transport {
 public:
  // If `silence_s` is above 0, a connection ends when the peer's kernel has not responded for that
  // long. Peers must then always read, because a full receive buffer counts as no response.
  TcpTransport(size_t max_payload_bytes, double silence_s)
      : max_payload_bytes_(max_payload_bytes), silence_s_(silence_s) {}

  std::unique_ptr<Listener> listen(const std::string& ip, int port) override;
  std::unique_ptr<Channel> connect(const std::string& ip, int port, Activity& activity) override;

 private:
  class TcpListener;

  void configure(int socket) const;

  size_t max_payload_bytes_;
  double silence_s_;
};

}  // namespace hixl
