// A channel carries ordered messages between this process and one peer. Collectives, sends and
// receives, MoE and the engine's remote path all move their bytes through this interface.
//
// A message is a short *header* and a *payload*. No call blocks, and none is thread-safe: a
// `Progress` (progress.hpp) supplies the lock and the waiting.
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

// Rises whenever anything moves. A thread goes to sleep only while it stands still.
using Activity = uint64_t;

// What a thread sleeps on.
struct Watchlist {
  std::vector<pollfd> fds;
  bool is_ready = false;  // there is something to do already

  void add(int fd, short events) { fds.push_back({fd, events, 0}); }
};

struct Message {
  Bytes header;
  size_t nbytes = 0;  // of the payload
  size_t unread = 0;  // of the payload
};

enum class LinkState : uint8_t {
  open,     // or still connecting
  refused,  // nothing listens at the address
  hung_up,
  broken,  // the peer does not keep to the wire format or its limits
};

class Channel {
 public:
  static constexpr size_t kMaxHeaderBytes = 16 << 10;

  virtual ~Channel() = default;

  // Always takes the whole message, so the caller may reuse its memory at once. What cannot leave
  // now is copied into the *backlog*, which has no limit of its own. The header is not empty.
  // Messages to a peer that has gone are dropped.
  virtual void send(Bytes header, std::span<const Bytes> payload) = 0;
  void send(Bytes header, Bytes payload = {}) { send(header, {&payload, 1}); }
  // Passes on as much of the backlog as it can. Returns the bytes that remain.
  virtual size_t flush() = 0;
  // Whether a message of this size is likely to leave without going through the backlog.
  virtual bool has_room(size_t) { return flush() == 0 && state_ == LinkState::open; }
  // Whether closing the channel now would lose nothing that was sent.
  virtual bool has_delivered() { return flush() == 0; }

  // The oldest message, once its header has come, or null. It stays the same until `pop`.
  virtual const Message* peek() = 0;
  // Copies the next bytes of its payload, as many as have come and fit. Returns their number.
  virtual size_t read(MutableBytes target) = 0;
  // The unread part of its payload, valid until `read` or `pop`; null until all of it has come.
  virtual const std::byte* view() = 0;
  // Ends the message, and discards whatever of it is unread.
  virtual void pop() = 0;

  // Arranges for a sleeper to wake when there is new room for sending, or if `reads`, when more
  // has come. The caller must try once more between this and going to sleep.
  virtual void watch(Watchlist& list, bool reads) = 0;

  // Messages that came whole can still be read when this is no longer `open`.
  LinkState state() const { return state_; }
  // If so, an accepted channel may be destroyed while it is idle: the listener makes a new one for
  // the peer's next message. Such a channel never learns that its peer has gone.
  virtual bool is_connectionless() const { return false; }

 protected:
  LinkState state_ = LinkState::open;
};

class Listener {
 public:
  virtual ~Listener() = default;

  // A peer that has dialled, or null. Nothing has authenticated it.
  virtual std::unique_ptr<Channel> accept(Activity& activity) = 0;
  virtual void watch(Watchlist& list) = 0;
  virtual int port() const = 0;
};

// Makes channels to other servers. Both calls throw `std::system_error`.
class Transport {
 public:
  virtual ~Transport() = default;

  // Port 0 is any that is free.
  virtual std::unique_ptr<Listener> listen(const std::string& ip, int port) = 0;
  virtual std::unique_ptr<Channel> dial(const std::string& ip, int port, Activity& activity) = 0;
  // From now on, what a destroyed channel has yet to deliver gets this long in the background.
  virtual void linger(double /*seconds*/) {}
};

}  // namespace hixl
