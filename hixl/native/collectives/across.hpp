// Runs the rounds of a plan that cross between servers. Each channel carries at most one message
// per round and window.
//
// Every message carries the serial number of its run. After a mismatch, a peer may have sent
// messages that this rank will never ask for. The receiver drops them by their serial number.
#pragma once

#include "collectives/links.hpp"
#include "collectives/run.hpp"
#include "trace/trace.hpp"

namespace hixl {

class AcrossServers {
 public:
  // Messages of any size that are exchanged without a plan: one from each sender, and one to each
  // receiver. MoE sends its rows to other servers in this way.
  struct Packets {
    std::vector<std::pair<int, Bytes>> outgoing;
    std::vector<int> senders;
    std::vector<Bytes> incoming = {};  // by sender; valid until the next exchange
  };

  AcrossServers(const Topology& topology, Links& links, WaitTimes& wait_times)
      : topology_(topology), links_(links), wait_times_(wait_times) {}

  void begin() { ++serial_; }
  // These return whether they have finished. If not, call them again.
  bool send(const Run& run, const Round& round, size_t window);
  bool receive(Run& run, const Round& round, size_t window);
  bool exchange(Packets& packets);
  // Returns whether everything that was sent has left this process.
  bool flush();

  int awaited() const { return awaited_; }
  void watch(Watchlist& list) const {
    if (reading_) reading_->watch(list, true);
  }

 private:
  struct Header {
    uint64_t digest;
    int64_t sent_ns;  // by the job's clock; it separates transit time from a late sender
    uint64_t serial;
  };
  using Transfers = std::span<const Round::Transfer>;

  static Transfers message_at(const std::vector<Round::Transfer>& transfers, size_t index);
  static size_t bytes_in(const Run& run, Transfers message, Run::Range range);

  void send_to(int peer, uint64_t digest, std::span<const Bytes> payload);
  bool are_open(const Run& run, const Round& round, bool opens);
  const Message* next_from(int peer, Header& header);
  bool check_all_digests(Run& run, const Round& round);
  bool receive_message(Run& run, const Round& round, Transfers message, Run::Range range);
  bool fill(Channel& channel, const Message& message, MutableBytes target, size_t start);
  void take_steps(const Run& run, const Round& round, Run::Range range);
  void record_wait(int peer, const Header& header, size_t nbytes);
  bool wait_for(int peer, Channel* reading = nullptr);

  const Topology& topology_;
  Links& links_;
  WaitTimes& wait_times_;
  uint64_t serial_ = 0;

  size_t next_ = 0, num_checked_ = 0;  // indices into the round's sends or receives
  int awaited_ = -1;
  Channel* reading_ = nullptr;
  int64_t asked_ns_ = 0;         // when the wait for the current message began
  std::vector<int> recipients_;  // peers that may have a backlog
  std::vector<Bytes> parts_;
  std::vector<const std::byte*> views_, operands_;
  bool has_sent_packets_ = false;
  std::unique_ptr<std::byte[]> packet_memory_;
  size_t packet_capacity_ = 0;
};

}  // namespace hixl
