#include "engine/server.hpp"

namespace hixl {
namespace {

// A correct peer stays far below these limits. The server stops reading from a peer that exceeds
// one, until the peer is below it again.
constexpr size_t kMaxControls = 2 * kMaxUnanswered, kMaxBacklogBytes = 1 << 20;

}  // namespace

EngineServer::EngineServer(std::shared_ptr<Transport> transport, std::shared_ptr<Listener> listener,
                           Signal& signal)
    : transport_(std::move(transport)), listener_(std::move(listener)), signal_(signal) {
  progress.start();
}

void EngineServer::advance(bool sweeps) {
  if (!listener_) return;
  const bool has_connectionless =
      connections_.empty() || connections_.begin()->second.channel->is_connectionless();
  while (sweeps || has_connectionless) {
    auto channel = listener_->accept(progress.activity);
    if (!channel) break;
    connections_[next_id_++].channel = std::move(channel);
  }
  for (auto next = connections_.begin(); next != connections_.end();) {
    auto& [id, connection] = *next;
    Channel& channel = *connection.channel;
    bool is_over;
    try {
      size_t count = 0;
      while (count < kMaxUnanswered && serve(id, connection)) ++count;
      const bool is_idle = count == 0 && !connection.is_held_back && connection.num_controls == 0;
      is_over = is_idle && (channel.state() != LinkState::open ||
                            (channel.is_connectionless() && !channel.peek()));
    } catch (const std::exception&) {  // out of memory: drop this peer, and keep serving the others
      is_over = true;
    }
    next = is_over ? connections_.erase(next) : std::next(next);
  }
}

// Returns whether it has completed one request.
bool EngineServer::serve(uint64_t id, Connection& connection) {
  Channel& channel = *connection.channel;
  connection.is_held_back =
      channel.flush() > kMaxBacklogBytes || connection.num_controls >= kMaxControls;
  const Message* const message = connection.is_held_back ? nullptr : channel.peek();
  if (!message) return false;
  RequestHeader header = {};
  if (!parse(message->header, header) || header.kind > RequestKind::write) {
    channel.send(bytes_of(AnswerHeader{ReplyCode::malformed, header.serial}));
  } else if (header.kind != RequestKind::control) {
    if (!serve_transfer(connection, *message, header)) return false;
  } else {
    const std::byte* const data = channel.view();
    if (!data) return false;
    controls_.push_back({id, header.serial, {data, data + message->nbytes}});
    ++connection.num_controls;
    signal_.raise();
  }
  channel.pop();
  return true;
}

// Validates a read or a write, and fills `extents_`.
ReplyCode EngineServer::check(const Message& message, const RequestHeader& header) {
  const Bytes extents = message.header.subspan(sizeof header);
  const size_t count = extents.size() / sizeof(Extent);
  if (extents.size() % sizeof(Extent) != 0 || count > Blocks::kMaxPerBatch)
    return ReplyCode::malformed;
  const auto region = regions_.find(header.token);
  if (region == regions_.end()) return ReplyCode::stale;
  const Window& window = *region->second.window;
  const bool writes = header.kind == RequestKind::write;
  if (writes && !region->second.writable) return ReplyCode::read_only;

  extents_.resize(count);
  size_t nbytes = 0;
  for (size_t index = 0; index < count; ++index) {
    parse(extents.subspan(index * sizeof(Extent)), extents_[index]);
    if (!window.holds(extents_[index].offset, extents_[index].nbytes)) return ReplyCode::outside;
    nbytes += extents_[index].nbytes;
  }
  if (nbytes > Blocks::kBatchBytes || message.nbytes != (writes ? nbytes : 0))
    return ReplyCode::size_mismatch;
  return ReplyCode::accepted;
}

// A write that has arrived only in part is validated again when more of it arrives.
bool EngineServer::serve_transfer(Connection& connection, const Message& message,
                                  const RequestHeader& header) {
  Channel& channel = *connection.channel;
  const bool reads = header.kind == RequestKind::read;
  if (reads && channel.flush() != 0) {
    return !(connection.is_held_back = true);
  }
  AnswerHeader answer = {check(message, header), header.serial};
  if (answer.code != ReplyCode::accepted) return channel.send(bytes_of(answer)), true;

  const Window& window = *regions_.at(header.token).window;
  const GateGuard guard(*window.gate);
  parts_.clear();
  if (!guard) {
    answer.code = ReplyCode::stale;
  } else if (reads) {
    for (const auto [offset, nbytes] : extents_) parts_.emplace_back(window.data + offset, nbytes);
  } else if (!read_into_window(channel, message, window, extents_)) {
    return false;
  }
  channel.send(bytes_of(answer), parts_);
  return true;
}

void EngineServer::answer(uint64_t id, uint64_t serial, Bytes message) {
  const auto found = connections_.find(id);
  if (found == connections_.end()) return;
  Connection& connection = found->second;
  connection.channel->send(bytes_of(AnswerHeader{ReplyCode::accepted, serial}), message);
  --connection.num_controls, ++progress.activity;
}

void EngineServer::watch(Watchlist& list) {
  if (!listener_) return;
  for (auto& [id, connection] : connections_)
    connection.channel->watch(list, !connection.is_held_back);
  listener_->watch(list);
}

void EngineServer::close(double linger_s) {
  progress.stop();
  Caller plain;
  const Progress::Lock lock(progress, plain);
  if (!listener_) return;
  const auto until = Clock::now() + std::chrono::duration<double>(linger_s);
  for (auto& [id, connection] : connections_) {
    while (!connection.channel->has_delivered() && Clock::now() < until) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  transport_->linger(linger_s);
  connections_.clear(), regions_.clear(), listener_.reset(), transport_.reset();
  progress.close_descriptors();
}

}  // namespace hixl
