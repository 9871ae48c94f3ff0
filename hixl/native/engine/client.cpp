#include "engine/client.hpp"

namespace hixl {

namespace {
constexpr size_t kWindowBytes = 4 << 20;
}

bool EngineLink::post(Exchange& exchange) {
  const bool is_too_long = !exchange.message.empty() && waiting_bytes_ >= kMaxWaitingBytes;
  if (num_waiting_ >= kMaxWaiting || is_too_long) return false;
  exchange.id = ++next_id_;
  exchange.count = exchange.blocks ? exchange.blocks->num_batches() : 1;
  exchange.position = queue_of(exchange).insert(queue_of(exchange).end(), &exchange);
  ++num_waiting_, waiting_bytes_ += exchange.message.size(), ++activity_;
  try {
    channel_ ? send_more() : finish(exchange, Task::kFailed, Exchange::kLinkEnded);
  } catch (const std::exception&) {
    end(LinkState::disconnected);
  }
  return true;
}

void EngineLink::cancel(Exchange& exchange) {
  if (exchange.state() == Task::kRunning) finish(exchange, Task::kFailed, Exchange::kCancelled);
}

void EngineLink::finish(Exchange& exchange, Task::State state, Exchange::Failure failure) {
  if (exchange.num_sent < exchange.count) queue_of(exchange).erase(exchange.position);
  for (Unanswered& request : unanswered_) {
    if (request.exchange == &exchange) request.exchange = nullptr;
  }
  --num_waiting_, waiting_bytes_ -= exchange.message.size(), ++activity_;
  if (state == Task::kSucceeded && exchange.entry) exchange.entry->end(kSucceeded);
  exchange.failure = failure;
  exchange.end(state);
}

bool EngineLink::is_writing(uint64_t exchange_id) const {
  return std::ranges::any_of(unanswered_, [&](const Unanswered& request) {
    return request.exchange_id == exchange_id && request.kind == RequestKind::write;
  });
}

void EngineLink::end(LinkState state) {
  if (!channel_) return;
  channel_.reset();
  state_ = state, ++activity_;
  for (auto& queue : queues_) {
    while (!queue.empty()) finish(*queue.front(), Task::kFailed, Exchange::kLinkEnded);
  }
  for (const Unanswered& request : unanswered_) {
    if (request.exchange) finish(*request.exchange, Task::kFailed, Exchange::kLinkEnded);
  }
  signal_.raise();
}

void EngineLink::advance() {
  if (!channel_) return;
  try {
    size_t count = 0;
    for (; count < kMaxUnanswered && channel_; ++count) {
      const Message* const message = channel_->peek();
      if (!message || !take_answer(*message)) break;
      if (unanswered_.empty()) return send_more();
    }
    if (!channel_) return;
    if (count == 0 && channel_->state() != LinkState::open) return end(channel_->state());
    send_more();
  } catch (const std::exception&) {  // out of memory
    end(LinkState::disconnected);
  }
}

void EngineLink::watch(Watchlist& list) {
  if (channel_) channel_->watch(list, true);
}

void EngineLink::send_more() {
  channel_->flush();
  while (unanswered_.size() < kMaxUnanswered && window_bytes_ < kWindowBytes) {
    const auto& queue = queues_[queues_[0].empty()];
    if (queue.empty() || !channel_->has_room(Blocks::kBatchBytes)) return;
    send_request(*queue.front());
  }
}

// Fills `local_` and `remote_` with the extents of one batch. Returns their size in bytes.
size_t EngineLink::split(const Exchange& exchange, size_t batch) {
  Block pieces[Blocks::kMaxPerBatch];
  size_t nbytes = 0;
  local_.clear(), remote_.clear();
  for (const Block& piece : exchange.blocks->batch(batch, pieces)) {
    local_.push_back({piece.local, piece.nbytes}), remote_.push_back({piece.remote, piece.nbytes});
    nbytes += piece.nbytes;
  }
  return nbytes;
}

void EngineLink::send_request(Exchange& exchange) {
  const RequestHeader header = {exchange.kind, ++next_serial_, exchange.token};
  size_t nbytes = exchange.message.size();
  if (exchange.kind == RequestKind::control) {
    channel_->send(bytes_of(header), exchange.message);
  } else {
    const GateGuard guard(*exchange.local->gate);
    if (!guard) return finish(exchange, Task::kFailed, Exchange::kLocalClosed);
    if (!exchange.remote_gate->is_open())
      return finish(exchange, Task::kFailed, Exchange::kRemoteClosed);
    nbytes = split(exchange, exchange.num_sent);
    const Bytes extents = std::as_bytes(std::span(remote_));
    header_.assign(bytes_of(header).begin(), bytes_of(header).end());
    header_.insert(header_.end(), extents.begin(), extents.end());
    parts_.clear();
    for (const Extent& extent : local_) {
      if (exchange.kind == RequestKind::write)
        parts_.emplace_back(exchange.local->data + extent.offset, extent.nbytes);
    }
    channel_->send(header_, parts_);
  }
  unanswered_.push_back(
      {header.serial, exchange.id, &exchange, exchange.kind, exchange.num_sent, nbytes});
  window_bytes_ += nbytes;
  if (++exchange.num_sent == exchange.count) queue_of(exchange).erase(exchange.position);
}

// Returns whether the message has been consumed.
bool EngineLink::take_answer(const Message& message) {
  AnswerHeader header;
  auto request = unanswered_.end();
  if (parse(message.header, header))
    request = std::ranges::find(unanswered_, header.serial, &Unanswered::serial);
  if (request == unanswered_.end() || header.code > ReplyCode::malformed)
    return end(LinkState::broken), false;

  if (header.code == ReplyCode::accepted) {
    const size_t expected = request->kind == RequestKind::read ? request->nbytes : 0;
    if (request->kind != RequestKind::control && message.nbytes != expected)
      return end(LinkState::broken), false;
    if (request->exchange && !take_bytes(message, *request)) return false;
  }
  channel_->pop();
  Exchange* const exchange = request->exchange;
  window_bytes_ -= request->nbytes;
  unanswered_.erase(request);
  if (!exchange) return true;
  exchange->code = header.code;
  if (header.code != ReplyCode::accepted) {
    finish(*exchange, Task::kFailed, Exchange::kRefused);
  } else if (++exchange->num_answered == exchange->count) {
    finish(*exchange, Task::kSucceeded);
  }
  return true;
}

// Reads the payload of an accepted request. Returns false if more of it must still arrive.
bool EngineLink::take_bytes(const Message& message, const Unanswered& request) {
  Exchange& exchange = *request.exchange;
  if (request.kind == RequestKind::write) return true;
  if (request.kind == RequestKind::control) {
    const std::byte* const data = channel_->view();
    if (data) exchange.answer.assign(data, data + message.nbytes);
    return data;
  }
  const GateGuard guard(*exchange.local->gate);
  if (!guard) return finish(exchange, Task::kFailed, Exchange::kLocalClosed), true;
  if (!exchange.remote_gate->is_open())
    return finish(exchange, Task::kFailed, Exchange::kRemoteClosed), true;
  split(exchange, request.batch);
  return read_into_window(*channel_, message, *exchange.local, local_);
}

std::shared_ptr<EngineLink> EngineClient::connect(Transport& transport, const std::string& ip,
                                                  int port) {
  auto link = std::make_shared<EngineLink>(transport.connect(ip, port, progress.activity), signal_,
                                           progress.activity);
  is_closed_ ? link->end(LinkState::disconnected) : links_.push_back(link);
  ++progress.activity;
  return link;
}

void EngineClient::advance(bool sweeps) {
  for (const auto& link : links_) {
    if (sweeps || link->is_busy()) link->advance();
  }
  if (sweeps) std::erase_if(links_, [](auto& link) { return link->state() != LinkState::open; });
}

void EngineClient::watch(Watchlist& list) {
  for (const auto& link : links_) link->watch(list);
}

bool EngineClient::is_busy() const { return std::ranges::any_of(links_, &EngineLink::is_busy); }

void EngineClient::close() {
  progress.stop();
  Caller plain;
  const Progress::Lock lock(progress, plain);
  for (const auto& link : std::exchange(links_, {})) link->end(LinkState::disconnected);
  is_closed_ = true;
  progress.close_descriptors();
}

}  // namespace hixl
