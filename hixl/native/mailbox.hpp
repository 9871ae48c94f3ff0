// Ordered messages between the ranks of one server.
//
// Each ordered pair of ranks has a ring with one writer and one reader. Each rank has a *bell*:
// a counter that rises whenever there may be something new for it to do.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "wait.hpp"

namespace hixl {

class Mailbox {
 public:
  using Bytes = std::span<const std::byte>;
  using Deliver = std::function<void(size_t peer, Bytes header, Bytes payload)>;

  // The bells and cursors, which must start zeroed. The rings lie after them.
  static size_t control_bytes(size_t size);

  Mailbox(std::byte* shared, size_t rank, size_t size, size_t ring_bytes, bool crowded);

  size_t ring_offset(size_t sender, size_t receiver) const;

  // Returns false if the ring is full; my bell then rings when the peer has made room.
  // A message may fill half a ring at most.
  bool put(size_t peer, Bytes header, Bytes payload);

  // Hands over every message that has arrived. Its bytes are valid during the call only.
  void drain(const Deliver& deliver);

  uint32_t bell() const;
  void ring(size_t rank);
  // Waits, for about one nap at most, until my bell differs from `seen`. Returns whether it does.
  bool wait(uint32_t seen, bool eagerly);

 private:
  struct Bell;
  struct Cursors;

  Bell& bell_of(size_t rank) const;
  Cursors& cursors(size_t sender, size_t receiver) const;

  std::byte* const shared_;
  const size_t rank_, size_, ring_bytes_;
  const bool crowded_;
};

}  // namespace hixl
