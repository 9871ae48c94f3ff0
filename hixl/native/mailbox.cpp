#include "mailbox.hpp"

#include <algorithm>
#include <stdexcept>

namespace hixl {

struct alignas(kCacheLine) Mailbox::Bell {
  Word count;
  Word sleepers;
};

// Both cursors count bytes since the start, and never wrap.
struct Mailbox::Cursors {
  alignas(kCacheLine) std::atomic<uint64_t> written;
  alignas(kCacheLine) std::atomic<uint64_t> read;
  Word writer_is_stuck;
};

namespace {

// Leads each message. One with no header only pads the ring to its end.
struct Record {
  uint32_t header_bytes;
  uint32_t payload_bytes;

  std::byte* header() { return reinterpret_cast<std::byte*>(this + 1); }
  std::byte* payload() { return header() + header_bytes; }
};

size_t footprint(size_t content_bytes) {
  return (sizeof(Record) + content_bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
}

}  // namespace

size_t Mailbox::control_bytes(size_t size) {
  return size * sizeof(Bell) + size * size * sizeof(Cursors);
}

Mailbox::Mailbox(std::byte* shared, size_t rank, size_t size, size_t ring_bytes, bool crowded)
    : shared_(shared), rank_(rank), size_(size), ring_bytes_(ring_bytes), crowded_(crowded) {}

size_t Mailbox::ring_offset(size_t sender, size_t receiver) const {
  return control_bytes(size_) + (receiver * size_ + sender) * ring_bytes_;
}

Mailbox::Bell& Mailbox::bell_of(size_t rank) const {
  return reinterpret_cast<Bell*>(shared_)[rank];
}

Mailbox::Cursors& Mailbox::cursors(size_t sender, size_t receiver) const {
  return reinterpret_cast<Cursors*>(shared_ + size_ * sizeof(Bell))[receiver * size_ + sender];
}

bool Mailbox::put(size_t peer, Bytes header, Bytes payload) {
  const size_t nbytes = footprint(header.size() + payload.size());
  if (peer >= size_ || header.empty() || nbytes > ring_bytes_ / 2) {
    throw std::invalid_argument("the message fits no ring");
  }
  Cursors& at = cursors(rank_, peer);
  const uint64_t written = at.written.load(std::memory_order_relaxed);
  const size_t until_end = ring_bytes_ - written % ring_bytes_;
  const size_t padding = nbytes > until_end ? until_end : 0;

  const auto full = [&] { return written + padding + nbytes - at.read.load() > ring_bytes_; };
  if (full()) {
    at.writer_is_stuck.store(1);
    if (full()) return false;  // looks again: the reader may have passed before the flag was up
  }

  const auto record_at = [&](uint64_t cursor) {
    return reinterpret_cast<Record*>(shared_ + ring_offset(rank_, peer) + cursor % ring_bytes_);
  };
  if (padding != 0) *record_at(written) = {0, static_cast<uint32_t>(padding - sizeof(Record))};
  Record& record = *record_at(written + padding);
  record = {static_cast<uint32_t>(header.size()), static_cast<uint32_t>(payload.size())};
  std::ranges::copy(header, record.header());
  std::ranges::copy(payload, record.payload());
  at.written.store(written + padding + nbytes, std::memory_order_release);
  ring(peer);
  return true;
}

void Mailbox::drain(const Deliver& deliver) {
  for (size_t peer = 0; peer < size_; ++peer) {
    Cursors& at = cursors(peer, rank_);
    const uint64_t written = at.written.load(std::memory_order_acquire);
    for (uint64_t read = at.read.load(std::memory_order_relaxed); read != written;) {
      auto& record =
          *reinterpret_cast<Record*>(shared_ + ring_offset(peer, rank_) + read % ring_bytes_);
      if (record.header_bytes != 0) {
        deliver(peer, {record.header(), record.header_bytes},
                {record.payload(), record.payload_bytes});
      }
      read += footprint(record.header_bytes + record.payload_bytes);
      at.read.store(read);
      if (at.writer_is_stuck.load() && at.writer_is_stuck.exchange(0)) ring(peer);
    }
  }
}

uint32_t Mailbox::bell() const { return bell_of(rank_).count.load(); }

void Mailbox::ring(size_t rank) {
  Bell& bell = bell_of(rank);
  bell.count.fetch_add(1);
  wake(bell.count, bell.sleepers);
}

bool Mailbox::wait(uint32_t seen, bool eagerly) {
  Bell& bell = bell_of(rank_);
  return (eagerly && linger(bell.count, seen, crowded_)) || nap(bell.count, bell.sleepers, seen);
}

}  // namespace hixl
