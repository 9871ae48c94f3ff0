// The wire format between engines. Python defines the contents of the control messages.
//
// An answer carries the serial number of its request. Reads and writes are answered in order, and
// so are control messages, but neither kind waits for the other. Numbers are little-endian.
#pragma once

#include "engine/transfer.hpp"
#include "transport/channel.hpp"

namespace hixl {

enum class RequestKind : uint64_t { control, read, write };

// For a read or a write, the `Extent`s of one batch follow this structure in the message's header.
struct RequestHeader {
  RequestKind kind;
  uint64_t serial;
  uint64_t token;  // identifies the region, and is the only authorisation that a request needs
};

struct Extent {
  uint64_t offset, nbytes;
};

enum class ReplyCode : uint64_t { accepted, stale, read_only, outside, size_mismatch, malformed };

// The payload of an answer is the data of a read, or a control message.
struct AnswerHeader {
  ReplyCode code;
  uint64_t serial;
};

constexpr size_t kMaxUnanswered = 32;  // requests per link

// Reads the available part of the current message into the extents of a window. This thread must
// have entered the window's gate. Returns whether the whole message has been read.
inline bool read_into_window(Channel& channel, const Message& message, const Window& window,
                             std::span<const Extent> extents) {
  size_t num_written = message.nbytes - message.unread;
  for (const auto [offset, nbytes] : extents) {
    const size_t skipped = std::min<size_t>(num_written, nbytes);
    num_written -= skipped;
    const MutableBytes rest = {window.data + offset + skipped, nbytes - skipped};
    if (!rest.empty() && channel.read(rest) < rest.size()) return false;
  }
  return true;
}

// Counts this thread as a writer at a gate, so that closing the region waits for it. It converts to
// false if the gate was shut.
class GateGuard {
 public:
  explicit GateGuard(Gate& gate) : gate_(gate), has_entered_(gate.enter()) {}
  GateGuard(const GateGuard&) = delete;
  ~GateGuard() {
    if (has_entered_) gate_.leave();
  }

  explicit operator bool() const { return has_entered_; }

 private:
  Gate& gate_;
  const bool has_entered_;
};

}  // namespace hixl
