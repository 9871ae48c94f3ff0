#include "collectives/messenger.hpp"

#include <thread>

namespace hixl {

Messenger::Messenger(const Topology& topology, const Table& table, Rings rings, Links& links,
                     Lockstep& lockstep, PeerMemory& memory, const WaitTimes& wait_times,
                     Activity& activity)
    : topology_(topology),
      table_(table),
      rings_(std::move(rings)),
      links_(links),
      lockstep_(lockstep),
      memory_(memory),
      wait_times_(wait_times),
      activity_(activity),
      pairs_(topology.size) {
  for (int peer = 0; peer < topology.size; ++peer) {
    pairs_[peer].peer = peer, pairs_[peer].credit = kCreditBytes;
    if (topology.is_local(peer)) pairs_[peer].ring = rings_.channels[topology.index_of[peer]].get();
  }
}

// Starts the sends before the receives, so that they are sent even if a receive fails.
void Messenger::post(Batch& batch) {
  if (batch.transfers.empty()) return batch.end(Task::kSucceeded);
  if (num_pending_ + batch.transfers.size() > kMaxPending) {
    return batch.failure = Batch::kTooMany, batch.end(Task::kFailed);
  }
  const Ticks now = ticks();
  for (Transfer& transfer : batch.transfers) {
    transfer.batch = &batch, transfer.posted = transfer.moved = now;
    const bool is_from_any = transfer.peer == Transfer::kAnyPeer;
    ++(is_from_any ? num_from_any_ : pairs_[transfer.peer].num_pending);
    if (!is_from_any) transfer.entry.begin(now);
  }
  batch.num_pending = batch.transfers.size(), num_pending_ += batch.num_pending, ++activity_;
  lockstep_.note_core();
  try {
    if (broken_reason_) throw std::runtime_error(*broken_reason_);
    for (const bool sends : {true, false}) {
      for (Transfer& transfer : batch.transfers) {
        if (transfer.is_send != sends || batch.state() != Task::kRunning) continue;
        sends ? start_send(transfer) : start_receive(transfer);
      }
    }
  } catch (const std::exception& error) {
    fail_all(Batch::kBroken, error.what());
    if (batch.state() == Task::kRunning) fail(batch, Batch::kBroken, error.what());
  }
}

void Messenger::cancel(Batch& batch) {
  if (batch.state() == Task::kRunning) fail(batch, Batch::kCancelled, "");
}

// An exception may have interrupted the protocol at any point, so the messenger is unusable after
// this.
void Messenger::fail_all(Batch::Failure failure, const std::string& reason) {
  broken_reason_ = reason;
  const auto empty = [&](Queue& queue) {
    while (!queue.empty()) fail(*queue.begin()->second, failure, reason);
  };
  empty(posted_);
  for (Pair& pair : pairs_) {
    for (Queue* queue : {&pair.unsent, &pair.offered, &pair.pulled, &pair.flushing, &pair.receiving,
                         &pair.copying}) {
      empty(*queue);
    }
  }
}

Channel* Messenger::channel_of(const Pair& pair) const {
  return pair.ring ? pair.ring : links_.find(pair.peer, Links::kMessages);
}

void Messenger::activate(Pair& pair) {
  if (!std::exchange(pair.is_active, true)) active_.push_back(&pair);
}

void Messenger::advance(bool sweeps) {
  if (broken_reason_) return active_.clear();
  try {
    if (sweeps || num_from_any_ != 0) {
      for (Pair& pair : pairs_) advance(pair, sweeps);
    } else {
      for (size_t index = 0; index < active_.size(); ++index) advance(*active_[index], false);
    }
    std::erase_if(active_, [&](Pair* pair) {
      Channel* const channel = channel_of(*pair);
      pair->is_active = pair->num_pending != 0 || (channel && channel->flush() != 0);
      return !pair->is_active;
    });
  } catch (const std::exception& error) {
    fail_all(Batch::kBroken, error.what());
  }
}

// A message that has no receive yet stays in its channel, so that a later receive needs only one
// copy. Only a sweep moves such a message to `unmatched_`.
void Messenger::advance(Pair& pair, bool sweeps) {
  constexpr int kMessagesPerTurn = 1024;
  Channel* const channel = channel_of(pair);
  if (!channel) return;
  for (int count = 0; count < kMessagesPerTurn; ++count) {
    if (!sweeps && pair.num_pending == 0 && num_from_any_ == 0) break;
    const Message* const message = channel->peek();
    if (!message || !deliver(pair, *channel, *message)) break;
  }
  if (pair.num_pending == 0) return;
  push(pair, *channel);
  if (!pair.copying.empty()) copy_loan(pair);
}

// Handles one message. Returns whether the caller should continue with the next one.
bool Messenger::deliver(Pair& pair, Channel& channel, const Message& message) {
  const auto broken = [&] {
    return std::runtime_error("rank " + std::to_string(pair.peer) + " sent a malformed message");
  };
  Header header;
  if (!parse(message.header, header) || header.kind > Kind::refuse) throw broken();
  if (header.kind == Kind::data) return on_data(pair, channel, message, header.id);
  if (message.nbytes > kAheadBytes) throw broken();
  const std::byte* const payload = message.nbytes ? channel.view() : nullptr;
  if (message.nbytes && !payload) return false;

  const auto text = [](Bytes bytes) {
    return std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  };
  switch (header.kind) {
    case Kind::eager:
    case Kind::envelope:
    case Kind::loan:
      on_envelope(pair,
                  {header, text(message.header.subspan(sizeof header)), {payload, message.nbytes}});
      break;
    case Kind::pull: on_pull(pair, header); break;
    case Kind::copying:
      if (Transfer* const send = find(pair.offered, header.id)) send->moved = ticks();
      break;
    case Kind::refund: pair.credit += header.number; break;
    case Kind::retract: on_retract(pair, header); break;
    case Kind::refuse:
      for (Queue* queue : {&pair.offered, &pair.pulled}) {
        if (Transfer* const send = find(*queue, header.id)) {
          const std::string mismatch(text({payload, message.nbytes}));
          fail(*send, mismatch.empty() ? Batch::kCancelledByPeer : Batch::kMismatch, mismatch);
        }
      }
      break;
    case Kind::data: break;
  }
  channel.pop(), ++pair.num_received;
  return true;
}

void Messenger::send_message(Pair& pair, Header header, Bytes payload, std::string_view dtype) {
  std::byte bytes[sizeof header + Transfer::kMaxDtypeBytes];
  std::memcpy(bytes, &header, sizeof header);
  std::ranges::copy(std::as_bytes(std::span(dtype)), bytes + sizeof header);
  Channel& channel = *channel_of(pair);
  channel.send({bytes, sizeof header + dtype.size()}, payload);
  ++pair.num_sent;
  if (channel.flush() != 0) activate(pair);
}

void Messenger::watch(Watchlist& list) {
  if (broken_reason_) return;
  for (Pair& pair : pairs_) {
    // A socket is always watched. An idle ring is not: its writer wakes the reader when it is full.
    const bool reads = !pair.ring || pair.num_pending != 0 || num_from_any_ != 0;
    Channel* const channel = channel_of(pair);
    if (channel && (reads || pair.is_active)) channel->watch(list, reads);
  }
}

bool Messenger::should_spin() const {
  return std::ranges::none_of(active_,
                              [&](const Pair* pair) {
                                return !pair->ring ||
                                       lockstep_.may_need_my_core(topology_.index_of[pair->peer]);
                              }) &&
         num_from_any_ == 0;
}

Ticks Messenger::last_moved(const Transfer& transfer) const {
  if (transfer.queue == &posted_) return transfer.moved;
  const Pair& pair = pairs_[transfer.peer];
  return transfer.queue == &pair.offered ? transfer.moved : std::max(transfer.moved, pair.moved);
}

uint64_t Messenger::num_delivered(int peer) {
  Channel* const channel = channel_of(pairs_[peer]);
  return channel && channel->flush() == 0 ? pairs_[peer].num_sent : 0;
}

void Messenger::move_to(Transfer& transfer, Queue& queue, Transfer::Key key) {
  if (transfer.queue) transfer.queue->erase(transfer.position);
  transfer.queue = nullptr;
  transfer.position = queue.emplace_hint(queue.end(), key, &transfer);
  if (transfer.position->second != &transfer) throw std::runtime_error("a peer repeated a message");
  transfer.queue = &queue;
  if (transfer.peer != Transfer::kAnyPeer) activate(pairs_[transfer.peer]);
}

Transfer* Messenger::find(const Queue& queue, uint64_t id) {
  const auto found = queue.find({0, 0, id});
  return found == queue.end() ? nullptr : found->second;
}

void Messenger::release(Transfer& transfer) {
  if (transfer.queue) std::exchange(transfer.queue, nullptr)->erase(transfer.position);
  if (std::exchange(transfer.has_sent_ahead, false)) --pairs_[transfer.peer].num_sent_ahead;
  --(transfer.peer == Transfer::kAnyPeer ? num_from_any_ : pairs_[transfer.peer].num_pending);
  --num_pending_, --transfer.batch->num_pending, ++activity_;
  transfer.batch = nullptr;
}

void Messenger::finish(Transfer& transfer) {
  Batch& batch = *transfer.batch;
  if (transfer.delay_s > 0)
    std::this_thread::sleep_for(std::chrono::duration<double>(transfer.delay_s));
  record(transfer, true);
  release(transfer);
  if (batch.num_pending == 0) batch.end(Task::kSucceeded);
}

void Messenger::fail(Transfer& transfer, Batch::Failure failure, std::string reason) {
  transfer.batch->failed_index = &transfer - transfer.batch->transfers.data();
  fail(*transfer.batch, failure, std::move(reason));
}

// The trace entries stay open. The supervisor ends them when it turns the failure into an error.
void Messenger::fail(Batch& batch, Batch::Failure failure, std::string reason) {
  batch.failure = failure, batch.reason = std::move(reason);
  for (Transfer& transfer : batch.transfers) {
    if (!transfer.batch) continue;
    withdraw(transfer);
    record(transfer, false);
    release(transfer);
  }
  batch.end(Task::kFailed);
}

// Notifies the peer that a transfer is cancelled, if the peer already knows of the transfer.
void Messenger::withdraw(Transfer& transfer) try {
  if (transfer.peer == Transfer::kAnyPeer) return;
  Pair& pair = pairs_[transfer.peer];
  if (transfer.queue == &pair.offered || transfer.queue == &pair.pulled) {
    if (pair.ring) pair.ring->retract();
    send_message(pair, {Kind::retract, transfer.id, transfer.tag, 0, 0});
  } else if (transfer.queue == &pair.receiving || transfer.queue == &pair.copying) {
    send_message(pair, {Kind::refuse, transfer.id, transfer.tag, 0, 0});
  }
} catch (const std::exception&) {  // there is no memory for the message, so the peer times out
}

void Messenger::record(Transfer& transfer, bool has_succeeded) {
  Entry& entry = transfer.entry;
  const Ticks now = ticks();
  const double waited_s = (now - transfer.posted) * tick_s_;
  const bool is_timed = has_succeeded && !transfer.is_send;
  if (transfer.is_send || transfer.sent != 0) entry.operation.sequence = transfer.id;
  if (waited_s >= WaitTimes::kNoticeableS) {
    double transit_s = 0;
    if (is_timed) {
      transit_s = pairs_[transfer.peer].ring ? (now - transfer.sent) * tick_s_
                                             : (wait_times_.job_time_ns() - transfer.sent) * 1e-9;
    }
    entry.add_wait(entry.operation.peer, waited_s, std::clamp(transit_s, 0.0, waited_s),
                   is_timed ? transfer.data.nbytes : 0);
  }
  if (has_succeeded) entry.end(kSucceeded, now);
}

}  // namespace hixl
