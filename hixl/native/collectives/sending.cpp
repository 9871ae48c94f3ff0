// The sender's half of messenger.hpp.
#include "collectives/messenger.hpp"

namespace hixl {

namespace {
constexpr size_t kSocketFragmentBytes = 512 << 10;
}

void Messenger::start_send(Transfer& send) {
  Pair& pair = pairs_[send.peer];
  send.id = pair.next_id++;
  Channel* const channel = pair.ring ? pair.ring : links_.open(send.peer, Links::kMessages);
  if (!channel || !pair.unsent.empty() || !offer(pair, *channel, send, false)) {
    move_to(send, pair.unsent);
  }
}

// Sends the envelope, and returns false if it has to wait. A small send that lacks credit is sent
// as a non-eager one, but only if `may_skip_credit`. That flag says that all refunds that have
// arrived have been read.
bool Messenger::offer(Pair& pair, Channel& channel, Transfer& send, bool may_skip_credit) {
  const Span& data = send.data;
  const bool is_small = data.nbytes <= kEagerBytes;
  const bool is_eager = is_small && data.nbytes + kEnvelopeCost <= pair.credit;
  if (is_small && !is_eager && !may_skip_credit) return false;

  const Loan loan = data.loan_at(data.data);
  Kind kind = is_eager ? Kind::eager : Kind::envelope;
  Bytes payload = {data.data, is_eager ? data.nbytes : 0};
  if (!is_small && !pair.ring && pair.num_sent_ahead < kMaxSentAhead) {
    payload = {data.data, std::min(data.nbytes, kAheadBytes)};
  } else if (!is_small && pair.ring && pair.peer != topology_.rank && memory_.can_lend(data) &&
             table_.choose(Operation::send, data.nbytes).lends(data)) {
    kind = Kind::loan, payload = bytes_of(loan);
  }
  if (!channel.has_room(payload.size() + sizeof(Header) + send.dtype.size())) return false;

  const int64_t sent = pair.ring ? send.posted : wait_times_.job_time_ns();
  send_message(pair, {kind, send.id, send.tag, send.count, sent}, payload, send.dtype);
  if (is_eager) {
    pair.credit -= data.nbytes + kEnvelopeCost;
    finish_once_flushed(pair, channel, send);
  } else {
    send.has_sent_ahead = kind == Kind::envelope && !payload.empty();
    pair.num_sent_ahead += send.has_sent_ahead;
    move_to(send, pair.offered);
  }
  return true;
}

void Messenger::on_pull(Pair& pair, const Header& header) {
  Transfer* const send = find(pair.offered, header.id);
  if (!send) return;
  if (header.number >= send->data.nbytes) return finish(*send);
  send->num_moved = header.number, send->moved = ticks();
  move_to(*send, pair.pulled);
}

void Messenger::push(Pair& pair, Channel& channel) {
  while (!pair.flushing.empty() && channel.flush() == 0) finish(*pair.flushing.begin()->second);
  while (!pair.unsent.empty() && offer(pair, channel, *pair.unsent.begin()->second, true)) continue;

  const size_t most = pair.ring ? rings_.max_payload_bytes : kSocketFragmentBytes;
  for (size_t num_pushed = 0; !pair.pulled.empty() && num_pushed < kBytesPerTurn;) {
    Transfer& send = *pair.pulled.begin()->second;
    const size_t nbytes = std::min(most, send.data.nbytes - send.num_moved);
    if (!channel.has_room(nbytes + sizeof(Header))) return;
    if (pair.ring)
      pair.ring->past_cache = table_.choose(Operation::send, send.data.nbytes).past_cache;
    send_message(pair, {Kind::data, send.id, 0, 0, 0}, {send.data.data + send.num_moved, nbytes});
    if (pair.ring) pair.ring->past_cache = false;
    send.num_moved += nbytes, num_pushed += nbytes, pair.moved = ticks();
    if (send.num_moved == send.data.nbytes) finish_once_flushed(pair, channel, send);
  }
}

// A send must not end while its bytes are in the backlog, which is lost if this process is killed.
void Messenger::finish_once_flushed(Pair& pair, Channel& channel, Transfer& send) {
  channel.flush() == 0 ? finish(send) : move_to(send, pair.flushing);
}

}  // namespace hixl
