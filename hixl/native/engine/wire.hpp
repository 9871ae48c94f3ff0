// What engines say to each other. `hixl/engine/messages.py` has the control messages.
//
// A request is answered under its serial. Reads and writes are answered in turn, and so are control
// messages, but neither waits for the other. Numbers are little-endian.
#pragma once

#include "engine/transfer.hpp"
#include "transport/channel.hpp"

namespace hixl {

enum class RequestKind : uint64_t { control, read, write };

// For a read or a write, the header goes on with the `Extent`s of one batch in the region.
struct RequestHeader {
  RequestKind kind;
  uint64_t serial;
  uint64_t token;  // of the region; it is all the proof that a request needs
};

struct Extent {
  uint64_t offset, nbytes;
};

enum class AnswerCode : uint64_t { accepted, stale, read_only, outside, size_mismatch, malformed };

// The payload is a read's bytes, or a control message.
struct AnswerHeader {
  AnswerCode code;
  uint64_t serial;
};

constexpr size_t kMaxUnanswered = 32;  // requests of one link

// Reads as much of the current message as has come into the extents of a window that this thread
// has entered. Returns whether all of it has.
inline bool land(Channel& channel, const Message& message, const Window& window,
                 std::span<const Extent> extents) {
  size_t num_landed = message.nbytes - message.unread;
  for (const auto [offset, nbytes] : extents) {
    const size_t skipped = std::min<size_t>(num_landed, nbytes);
    num_landed -= skipped;
    const MutableBytes rest = {window.data + offset + skipped, nbytes - skipped};
    if (!rest.empty() && channel.read(rest) < rest.size()) return false;
  }
  return true;
}

// Counts this thread in at a gate, so that closing the region waits for it.
class Inside {
 public:
  explicit Inside(Gate& gate) : gate_(gate), has_entered_(gate.enter()) {}
  Inside(const Inside&) = delete;
  ~Inside() {
    if (has_entered_) gate_.leave();
  }

  explicit operator bool() const { return has_entered_; }

 private:
  Gate& gate_;
  const bool has_entered_;
};

}  // namespace hixl
