// A channel carries ordered messages between this process and one peer. Collectives, sends and
// receives, MoE and the engine's remote transfers all move their bytes through this interface.
//
// A message has a short *header* and a *payload*. No call blocks, and no call is thread-safe: a
// `Progress` (progress.hpp) provides the lock and the waiting.
#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace hixl {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

template <class T>
Bytes bytes_of(const T& value) {
  return {reinterpret_cast<const std::byte*>(&value), sizeof value};
}

inline size_t total_bytes(std::span<const Bytes> parts) {
  size_t nbytes = 0;
  for (Bytes part : parts) nbytes += part.size();
  return nbytes;
}

// Copies the start of `bytes` into `value`. Returns false if there are too few.
template <class T>
bool parse(Bytes bytes, T& value) {
  if (bytes.size() < sizeof value) return false;
  std::memcpy(&value, bytes.data(), sizeof value);
  return true;
}

// A counter that increases whenever anything makes progress. A thread sleeps only if it is
// unchanged.
using Activity = uint64_t;

// The descriptors that a sleeping thread polls.
struct Watchlist {
  std::vector<pollfd> fds;
  bool is_ready = false;  // there is work already, so do not sleep

  void add(int fd, short events) { fds.push_back({fd, events, 0}); }
};

struct Message {
  Bytes header;
  size_t nbytes = 0;  // the size of the payload
  size_t unread = 0;  // the bytes of the payload that have not been read yet
};

enum class LinkState : uint8_t {
  open,     // connected, or still connecting
  refused,  // nothing listens at the address
  disconnected,
  broken,  // the peer violated the wire format or its limits
};

class Channel {
 public:
  static constexpr size_t kMaxHeaderBytes = 16 << 10;

  virtual ~Channel() = default;

  // Always accepts the whole message, so the caller may reuse its memory at once. What cannot be
  // sent now is copied into the *backlog*, which has no size limit. The header must not be empty.
  // Messages to a peer that has disconnected are dropped.
  virtual void send(Bytes header, std::span<const Bytes> payload) = 0;
  void send(Bytes header, Bytes payload = {}) { send(header, {&payload, 1}); }
  // Sends as much of the backlog as it can. Returns the bytes that remain.
  virtual size_t flush() = 0;
  // Whether a message of this size can probably be sent without going through the backlog.
  virtual bool has_room(size_t) { return flush() == 0 && state_ == LinkState::open; }
  // Whether closing the channel now would lose nothing that was sent.
  virtual bool has_delivered() { return flush() == 0; }

  // Returns the oldest message whose header has arrived, or null. It is the same until `pop`.
  virtual const Message* peek() = 0;
  // Copies the next bytes of that message's payload, as many as have arrived and fit. Returns their
  // number.
  virtual size_t read(MutableBytes target) = 0;
  // Returns the unread part of the payload, or null until all of it has arrived. The pointer is
  // valid until `read` or `pop`.
  virtual const std::byte* view() = 0;
  // Removes the message, and discards its unread bytes.
  virtual void pop() = 0;

  // Arranges for a sleeping thread to wake when there is new room for sending or, if `reads`, when
  // more data arrives. The caller must try its operation once more before it sleeps.
  virtual void watch(Watchlist& list, bool reads) = 0;

  // Messages that arrived whole can still be read when the state is no longer `open`.
  LinkState state() const { return state_; }
  // If true, an accepted channel may be destroyed while it is idle: the listener makes a new one
  // for the peer's next message. Such a channel never learns that its peer has disconnected.
  virtual bool is_connectionless() const { return false; }

 protected:
  LinkState state_ = LinkState::open;
};

class Listener {
 public:
  virtual ~Listener() = default;

  // Returns the channel of a peer that has connected, or null. The peer is not authenticated yet.
  virtual std::unique_ptr<Channel> accept(Activity& activity) = 0;
  virtual void watch(Watchlist& list) = 0;
  virtual int port() const = 0;
};

// Makes channels to other servers. `listen` and `connect` may throw `std::system_error`.
class Transport {
 public:
  virtual ~Transport() = default;

  // Port 0 picks any free port.
  virtual std::unique_ptr<Listener> listen(const std::string& ip, int port) = 0;
  virtual std::unique_ptr<Channel> connect(const std::string& ip, int port, Activity& activity) = 0;
  // After this call, a destroyed channel keeps delivering in the background for up to `seconds`.
  virtual void linger(double /*seconds*/) {}
};

}  // namespace hixl
