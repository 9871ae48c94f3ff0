#include "transport/ring.hpp"

#include <sys/mman.h>

#include <stdexcept>

#include "base/span.hpp"
#include "kernels/kernels.hpp"

namespace hixl {

struct RingChannel::Record {
  static constexpr uint32_t kWrap = UINT32_MAX;  // the next record is at the ring's start

  Word header_bytes;  // 0 until it is published
  uint32_t payload_bytes;

  static size_t payload_offset(size_t header_bytes, size_t payload_bytes) {
    return round_up(sizeof(Record) + header_bytes, payload_bytes < 256 ? 16 : kCacheLine);
  }
  static size_t footprint(size_t header_bytes, size_t payload_bytes) {
    return round_up(payload_offset(header_bytes, payload_bytes) + payload_bytes, kCacheLine);
  }
  std::byte* at(size_t offset) { return reinterpret_cast<std::byte*>(this) + offset; }
};

namespace {

// Maps all pages in one call, instead of one page fault each during the first messages.
void map_pages(std::byte* ring, size_t nbytes) {
  constexpr int kPopulateWrite = 23;
  madvise(ring, nbytes, kPopulateWrite);
}

}  // namespace

RingChannel::RingChannel(Direction out, Direction in, size_t ring_bytes, Reserve reserve,
                         const Doorbell& doorbell, Activity& activity)
    : out_(out),
      in_(in),
      ring_bytes_(ring_bytes),
      reserve_(std::move(reserve)),
      doorbell_(doorbell),
      activity_(activity) {
  if (ring_bytes & (ring_bytes - 1))
    throw std::invalid_argument("a ring's size must be a power of two");
  in_.control->reader.store(doorbell.name());
}

RingChannel::Record& RingChannel::record_at(const Direction& direction, uint64_t cursor) const {
  return *reinterpret_cast<Record*>(direction.ring + (cursor & (ring_bytes_ - 1)));
}

void RingChannel::send(Bytes header, std::span<const Bytes> payload) {
  if (header.empty() || header.size() + total_bytes(payload) > ring_bytes_ / 4) {
    throw std::invalid_argument("the message does not fit the ring");
  }
  if (flush() == 0 && try_write(header, payload)) return;
  Held held = {{header.begin(), header.end()}, {}};
  for (Bytes part : payload) held.payload.insert(held.payload.end(), part.begin(), part.end());
  backlog_bytes_ += held.header.size() + held.payload.size();
  backlog_.push_back(std::move(held));
}

size_t RingChannel::flush() {
  while (backlog_bytes_ != 0) {
    const Bytes header = backlog_.front().header, payload = backlog_.front().payload;
    if (!try_write(header, {&payload, 1})) break;
    backlog_bytes_ -= header.size() + payload.size();
    backlog_.pop_front();
  }
  return backlog_bytes_;
}

bool RingChannel::has_room(size_t nbytes) { return flush() == 0 && fits(nbytes + 2 * kCacheLine); }

// There must also be room for the first word of the following record.
bool RingChannel::fits(size_t footprint) {
  const size_t until_end = ring_bytes_ - (written_ & (ring_bytes_ - 1));
  const uint64_t end = written_ + (footprint > until_end ? until_end : 0) + footprint + kCacheLine;
  if (end - seen_read_ > ring_bytes_) seen_read_ = out_.control->read.load();
  is_full_ = end - seen_read_ > ring_bytes_;
  return !is_full_;
}

bool RingChannel::try_write(Bytes header, std::span<const Bytes> payload) {
  const size_t nbytes = total_bytes(payload), footprint = Record::footprint(header.size(), nbytes);
  if (!fits(footprint)) return false;
  if (written_ == 0) {
    reserve_({out_.ring, ring_bytes_});
    map_pages(out_.ring, ring_bytes_);
    out_.control->is_reserved.store(1);
  }
  Record& first = record_at(out_, written_);
  const size_t until_end = ring_bytes_ - (written_ & (ring_bytes_ - 1));
  if (footprint > until_end) written_ += until_end;

  Record& record = record_at(out_, written_);
  written_ += footprint;
  record_at(out_, written_).header_bytes.store(0, std::memory_order_relaxed);
  std::byte* to = record.at(Record::payload_offset(header.size(), nbytes));
  for (Bytes part : payload) {
    copy_bytes(to, part.data(), part.size(), past_cache);
    to += part.size();
  }
  std::memcpy(record.at(sizeof record), header.data(), header.size());
  record.payload_bytes = nbytes;
  record.header_bytes.store(header.size());
  if (&first != &record) first.header_bytes.store(Record::kWrap);
  wake(out_.control->sleeping_reader);
  ++activity_;
  return true;
}

const Message* RingChannel::peek() {
  if (payload_) return &message_;
  if (!may_read_) {
    if (!in_.control->is_reserved.load()) return nullptr;
    map_pages(in_.ring, ring_bytes_);
    may_read_ = true;
  }
  uint32_t header_bytes;
  while ((header_bytes = record_at(in_, read_).header_bytes.load()) == Record::kWrap) {
    read_ = round_up(read_, ring_bytes_);
  }
  if (header_bytes == 0) return nullptr;
  Record& record = record_at(in_, read_);
  message_ = {{record.at(sizeof record), header_bytes}, record.payload_bytes, record.payload_bytes};
  payload_ = record.at(Record::payload_offset(header_bytes, message_.nbytes));
  return &message_;
}

size_t RingChannel::read(MutableBytes target) {
  const size_t nbytes = std::min(target.size(), message_.unread);
  copy_bytes(target.data(), view(), nbytes);
  message_.unread -= nbytes;
  return nbytes;
}

void RingChannel::pop() {
  read_ += Record::footprint(message_.header.size(), message_.nbytes);
  payload_ = nullptr;
  in_.control->read.store(read_);
  wake(in_.control->sleeping_writer);
  ++activity_;
}

// Call this after a sequentially consistent store. Then either this function sees the sleeper, or
// the sleeper sees that store when it tries once more before it sleeps.
void RingChannel::wake(std::atomic<uint64_t>& sleeper) const {
  if (sleeper.load() == 0) return;
  if (const uint64_t name = sleeper.exchange(0)) doorbell_.ring(name);
}

void RingChannel::watch(Watchlist&, bool reads) {
  if (reads) in_.control->sleeping_reader.store(doorbell_.name());
  if (is_full_) {
    out_.control->sleeping_writer.store(doorbell_.name());
    // A reader that expects no message does not watch its ring, but empties it when it is woken.
    const uint64_t reader = out_.control->reader.load();
    if (reader != doorbell_.name()) doorbell_.ring(reader);
  }
}

void RingChannel::retract() {
  out_.control->num_retracted.fetch_add(1);
  // A peer that reads any later write of this thread also sees the new count.
  std::atomic_thread_fence(std::memory_order_release);
}

uint32_t RingChannel::num_retracted_by_peer() const {
  // The earlier reads of lent memory must complete before the load below.
  std::atomic_thread_fence(std::memory_order_acquire);
  return in_.control->num_retracted.load();
}

}  // namespace hixl
