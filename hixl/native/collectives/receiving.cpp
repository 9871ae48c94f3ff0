// The receiver's half of messenger.hpp.
#include "collectives/messenger.hpp"

namespace hixl {
namespace {

[[noreturn]] void throw_size_error(int peer) {
  throw std::runtime_error("the bytes from rank " + std::to_string(peer) +
                           " do not match the announced size");
}

// Returns the first entry with this tag and peer, or `map.end()`.
auto first_of(auto& map, int64_t tag, int peer) {
  const auto found = map.lower_bound({tag, peer, 0});
  const bool fits = found != map.end() && found->first.tag == tag && found->first.peer == peer;
  return fits ? found : map.end();
}

}  // namespace

// Sends and receives with the same tag are matched in the order in which they were posted.
void Messenger::start_receive(Transfer& receive) {
  auto oldest = first_of(unmatched_, receive.tag, receive.peer);
  if (receive.peer == Transfer::kAnyPeer) {
    for (auto next = unmatched_.lower_bound({receive.tag, 0, 0});
         next != unmatched_.end() && next->first.tag == receive.tag;
         next = unmatched_.lower_bound({receive.tag, next->first.peer + 1, 0})) {
      if (oldest == unmatched_.end() || next->second.arrival < oldest->second.arrival)
        oldest = next;
    }
  }
  if (oldest == unmatched_.end()) {
    return move_to(receive, posted_, {receive.tag, receive.peer, next_order_++});
  }
  const auto& [header, dtype, payload, arrival] = oldest->second;
  if (match(pairs_[oldest->first.peer], {header, dtype, payload}, receive))
    unmatched_.erase(oldest);
}

Transfer* Messenger::oldest_receive(int64_t tag, int peer) const {
  auto oldest = first_of(posted_, tag, peer);
  if (num_from_any_ != 0) {
    const auto from_any = first_of(posted_, tag, Transfer::kAnyPeer);
    const bool has_both = oldest != posted_.end() && from_any != posted_.end();
    if (oldest == posted_.end() || (has_both && from_any->first.id < oldest->first.id))
      oldest = from_any;
  }
  return oldest == posted_.end() ? nullptr : oldest->second;
}

void Messenger::on_envelope(Pair& pair, const Envelope& envelope) {
  const auto& [header, dtype, payload] = envelope;
  while (Transfer* const receive = oldest_receive(header.tag, pair.peer)) {
    if (match(pair, envelope, *receive)) return;
  }
  unmatched_.try_emplace(
      {header.tag, pair.peer, header.id},
      Unmatched{header, std::string(dtype), {payload.begin(), payload.end()}, next_order_++});
}

// Returns whether the envelope is consumed. After a mismatch an eager message is kept for a later
// receive, because its send has already succeeded.
bool Messenger::match(Pair& pair, const Envelope& envelope, Transfer& receive) {
  const auto& [header, dtype, payload] = envelope;
  if (receive.peer == Transfer::kAnyPeer) {
    --num_from_any_, ++pair.num_pending;
    receive.peer = pair.peer;
    receive.entry.operation.peer = wait_times_.member(pair.peer);
    receive.entry.operation.path = pair.ring ? kShm : kZmq;
    receive.entry.begin(receive.posted);
  }
  if (header.number != receive.count || dtype != receive.dtype) {
    using std::to_string;
    const std::string mismatch = "with tag " + to_string(header.tag) + ", rank " +
                                 to_string(pair.peer) + " sends " + to_string(header.number) +
                                 " x " + std::string(dtype.substr(0, Transfer::kMaxDtypeBytes)) +
                                 " but rank " + to_string(topology_.rank) + " expects " +
                                 to_string(receive.count) + " x " + std::string(receive.dtype);
    const bool is_eager = header.kind == Kind::eager;
    if (!is_eager)
      send_message(pair, {Kind::refuse, header.id, 0, 0, 0}, std::as_bytes(std::span(mismatch)));
    fail(receive, Batch::kMismatch, mismatch);
    return !is_eager;
  }

  const size_t nbytes = receive.data.nbytes;
  receive.id = header.id, receive.sent = header.sent;
  if (header.kind == Kind::loan) {
    if (!pair.ring || !parse(payload, receive.loan)) throw_size_error(pair.peer);
    receive.moved = ticks();
    return move_to(receive, pair.copying), true;
  }
  if (payload.size() > nbytes || (header.kind == Kind::eager && payload.size() != nbytes)) {
    throw_size_error(pair.peer);
  }
  if (header.kind == Kind::envelope) {
    send_message(pair, {Kind::pull, header.id, 0, payload.size(), 0});
  } else if ((pair.owed += nbytes + kEnvelopeCost) >= kCreditBytes / 8) {
    send_message(pair, {Kind::refund, 0, 0, std::exchange(pair.owed, 0), 0});
  }
  copy_bytes(receive.data.data, payload.data(), receive.num_moved = payload.size());
  if (receive.num_moved == nbytes) return finish(receive), true;
  receive.moved = ticks();
  return move_to(receive, pair.receiving), true;
}

bool Messenger::on_data(Pair& pair, Channel& channel, const Message& message, uint64_t id) {
  Transfer* const receive = find(pair.receiving, id);
  if (receive) {
    const MutableBytes rest =
        MutableBytes(receive->data.data, receive->data.nbytes).subspan(receive->num_moved);
    if (message.unread > rest.size()) throw_size_error(pair.peer);
    if (const size_t nbytes = channel.read(rest))
      receive->num_moved += nbytes, pair.moved = ticks();
    if (message.unread != 0) return false;
  }
  channel.pop(), ++pair.num_received;
  if (receive && receive->num_moved == receive->data.nbytes) finish(*receive);
  return !receive;
}

void Messenger::on_retract(Pair& pair, const Header& header) {
  ++pair.num_retracts_seen;
  unmatched_.erase({header.tag, pair.peer, header.id});
  for (Queue* queue : {&pair.receiving, &pair.copying}) {
    if (Transfer* const receive = find(*queue, header.id))
      fail(*receive, Batch::kCancelledByPeer, "");
  }
}

bool Messenger::try_copy(Pair& pair, Loan loan, MutableBytes target) try {
  return memory_.copy(topology_.index_of[pair.peer], loan, target, false);
} catch (const std::exception&) {  // such as a shortage of descriptors
  return false;
}

// Copies the next part of a lent array. If the sender's memory cannot be read, this pulls the bytes
// through the channel instead.
void Messenger::copy_loan(Pair& pair) {
  Transfer& receive = *pair.copying.begin()->second;
  const size_t at = receive.num_moved, nbytes = std::min(kBytesPerTurn, receive.data.nbytes - at);
  if (nbytes != 0) {
    const Loan loan = {receive.loan.segment, receive.loan.offset + at};
    ++activity_, pair.moved = ticks();
    if (!try_copy(pair, loan, {receive.data.data + at, nbytes})) {
      send_message(pair, {Kind::pull, receive.id, 0, receive.num_moved = 0, 0});
      return move_to(receive, pair.receiving);
    }
    receive.num_moved += nbytes;
    if ((pair.unreported_bytes += nbytes) >= kReportEveryBytes) {
      pair.unreported_bytes = 0;
      for (const auto& [key, waiting] : pair.copying)
        send_message(pair, {Kind::copying, key.id, 0, 0, 0});
    }
  }
  // A retraction whose message has not arrived yet may belong to this send, so wait for it.
  const bool is_intact = pair.ring->num_retracted_by_peer() == pair.num_retracts_seen;
  if (receive.num_moved != receive.data.nbytes || !is_intact) return;
  send_message(pair, {Kind::pull, receive.id, 0, receive.num_moved, 0});
  finish(receive);
}

}  // namespace hixl
