// Encrypted channels: the frames of zmtp.hpp, carried by libzmq's sockets with its CURVE mechanism.
//
// The connecting end is a DEALER. A listener is one ROUTER, whose messages are sorted into one
// queue per peer. TCP's flow control therefore cannot slow down a single sender, so the channel has
// its own, a *window* of unacknowledged bytes. The receiver acknowledges the bytes that it has
// popped in a message with an empty header.
#pragma once

#include <utility>

#include "transport/channel.hpp"

namespace hixl {

class CurveTransport final : public Transport {
 public:
  using Options = std::vector<std::pair<int, std::string>>;  // for `zmq_setsockopt`

  // `library` is the path for `Libzmq`. `context` is a libzmq context that outlives every channel
  // and listener. The options hold the keys and the limits. Both ends need the same `window_bytes`.
  // 0 turns flow control off, for a protocol that never has 128 unread messages.
  CurveTransport(const std::string& library, void* context, Options listening, Options connecting,
                 size_t window_bytes);

  std::unique_ptr<Listener> listen(const std::string& ip, int port) override;
  std::unique_ptr<Channel> connect(const std::string& ip, int port, Activity& activity) override;
  void linger(double seconds) override;

  struct Shared;

 private:
  const std::shared_ptr<Shared> shared_;
  const Options listening_, connecting_;
};

}  // namespace hixl
