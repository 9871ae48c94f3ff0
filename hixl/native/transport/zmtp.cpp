#include "transport/zmtp.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <climits>
#include <stdexcept>
#include <string_view>

#include "kernels/kernels.hpp"

namespace hixl {
namespace {

using namespace std::string_view_literals;

enum Flags : uint8_t { kMore = 1, kLong = 2, kCommand = 4 };

constexpr size_t kGreetingBytes = 64, kVersionAt = 10, kMechanismAt = 12;
constexpr std::string_view kMechanism = "NULL\0"sv;
constexpr std::string_view kReady = "\5READY", kPing = "\4PING", kPong = "\4PONG";
constexpr std::string_view kSocketType = "\13Socket-Type\0\0\0\6DEALER"sv;
constexpr size_t kMaxPingContextBytes = 16;

// Each `recv` asks for this much, so one system call fetches a whole small message. For more bytes,
// the extra copy would cost more than a second system call.
constexpr size_t kReadAheadBytes = 16 << 10;
// A payload that is read in pieces smaller than `kReadAheadBytes` is fetched this much at a time.
constexpr size_t kScatterBytes = 128 << 10;

Bytes bytes_in(std::string_view text) { return std::as_bytes(std::span(text)); }

bool starts_with(Bytes bytes, std::string_view text) {
  return bytes.size() >= text.size() && std::memcmp(bytes.data(), text.data(), text.size()) == 0;
}

// The flags and the size that lead a frame.
class Prefix {
 public:
  Prefix(uint8_t flags, uint64_t nbytes) : size_(nbytes > 255 ? 9 : 2) {
    bytes_[0] = std::byte(nbytes > 255 ? flags | kLong : flags);
    for (size_t at = size_ - 1; at > 0; --at, nbytes >>= 8) bytes_[at] = std::byte(nbytes);
  }
  Bytes bytes() const { return {bytes_.data(), size_}; }

