// A rank's channels to the peers that it reaches over the network. Each is made on first use.
//
// A pair of ranks has one channel for collectives, which is read only when a message is expected,
// and one for sends and receives, which is always emptied. So neither holds the other up.
//
// The lower rank dials. A higher one that needs the channel dials too, but only to ask for that
// call. The first message each way is a *hello*, with a token that proves the job's secret.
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
    Token mine, theirs;  // what I show it, and what it must show me
  };

  // On one server there is no transport, no listener and no peer.
  Links(int rank, std::vector<Peer> peers, std::shared_ptr<Transport> transport,
        std::shared_ptr<Listener> listener, Activity& activity);

  // Null until it is connected and authenticated. `open` also sets about that.
  Channel* find(int peer, Purpose purpose) const {
    const Link& link = links_[peer][purpose];
    return link.is_ready ? link.channel.get() : nullptr;
  }
  Channel* open(int peer, Purpose purpose);

  // Sends, and goes on flushing in `advance` if not all of it leaves at once.
  void send(Channel& channel, Bytes header, std::span<const Bytes> payload);
  bool is_flushed() const { return unflushed_.empty(); }

  void advance(bool sweeps);
  void watch(Watchlist& list);

  // For closing. It discards whatever has come, since peers may be waiting for the same.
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
    std::unique_ptr<Channel> channel;  // of a higher rank: its request, until the call comes
    bool is_ready = false;
  };

  bool connect(int peer, Purpose purpose);
  bool admit(std::unique_ptr<Channel>& stranger);
  void greet(Channel& channel, int peer, Purpose purpose) const;
  bool is_genuine(const Message& message, Hello& hello) const;

  const int rank_;
  const std::vector<Peer> peers_;
  const std::shared_ptr<Transport> transport_;
  const std::shared_ptr<Listener> listener_;
  Activity& activity_;

  std::vector<std::array<Link, kNumPurposes>> links_;
  std::vector<std::pair<int, Purpose>> connecting_;
  std::list<std::unique_ptr<Channel>> strangers_;  // oldest first
  std::vector<Channel*> unflushed_;
};

}  // namespace hixl
