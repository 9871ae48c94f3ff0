// A rank's channels to the peers that it reaches over the network. Each is made on first use.
//
// A pair of ranks has two channels, so that neither kind of traffic blocks the other. The channel
// for collectives is read only when a message is expected. The channel for sends and receives is
// always read.
//
// The lower rank opens the connection. If the higher rank needs the channel first, it opens a
// temporary connection only to ask the lower rank to connect. The first message in each direction
// is a *hello*, with a token that proves that the sender knows the job's secret.
#pragma once

#include <array>
#include <list>

#include "transport/channel.hpp"

namespace hixl {

class Links {
 public:
  enum Purpose : uint8_t { kCollectives, kMessages, kNumPurposes };
  using Token = std::array<std::byte, 16>;
  struct Peer {
    std::string ip;
    int port;
    Token mine, theirs;  // the token that this rank sends, and the token that it expects
  };

  // A group on one server has no transport, no listener and no peers.
  Links(int rank, std::vector<Peer> peers, std::shared_ptr<Transport> transport,
        std::shared_ptr<Listener> listener, Activity& activity);

  // Both return null until the channel is connected and authenticated. `open` also starts to
  // connect.
  Channel* find(int peer, Purpose purpose) const {
    const Link& link = links_[peer][purpose];
    return link.is_ready ? link.channel.get() : nullptr;
  }
  Channel* open(int peer, Purpose purpose);

  // Sends a message. If a part of it stays in the backlog, `advance` flushes it later.
  void send(Channel& channel, Bytes header, std::span<const Bytes> payload);
  bool is_flushed() const { return unflushed_.empty(); }

  void advance(bool sweeps);
  void watch(Watchlist& list);

  // These are for closing. `has_delivered` discards incoming messages, because peers that are also
  // closing may be waiting for their own messages to be read.
  bool has_delivered();
  void drop(int peer);
  void linger(double seconds);

 private:
  struct Hello {
    Token token;
    int32_t rank;
    Purpose purpose;
    uint8_t unused[3];
  };
  struct Link {
    std::unique_ptr<Channel> channel;  // on the higher rank, at first the temporary connection
    bool is_ready = false;
  };

  bool connect(int peer, Purpose purpose);
  bool admit(std::unique_ptr<Channel>& accepted);
  void send_hello(Channel& channel, int peer, Purpose purpose) const;
  bool is_authentic(const Message& message, Hello& hello) const;

  const int rank_;
  const std::vector<Peer> peers_;
  const std::shared_ptr<Transport> transport_;
  const std::shared_ptr<Listener> listener_;
  Activity& activity_;

  std::vector<std::array<Link, kNumPurposes>> links_;
  std::vector<std::pair<int, Purpose>> connecting_;
  std::list<std::unique_ptr<Channel>> unverified_;  // accepted; oldest first
  std::vector<Channel*> unflushed_;
};

}  // namespace hixl
