// Encrypted channels: the frames of zmtp.hpp, carried by libzmq's sockets with its CURVE mechanism.
//
// A dialled channel is a DEALER. A listener is one ROUTER, whose messages are sorted into a queue
// for each peer. So TCP cannot hold one sender back, and with a *window* the channel does that
// itself: the receiver acknowledges what it has popped, in a message with an empty header.
#pragma once

#include <utility>

#include "transport/channel.hpp"

namespace hixl {

class CurveTransport final : public Transport {
 public:
  using Options = std::vector<std::pair<int, std::string>>;  // for `zmq_setsockopt`

  // `library` is the path for `Libzmq`, and `context` one of its contexts, which outlives every
  // channel and listener. The options hold the keys and the limits. Both ends need the same
  // `window_bytes`; 0 is for a protocol that itself keeps under 128 messages unread.
  CurveTransport(const std::string& library, void* context, Options listening, Options dialling,
                 size_t window_bytes);

  std::unique_ptr<Listener> listen(const std::string& ip, int port) override;
  std::unique_ptr<Channel> dial(const std::string& ip, int port, Activity& activity) override;
  void linger(double seconds) override;

  struct Shared;

 private:
  const std::shared_ptr<Shared> shared_;
  const Options listening_, dialling_;
};

}  // namespace hixl
