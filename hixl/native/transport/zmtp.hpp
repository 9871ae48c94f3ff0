// A channel over a stream socket, in ZeroMQ's wire format: ZMTP 3.1 (RFC 37) with the NULL
// mechanism, as a DEALER. The peer can be a libzmq DEALER or ROUTER.
//
// The caller's thread makes the system calls, and a large payload goes straight from the kernel to
// its target. A message is one frame for the header and, unless the payload is empty, one frame for
// the payload.
#pragma once

#include <optional>

#include "transport/byte_queue.hpp"
#include "transport/channel.hpp"
#include "transport/descriptor.hpp"

namespace hixl {

class ZmtpChannel final : public Channel {
 public:
  // `socket` is non-blocking, and may still be connecting.
  ZmtpChannel(Descriptor socket, size_t max_payload_bytes, Activity& activity);

  using Channel::send;
  void send(Bytes header, std::span<const Bytes> payload) override;
  size_t flush() override;
  bool has_room(size_t nbytes) override;
  bool has_delivered() override;
  const Message* peek() override;
  size_t read(MutableBytes target) override;
  const std::byte* view() override;
  void pop() override;
  void watch(Watchlist& list, bool reads) override;

  // Call this if `connect` failed immediately.
  void fail_to_connect(int code);

 private:
  enum class Phase { connecting, greeting, ready_command, messages };
  struct Frame {
    uint8_t flags;
    size_t prefix_bytes;
    uint64_t nbytes;  // of its body
  };

  bool finish_handshake();
  bool check_greeting();
  std::optional<Frame> frame_at(size_t offset);
  std::optional<Bytes> body_of(const Frame& frame);
  void on_command(Bytes command);
  bool fill(size_t nbytes);
  size_t receive(MutableBytes target);
  size_t write(std::span<const Bytes> parts);
  void end(LinkState state);

  Descriptor socket_;
  const size_t max_payload_bytes_;
  Activity& activity_;
  Phase phase_ = Phase::connecting;

  ByteQueue backlog_;
  std::vector<Bytes> parts_;  // of the message that is being sent
  bool may_write_ = true, is_full_ = false;

  ByteQueue inbox_;
  std::vector<std::byte> header_;
  Message message_;  // after `pop`, `unread` counts the bytes that must still be discarded
  bool has_message_ = false;
};

}  // namespace hixl