 private:
  std::array<std::byte, 9> bytes_;
  size_t size_;
};

// The greeting, followed by the READY command.
std::string handshake() {
  std::string text(kGreetingBytes, '\0');
  text[0] = '\xff', text[9] = '\x7f', text[kVersionAt] = 3, text[kVersionAt + 1] = 1;
  text.replace(kMechanismAt, kMechanism.size(), kMechanism);
  text += {char(kCommand), char(kReady.size() + kSocketType.size())};
  return text.append(kReady).append(kSocketType);
}

bool should_retry() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

ZmtpChannel::ZmtpChannel(Descriptor socket, size_t max_payload_bytes, Activity& activity)
    : socket_(std::move(socket)), max_payload_bytes_(max_payload_bytes), activity_(activity) {}

void ZmtpChannel::fail_to_connect(int code) {
  end(code == ECONNRESET || code == EPIPE ? LinkState::disconnected : LinkState::refused);
}

void ZmtpChannel::end(LinkState state) {
  if (state_ == LinkState::open || state == LinkState::broken) state_ = state;
  if (state == LinkState::broken) shutdown(socket_, SHUT_RDWR);
  may_write_ = false;
  backlog_.consume(backlog_.size());
  ++activity_;
}

bool ZmtpChannel::finish_handshake() {
  if (phase_ == Phase::messages) return true;
  if (state_ != LinkState::open) return false;
  if (phase_ == Phase::connecting) {
    static const std::string mine = handshake();  // fits in a new socket's buffer
    if (::send(socket_, mine.data(), mine.size(), MSG_NOSIGNAL) < 0) {
      if (!should_retry()) fail_to_connect(errno);
      return false;
    }
    phase_ = Phase::greeting, ++activity_;
  }
  if (phase_ == Phase::greeting) {
    if (!check_greeting()) return false;
    inbox_.consume(kGreetingBytes);
    phase_ = Phase::ready_command;
  }
  const auto frame = frame_at(0);
  const auto body = frame ? body_of(*frame) : std::nullopt;
  if (!body) return false;
  if (!(frame->flags & kCommand) || !starts_with(*body, kReady)) {
    return end(LinkState::broken), false;
  }
  inbox_.consume(frame->prefix_bytes + frame->nbytes);
  phase_ = Phase::messages;
  return true;
}

// Rejects a client of another protocol by its first byte, because it may never send all 64.
bool ZmtpChannel::check_greeting() {
  if (!fill(1)) return false;
  if (inbox_.data()[0] != std::byte(0xff)) return end(LinkState::broken), false;
  if (!fill(kGreetingBytes)) return false;
  const Bytes greeting = {inbox_.data(), kGreetingBytes};
  const bool is_valid = (uint8_t(greeting[9]) & 1) && uint8_t(greeting[kVersionAt]) >= 3 &&
                        starts_with(greeting.subspan(kMechanismAt), kMechanism);
  if (!is_valid) end(LinkState::broken);
  return is_valid;
}

void ZmtpChannel::send(Bytes header, std::span<const Bytes> payload) {
  if (header.empty() || header.size() > kMaxHeaderBytes) {
    throw std::invalid_argument("the header is empty or too long");
  }
  const size_t nbytes = total_bytes(payload);
  const Prefix first(nbytes ? kMore : 0, header.size()), second(0, nbytes);
  parts_.assign({first.bytes(), header});
  if (nbytes) {
    parts_.push_back(second.bytes());
    parts_.insert(parts_.end(), payload.begin(), payload.end());
  }
  size_t written = flush() == 0 && phase_ == Phase::messages ? write(parts_) : 0;
  if (!may_write_) return;
  for (Bytes part : parts_) {
    const size_t skipped = std::min(written, part.size());
    if (skipped < part.size()) backlog_.append(part.subspan(skipped));
    written -= skipped;
  }
}

size_t ZmtpChannel::flush() {
  if (finish_handshake() && backlog_.size() != 0) {
    const Bytes rest = {backlog_.data(), backlog_.size()};
    if (const size_t written = write({&rest, 1})) backlog_.consume(written);
  }
  return backlog_.size();
}

// The kernel reports a socket as writable once a large part of its buffer is free.
bool ZmtpChannel::has_room(size_t) {
  if (flush() != 0 || phase_ != Phase::messages || !may_write_) return false;
  pollfd writable = {socket_, POLLOUT, 0};
  if (is_full_ && poll(&writable, 1, 0) > 0) is_full_ = false;
  return !is_full_;
}

// Closing a socket that has unread bytes resets it, and drops what is not yet acknowledged.
bool ZmtpChannel::has_delivered() {
  if (flush() != 0) return false;
  pollfd reset = {socket_, 0, 0};
  int num_unacknowledged = 0;
  return !may_write_ || phase_ != Phase::messages || poll(&reset, 1, 0) > 0 ||
         ioctl(socket_, SIOCOUTQ, &num_unacknowledged) != 0 || num_unacknowledged == 0;
}

size_t ZmtpChannel::write(std::span<const Bytes> parts) {
  if (!may_write_) return 0;
  constexpr size_t kJoinUpToBytes = 1024;  // memcpy gathers small parts faster than the kernel
  const size_t nbytes = total_bytes(parts);
  ssize_t written;
  if (nbytes <= kJoinUpToBytes) {
    std::byte joined[kJoinUpToBytes], *end = joined;
    for (Bytes part : parts) end = std::ranges::copy(part, end).out;
    written = ::send(socket_, joined, nbytes, MSG_NOSIGNAL);
  } else {
    iovec pieces[IOV_MAX];
    msghdr message = {};
    message.msg_iov = pieces, message.msg_iovlen = std::min<size_t>(parts.size(), IOV_MAX);
    for (size_t index = 0; index < message.msg_iovlen; ++index) {
      pieces[index] = {const_cast<std::byte*>(parts[index].data()), parts[index].size()};
    }
    written = sendmsg(socket_, &message, MSG_NOSIGNAL);
  }
  if (written < 0 && !should_retry()) {  // keep reading: the peer's earlier data may be unread
    may_write_ = false;
    backlog_.consume(backlog_.size());
  }
  is_full_ = written != ssize_t(nbytes);
  if (written > 0 || !may_write_) ++activity_;
  return std::max<ssize_t>(written, 0);
}

size_t ZmtpChannel::receive(MutableBytes target) {
  if (state_ != LinkState::open) return 0;
  const ssize_t nbytes = recv(socket_, target.data(), target.size(), 0);
  if (nbytes > 0) return ++activity_, nbytes;
  if (nbytes == 0 || !should_retry()) end(LinkState::disconnected);
  return 0;
}

// Returns whether the inbox holds `nbytes`. This may move the inbox's bytes.
bool ZmtpChannel::fill(size_t nbytes) {
  if (inbox_.size() >= nbytes) return true;
  const size_t wanted = std::max(nbytes - inbox_.size(), kReadAheadBytes);
  inbox_.commit(receive({inbox_.reserve(wanted), wanted}));
  return inbox_.size() >= nbytes;
}

std::optional<ZmtpChannel::Frame> ZmtpChannel::frame_at(size_t offset) {
  if (!fill(offset + 2)) return {};
  const uint8_t flags = uint8_t(inbox_.data()[offset]);
  Frame frame = {flags, flags & kLong ? 9u : 2u, 0};
  if (!fill(offset + frame.prefix_bytes)) return {};
  for (size_t at = 1; at < frame.prefix_bytes; ++at) {
    frame.nbytes = frame.nbytes << 8 | uint8_t(inbox_.data()[offset + at]);
  }
  return frame;
}

// Returns the body of the header frame or command frame at the front of the inbox, once it is
// whole.
std::optional<Bytes> ZmtpChannel::body_of(const Frame& frame) {
  if (frame.nbytes > kMaxHeaderBytes) return end(LinkState::broken), std::nullopt;
  if (!fill(frame.prefix_bytes + frame.nbytes)) return {};
  return Bytes(inbox_.data() + frame.prefix_bytes, frame.nbytes);
}

// Answers a PING. Any bytes show that this end is alive, so no PONG is needed if there is a
// backlog.
void ZmtpChannel::on_command(Bytes command) {
  constexpr size_t kContextAt = kPing.size() + 2;
  if (!starts_with(command, kPing) || command.size() < kContextAt) return;
  if (!may_write_ || backlog_.size() != 0) return;
  const Bytes rest = command.subspan(kContextAt);
  const Bytes context = rest.first(std::min(rest.size(), kMaxPingContextBytes));
  backlog_.append(Prefix(kCommand, kPong.size() + context.size()).bytes());
  backlog_.append(bytes_in(kPong));
  backlog_.append(context);
  flush();
}

const Message* ZmtpChannel::peek() {
  if (has_message_) return &message_;
  if (state_ == LinkState::broken || !finish_handshake()) return nullptr;
  while (message_.unread != 0) {
    if (!fill(1)) return nullptr;
    const size_t discarded = std::min(inbox_.size(), message_.unread);
    inbox_.consume(discarded);
    message_.unread -= discarded;
  }
  std::optional<Frame> first;
  for (;;) {
    const auto body = (first = frame_at(0)) ? body_of(*first) : std::nullopt;
    if (!body) return nullptr;
    if (!(first->flags & kCommand)) break;
    on_command(*body);
    inbox_.consume(first->prefix_bytes + first->nbytes);
  }
  const size_t first_end = first->prefix_bytes + first->nbytes;
  const auto second = first->flags & kMore ? frame_at(first_end) : Frame{};
  if (!second) return nullptr;
  if (second->flags & (kMore | kCommand) || second->nbytes > max_payload_bytes_) {
    return end(LinkState::broken), nullptr;
  }
  header_.assign(inbox_.data() + first->prefix_bytes, inbox_.data() + first_end);
  inbox_.consume(first_end + second->prefix_bytes);
  message_ = {header_, second->nbytes, second->nbytes};
  has_message_ = true;
  return &message_;
}

size_t ZmtpChannel::read(MutableBytes target) {
  target = target.first(std::min(target.size(), message_.unread));
  if (inbox_.size() < target.size() && target.size() < kReadAheadBytes) {
    fill(std::min(message_.unread, kScatterBytes));
  }
  size_t nbytes = std::min(inbox_.size(), target.size());
  copy_bytes(target.data(), inbox_.data(), nbytes);
  inbox_.consume(nbytes);
  if (nbytes < target.size()) nbytes += receive(target.subspan(nbytes));
  message_.unread -= nbytes;
  return nbytes;
}

const std::byte* ZmtpChannel::view() {
  inbox_.align();
  return fill(message_.unread) ? inbox_.data() : nullptr;
}

void ZmtpChannel::pop() {
  const size_t discarded = std::min(inbox_.size(), message_.unread);
  inbox_.consume(discarded);
  message_.unread -= discarded;
  has_message_ = false;
  ++activity_;
}

void ZmtpChannel::watch(Watchlist& list, bool reads) {
  if (state_ != LinkState::open) return;
  short events = reads ? POLLIN : 0;
  if (phase_ != Phase::messages) {
    events = phase_ == Phase::connecting ? POLLOUT : POLLIN;
  } else if (may_write_ && (backlog_.size() != 0 || (is_full_ && !has_room(0)))) {
    events |= POLLOUT;
  }
  if (events) list.add(socket_, events);
}

}  // namespace hixl
