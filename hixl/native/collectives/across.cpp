#include "collectives/across.hpp"

#include "base/wait.hpp"

namespace hixl {
namespace {

// Whether this round and window belong to the opening (see plan.hpp). The messages of the opening
// are sent even if they are empty.
bool is_opening(const Run& run, const Round& round, size_t window) {
  const Plan& plan = *run.plan;
  return plan.is_relayed || (plan.has_opening && window == 0 && &round == &plan.rounds[0]);
}

[[noreturn]] void throw_out_of_step(int peer) {
  throw std::runtime_error("rank " + std::to_string(peer) + " sent a message that no plan expects");
}

}  // namespace

AcrossServers::Transfers AcrossServers::message_at(const std::vector<Round::Transfer>& transfers,
                                                   size_t index) {
  size_t end = index + 1;
  while (end < transfers.size() && transfers[end].peer == transfers[index].peer) ++end;
  return {&transfers[index], end - index};
}

size_t AcrossServers::bytes_in(const Run& run, Transfers message, Run::Range range) {
  size_t nbytes = 0;
  for (const Round::Transfer& transfer : message) nbytes += run.part(transfer.place, range).size();
  return nbytes;
}

bool AcrossServers::wait_for(int peer, Channel* reading) {
  awaited_ = peer, reading_ = reading;
  return false;
}

// Starts to connect to all the round's receivers at once. Returns whether all are connected.
bool AcrossServers::are_open(const Run& run, const Round& round, bool opens) {
  bool are_open = true;
  for (const auto& [peer, place] : round.sends) {
    const bool is_needed = opens || !run.part(place, run.whole(0)).empty();
    if (is_needed && !links_.open(peer, Links::kCollectives)) are_open = wait_for(peer);
  }
  return are_open;
}

void AcrossServers::send_to(int peer, uint64_t digest, std::span<const Bytes> payload) {
  const Header header = {digest, wait_times_.job_time_ns(), serial_};
  Channel& channel = *links_.find(peer, Links::kCollectives);
  links_.send(channel, bytes_of(header), payload);
  if (!links_.is_flushed() && std::ranges::count(recipients_, peer) == 0)
    recipients_.push_back(peer);
}

// A receiver reads one window behind the sender. A sender waits only when its backlog holds more
// than the windows that the receiver may not have reached yet. So the rank that is furthest behind
// never waits here, and the ranks cannot deadlock.
bool AcrossServers::send(const Run& run, const Round& round, size_t window) {
  const bool opens = is_opening(run, round, window);
  if (!run.is_agreed_so_far && !opens) return true;
  if (window == 0 && next_ == 0 && !are_open(run, round, opens)) return false;
  const Run::Range range = run.whole(window);
  const size_t window_bytes = run.window_length * run.elements->partial_itemsize + 1024;
  const size_t max_backlog_bytes = run.plan->is_one_way ? 0 : 2 * run.depth * window_bytes;
  while (next_ < round.sends.size()) {
    const Transfers message = message_at(round.sends, next_);
    const int peer = message[0].peer;
    parts_.clear();
    for (const Round::Transfer& transfer : message) {
      if (run.is_agreed_so_far) parts_.push_back(run.part(transfer.place, range));
    }
    if (opens || total_bytes(parts_) != 0) {
      // Do not wait during a pair's opening: a peer that made another call reads nothing more.
      const bool may_wait = window > (run.plan->has_opening ? 1 : 0);
      if (may_wait && links_.find(peer, Links::kCollectives)->flush() > max_backlog_bytes) {
        return wait_for(peer);
      }
      send_to(peer, run.digest_to_send(), parts_);
    }
    next_ += message.size();
  }
  next_ = 0;
  return !wait_for(-1);
}

bool AcrossServers::flush() {
  for (; !recipients_.empty(); recipients_.pop_back()) {
    const int peer = recipients_.back();
    if (links_.find(peer, Links::kCollectives)->flush() != 0) return wait_for(peer);
  }
  return !wait_for(-1);
}

const Message* AcrossServers::next_from(int peer, Header& header) {
  if (asked_ns_ == 0) asked_ns_ = wait_times_.job_time_ns();
  Channel* const channel = links_.open(peer, Links::kCollectives);
  while (const Message* const message = channel ? channel->peek() : nullptr) {
    if (!parse(message->header, header) || header.serial > serial_) throw_out_of_step(peer);
    if (header.serial == serial_) return message;
    channel->pop();
  }
  return wait_for(peer, channel), nullptr;
}

void AcrossServers::record_wait(int peer, const Header& header, size_t nbytes) {
  const int64_t now_ns = wait_times_.job_time_ns(), asked_ns = std::exchange(asked_ns_, 0);
  const int64_t transit_ns = now_ns - std::max(asked_ns, header.sent_ns);
  wait_times_.add(peer, {std::max<int64_t>(0, now_ns - asked_ns) * 1e-9,
                         std::max<int64_t>(0, transit_ns) * 1e-9, double(nbytes)});
}

// A hub must not write any output until it has compared the digests of all senders.
bool AcrossServers::check_all_digests(Run& run, const Round& round) {
  for (; num_checked_ < round.receives.size(); ++num_checked_) {
    Header header;
    const int peer = round.receives[num_checked_].peer;
    if (!next_from(peer, header)) return false;
    run.compare(header.digest);
    record_wait(peer, header, 0);
  }
  return true;
}

bool AcrossServers::receive(Run& run, const Round& round, size_t window) {
  const bool opens = is_opening(run, round, window), is_hub = opens && round.receives.size() > 1;
  if (!run.is_agreed_so_far && !opens) return true;
  if (is_hub && !check_all_digests(run, round)) return false;
  const Run::Range range = run.whole(window);
  views_.resize(round.receives.size());
  while (next_ < round.receives.size()) {
    const Transfers message = message_at(round.receives, next_);
    const bool is_expected = opens || bytes_in(run, message, range) != 0;
    if (is_expected && !receive_message(run, round, message, range)) return false;
    if (!is_expected) views_[next_] = nullptr;
    next_ += message.size();
  }
  next_ = num_checked_ = 0;
  wait_for(-1);
  if (run.is_agreed_so_far) take_steps(run, round, range);
  for (size_t index = 0; index < views_.size(); ++index) {
    if (std::exchange(views_[index], nullptr)) {
      links_.find(round.receives[index].peer, Links::kCollectives)->pop();
    }
  }
  return true;
}

// If the round reduces, the message stays in its channel until the round ends, and `views_[next_]`
// points to its payload.
bool AcrossServers::receive_message(Run& run, const Round& round, Transfers places,
                                    Run::Range range) {
  const int peer = places[0].peer;
  Header header;
  const Message* const message = next_from(peer, header);
  if (!message) return false;
  Channel& channel = *links_.find(peer, Links::kCollectives);
  run.compare(header.digest);
  const size_t nbytes = run.is_agreed_so_far ? message->nbytes : 0;
  if (run.is_agreed_so_far && nbytes != bytes_in(run, places, range)) throw_out_of_step(peer);

  const bool stays = round.stage && nbytes != 0;
  if (stays && !(views_[next_] = channel.view())) return wait_for(peer, &channel);
  for (size_t index = 0, start = 0; !stays && start < nbytes; ++index) {
    const MutableBytes target = run.part(places[index].place, range);
    if (!fill(channel, *message, target, start)) return wait_for(peer, &channel);
    start += target.size();
  }
  if (!stays) channel.pop();
  record_wait(peer, header, nbytes);
  wait_times_.count(peer, nbytes);
  return true;
}

// Reads the payload's bytes from offset `start` into `target`. Returns whether `target` is full.
bool AcrossServers::fill(Channel& channel, const Message& message, MutableBytes target,
                         size_t start) {
  const size_t num_read = message.nbytes - message.unread - start;
  if (num_read >= target.size()) return true;
  return num_read + channel.read(target.subspan(num_read)) == target.size();
}

void AcrossServers::take_steps(const Run& run, const Round& round, Run::Range range) {
  for (const Round::Step& step : round.steps) {
    const MutableBytes target = run.part(step.target, range);
    const std::byte* const own = run.part(step.own, range).data();
    if (target.empty()) continue;
    if (!round.stage) {
      if (own != target.data()) copy_bytes(target.data(), own, target.size());
      continue;
    }
    operands_.clear();
    for (const auto [rank, index] : std::span(round.sources).subspan(step.first, step.count)) {
      operands_.push_back(rank == topology_.rank ? own : views_[index]);
    }
    const size_t count = target.size() / run.itemsize(step.target);
    run.elements->kernel (*round.stage)(target.data(), operands_, count, topology_.size);
  }
}

bool AcrossServers::exchange(Packets& packets) {
  if (!has_sent_packets_) {
    bool are_open = true;
    for (const auto& [peer, bytes] : packets.outgoing) {
      if (!links_.open(peer, Links::kCollectives)) are_open = wait_for(peer);
    }
    if (!are_open) return false;
    for (const auto& [peer, bytes] : packets.outgoing) send_to(peer, kPoison, {&bytes, 1});
    has_sent_packets_ = true;
  }
  Header header;
  for (; num_checked_ < packets.senders.size(); ++num_checked_) {
    const Message* const message = next_from(packets.senders[num_checked_], header);
    if (!message) return false;
    record_wait(packets.senders[num_checked_], header, 0);
    packets.incoming.emplace_back(static_cast<std::byte*>(nullptr), message->nbytes);
  }
  size_t nbytes = 0;
  for (Bytes packet : packets.incoming) nbytes += round_up(packet.size(), kCacheLine);
  if (nbytes > packet_capacity_) packet_memory_.reset(new std::byte[packet_capacity_ = nbytes]);

  for (size_t index = 0, at = 0; index < packets.senders.size(); ++index) {
    const MutableBytes target = {packet_memory_.get() + at, packets.incoming[index].size()};
    at += round_up(target.size(), kCacheLine);
    if (index < next_) continue;
    const int peer = packets.senders[index];
    const Message& message = *next_from(peer, header);
    Channel& channel = *links_.find(peer, Links::kCollectives);
    if (!fill(channel, message, target, 0)) return wait_for(peer, &channel);
    channel.pop();
    record_wait(peer, header, target.size());
    wait_times_.count(peer, target.size());
    packets.incoming[next_++] = target;
  }
  if (!flush()) return false;
  next_ = num_checked_ = 0, has_sent_packets_ = false;
  return true;
}

}  // namespace hixl
