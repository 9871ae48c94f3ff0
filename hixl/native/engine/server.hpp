// The server side of an engine. Its progress thread answers reads and writes without Python, and
// queues control messages for Python to answer. It keeps no session state for its clients.
//
// Hold the lock of `progress` for every call, unless a comment says otherwise.
#pragma once

#include <map>
#include <unordered_map>

#include "engine/wire.hpp"
#include "transport/progress.hpp"

namespace hixl {

class EngineServer final : Progress::Client {
 public:
  struct Control {
    uint64_t connection, serial;
    std::vector<std::byte> message;
  };

  // The server raises `signal` when it has queued a control message.
  EngineServer(std::shared_ptr<Transport> transport, std::shared_ptr<Listener> listener,
               Signal& signal);
  ~EngineServer() { progress.stop(); }

  // `writable` says whether peers may write. It can be false for a window that this process writes.
  void add(uint64_t token, const Window& window, bool writable) {
    regions_[token] = {&window, writable && window.writable};
  }
  void remove(uint64_t token) { regions_.erase(token); }

  std::vector<Control> take_controls() { return std::exchange(controls_, {}); }
  void answer(uint64_t connection, uint64_t serial, Bytes message);

  // Waits up to `linger_s` for the last answers to be delivered. Call this without the lock.
  void close(double linger_s);

  Progress progress{*this, -1};

 private:
  struct Region {
    const Window* window;
    bool writable;
  };
  struct Connection {
    std::unique_ptr<Channel> channel;
    size_t num_controls = 0;    // control messages that Python has not answered yet
    bool is_held_back = false;  // not read until the peer has received more of its answers
  };

  void advance(bool sweeps) override;
  void watch(Watchlist& list) override;
  bool is_busy() const override { return true; }
  bool should_spin() const override { return true; }

  bool serve(uint64_t id, Connection& connection);
  bool serve_transfer(Connection& connection, const Message& message, const RequestHeader& header);
  ReplyCode check(const Message& message, const RequestHeader& header);

  std::shared_ptr<Transport> transport_;
  std::shared_ptr<Listener> listener_;
  Signal& signal_;
  std::unordered_map<uint64_t, Region> regions_;
  std::map<uint64_t, Connection> connections_;
  uint64_t next_id_ = 0;
  std::vector<Control> controls_;
  std::vector<Extent> extents_;
  std::vector<Bytes> parts_;
};

}  // namespace hixl
