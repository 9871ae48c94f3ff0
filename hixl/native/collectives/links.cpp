#include "collectives/links.hpp"

#include <algorithm>
#include <system_error>

namespace hixl {

Links::Links(int rank, std::vector<Peer> peers, std::shared_ptr<Transport> transport,
             std::shared_ptr<Listener> listener, Activity& activity)
    : rank_(rank),
      peers_(std::move(peers)),
      transport_(std::move(transport)),
      listener_(std::move(listener)),
      activity_(activity),
      links_(peers_.size()) {}

Channel* Links::open(int peer, Purpose purpose) {
  Link& link = links_[peer][purpose];
  if (!link.channel) {
    link.channel = transport_->connect(peers_[peer].ip, peers_[peer].port, activity_);
    send_hello(*link.channel, peer, purpose);
    connecting_.emplace_back(peer, purpose);
    ++activity_;
  }
  return find(peer, purpose);
}

void Links::send_hello(Channel& channel, int peer, Purpose purpose) const {
  channel.send(bytes_of(Hello{peers_[peer].mine, rank_, purpose, {}}));
  channel.flush();
}

// Checks a hello's token, in constant time.
bool Links::is_authentic(const Message& message, Hello& hello) const {
  if (!parse(message.header, hello) || hello.purpose >= kNumPurposes) return false;
  if (size_t(hello.rank) >= peers_.size() || hello.rank == rank_) return false;
  std::byte difference = {};
  for (size_t at = 0; at < hello.token.size(); ++at) {
    difference |= hello.token[at] ^ peers_[hello.rank].theirs[at];
  }
  return difference == std::byte{};
}

// Advances a connection that this rank opened. Returns whether nothing is left to do for it. A link
// that fails just stays unready: the coordinator reports a lost rank, and in any other case the
// call times out.
bool Links::connect(int peer, Purpose purpose) {
  Link& link = links_[peer][purpose];
  if (link.is_ready || !link.channel) return true;
  link.channel->flush();
  const Message* const message = link.channel->peek();
  if (rank_ > peer) return false;
  if (!message) return link.channel->state() != LinkState::open;
  Hello hello;
  link.is_ready = is_authentic(*message, hello) && hello.rank == peer;
  link.channel->pop();
  return true;
}

// Reads the hello of an accepted channel. Returns whether the channel can leave `unverified_`.
bool Links::admit(std::unique_ptr<Channel>& accepted) {
  const Message* const message = accepted->peek();
  if (!message) return accepted->state() != LinkState::open;
  Hello hello;
  if (!is_authentic(*message, hello)) return true;
  Link& link = links_[hello.rank][hello.purpose];
  if (hello.rank > rank_) {
    try {
      open(hello.rank, hello.purpose);
    } catch (const std::system_error&) {  // out of descriptors: the peer times out
    }
  } else if (!link.is_ready) {
    accepted->pop();
    send_hello(*accepted, hello.rank, hello.purpose);
    link = {std::move(accepted), true};
  }
  return true;
}

void Links::advance(bool sweeps) {
  std::erase_if(unflushed_, [](Channel* channel) { return channel->flush() == 0; });
  if (!listener_ || (!sweeps && connecting_.empty())) return;
  const size_t max_unverified = 2 * kNumPurposes * peers_.size() + 64;
  for (size_t count = 0; count < max_unverified; ++count) {
    auto accepted = listener_->accept(activity_);
    if (!accepted) break;
    unverified_.push_back(std::move(accepted));
  }
  activity_ += unverified_.remove_if([&](auto& accepted) { return admit(accepted); });
  while (unverified_.size() > max_unverified) unverified_.pop_front();
  activity_ +=
      std::erase_if(connecting_, [&](auto each) { return connect(each.first, each.second); });
}

void Links::send(Channel& channel, Bytes header, std::span<const Bytes> payload) {
  channel.send(header, payload);
  if (channel.flush() != 0 && std::ranges::count(unflushed_, &channel) == 0) {
    unflushed_.push_back(&channel);
  }
}

void Links::watch(Watchlist& list) {
  if (!listener_) return;
  for (Channel* channel : unflushed_) channel->watch(list, false);
  for (const auto& accepted : unverified_) accepted->watch(list, true);
  for (const auto& [peer, purpose] : connecting_) {
    if (Channel* channel = links_[peer][purpose].channel.get()) channel->watch(list, true);
  }
  listener_->watch(list);
}

bool Links::has_delivered() {
  bool has_delivered = true;
  for (auto& of_peer : links_) {
    for (auto& [channel, is_ready] : of_peer) {
      if (!is_ready) continue;
      while (channel->peek()) channel->pop();
      has_delivered &= channel->has_delivered();
    }
  }
  return has_delivered;
}

void Links::drop(int peer) {
  if (size_t(peer) >= links_.size()) return;
  for (Link& link : links_[peer]) {
    std::erase(unflushed_, link.channel.get());
    link = {};
  }
}

void Links::linger(double seconds) {
  for (const auto& [peer, purpose] : connecting_) {
    if (!links_[peer][purpose].is_ready) links_[peer][purpose] = {};
  }
  if (transport_) transport_->linger(seconds);
}

}  // namespace hixl
