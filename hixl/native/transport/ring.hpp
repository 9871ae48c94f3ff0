// A channel through shared memory, with one ring buffer of records for each direction.
//
// The reader polls the first word of the next record, so a short message costs it one cache line.
// Before the writer publishes a record, it clears the first word of the following record.
//
// tests/native/models/ring_channel.py is a separate model of this protocol: change the two
// together.
#pragma once

#include <deque>
#include <functional>

#include "base/wait.hpp"
#include "transport/channel.hpp"
#include "transport/doorbell.hpp"

namespace hixl {

class RingChannel final : public Channel {
 public:
  // The shared state of one direction. It starts zeroed.
  struct Control {
    alignas(kCacheLine) std::atomic<uint64_t> read;          // total bytes consumed; never wraps
    alignas(kCacheLine) Word is_reserved;                    // the ring has memory, and may be read
    Word num_retracted;                                      // see `retract`
    std::atomic<uint64_t> reader;                            // the name of the reader's doorbell
    std::atomic<uint64_t> sleeping_reader, sleeping_writer;  // a doorbell's name, or 0
  };
  struct Direction {
    Control* control;
    std::byte* ring;
  };
  // Allocates a ring's pages, so that a memory shortage is an exception and not a SIGBUS.
  using Reserve = std::function<void(MutableBytes ring)>;

  // A header and its payload may together fill a quarter of `ring_bytes`.
  RingChannel(Direction out, Direction in, size_t ring_bytes, Reserve reserve,
              const Doorbell& doorbell, Activity& activity);

  using Channel::send;
  void send(Bytes header, std::span<const Bytes> payload) override;
  size_t flush() override;
  bool has_room(size_t nbytes) override;
  const Message* peek() override;
  size_t read(MutableBytes target) override;
  const std::byte* view() override { return payload_ + message_.nbytes - message_.unread; }
  void pop() override;
  void watch(Watchlist& list, bool reads) override;

  // A sender that has lent memory calls `retract` if it must reuse that memory before the peer has
  // finished reading. If the reader finds the count unchanged after its copy, the copy is correct.
  void retract();
  uint32_t num_retracted_by_peer() const;

  bool past_cache = false;  // whether writes of payloads bypass the cache

 private:
  struct Record;
  struct Held {
    std::vector<std::byte> header, payload;
  };

  Record& record_at(const Direction& direction, uint64_t cursor) const;
  bool fits(size_t footprint);
  bool try_write(Bytes header, std::span<const Bytes> payload);
  void wake(std::atomic<uint64_t>& sleeper) const;

  const Direction out_, in_;
  const size_t ring_bytes_;
  const Reserve reserve_;
  const Doorbell& doorbell_;
  Activity& activity_;

  uint64_t written_ = 0, seen_read_ = 0;
  bool is_full_ = false;
  std::deque<Held> backlog_;
  size_t backlog_bytes_ = 0;

  uint64_t read_ = 0;
  bool may_read_ = false;
  Message message_;
  const std::byte* payload_ = nullptr;  // null while there is no message
};

}  // namespace hixl
