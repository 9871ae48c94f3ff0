// Sends and receives: pairing them by tag, and moving their bytes.
//
// Every send begins with an *envelope*. A small one is *eager*: its bytes come along, paid for from
// a credit that the receiver refunds as it takes them, so what waits unmatched is bounded. Any
// other ends only after a receive has matched it and *pulled* the bytes. Within a server a large
// one may be *lent* instead, and the receiver then copies it from where it lies.
#pragma once

#include <map>
#include <optional>
#include <string_view>

#include "collectives/links.hpp"
#include "collectives/lockstep.hpp"
#include "collectives/peer_memory.hpp"
#include "collectives/table.hpp"
#include "collectives/topology.hpp"
#include "transport/progress.hpp"
#include "transport/ring.hpp"

namespace hixl {

struct Batch;

// One send or receive.
struct Transfer {
  static constexpr int kAnyPeer = -1;
  static constexpr size_t kMaxDtypeBytes = 128;
  struct Key {
    int64_t tag;
    int peer;
    uint64_t id;
    auto operator<=>(const Key&) const = default;
  };
  using Queue = std::map<Key, Transfer*>;

  bool is_send;
  int peer;  // a receive's may be `kAnyPeer`, until it has matched
  int64_t tag;
  Span data;
  uint64_t count;  // both sides must agree on this and on the dtype
  std::string_view dtype;
  Entry entry;
  double delay_s = 0;  // an injected fault: a receive takes this much longer

  Batch* batch = nullptr;
  Queue* queue = nullptr;  // where it waits, which is also how far it has come
  Queue::iterator position = {};
  uint64_t id = 0;  // the sender's
  size_t num_moved = 0;
  Ticks posted = 0, moved = 0;
  int64_t sent = 0;  // of a receive, from the envelope
  Loan loan = {};
  bool has_sent_ahead = false;
};

// Transfers that go on together. It fails as a whole, and only once none of them can touch memory.
struct Batch : Task {
  enum Failure : uint8_t { kCancelled, kMismatch, kGivenUp, kBroken, kTooMany };

  std::vector<Transfer> transfers;
  size_t num_pending = 0;
  Failure failure = kCancelled;
  size_t culprit = 0;  // the transfer that failed
  std::string reason;
};

class Messenger {
 public:
  static constexpr size_t kMaxPending = 65'536;
  static constexpr size_t kEagerBytes = 16 << 10;

  // By index within the server, and the most that one of their messages holds.
  struct Rings {
    std::vector<std::unique_ptr<RingChannel>> channels;
    size_t max_payload_bytes;
  };

  Messenger(const Topology& topology, const Table& table, Rings rings, Links& links,
            Lockstep& lockstep, PeerMemory& memory, const WaitTimes& wait_times,
            Activity& activity);

  void post(Batch& batch);
  void cancel(Batch& batch);
  void fail_all(Batch::Failure failure, const std::string& reason);

  void advance(bool sweeps);
  void watch(Watchlist& list);
  bool is_busy() const { return !active_.empty() || num_pending_ != 0; }
  bool has_pending() const { return num_pending_ != 0; }
  bool should_spin() const;
  // Of a pending transfer. Matched ones take turns, so each counts the progress of all.
  Ticks last_moved(const Transfer& transfer) const;

  // So that a rank can tell when all has come from one that has left.
  uint64_t num_received(int peer) const { return pairs_[peer].num_received; }
  uint64_t num_delivered(int peer);

 private:
  using Queue = Transfer::Queue;
  enum class Kind : uint8_t { eager, envelope, loan, pull, copying, data, refund, retract, refuse };
  // An envelope's header is followed by the name of its dtype.
  struct Header {
    Kind kind;
    uint64_t id : 56;
    int64_t tag;
    uint64_t number;  // an envelope's count, where a pull starts, or what is refunded
    int64_t sent;     // in ticks within a server, and otherwise by the job's clock
  };
  struct Envelope {
    Header header;
    std::string_view dtype;
    Bytes payload;
  };
  struct Unmatched {
    Header header;
    std::string dtype;
    std::vector<std::byte> payload;
    uint64_t arrival;
  };
  struct Pair {
    int peer;
    RingChannel* ring = nullptr;
    // A send goes through these in order, but may skip any.
    Queue unsent = {}, offered = {}, pulled = {}, flushing = {};
    Queue receiving = {}, copying = {};
    size_t num_pending = 0;
    bool is_active = false;
    uint64_t next_id = 0, num_sent = 0, num_received = 0;
    uint32_t num_retracts_seen = 0;
    size_t credit = 0, owed = 0;
    int num_sent_ahead = 0;
    Ticks moved = 0;  // when bytes of a matched transfer last did
    size_t unreported_bytes = 0;
  };

  // messenger.cpp
  Channel* channel_of(const Pair& pair) const;
  void advance(Pair& pair, bool sweeps);
  bool deliver(Pair& pair, Channel& channel, const Message& message);
  void tell(Pair& pair, Header header, Bytes payload = {}, std::string_view dtype = {});
  void activate(Pair& pair);
  void move_to(Transfer& transfer, Queue& queue, Transfer::Key key);
  void move_to(Transfer& transfer, Queue& queue) { move_to(transfer, queue, {0, 0, transfer.id}); }
  static Transfer* find(const Queue& queue, uint64_t id);
  void finish(Transfer& transfer);
  void fail(Transfer& transfer, Batch::Failure failure, std::string reason);
  void fail(Batch& batch, Batch::Failure failure, std::string reason);
  void withdraw(Transfer& transfer);
  void release(Transfer& transfer);
  void record(Transfer& transfer, bool has_succeeded);

  // sending.cpp
  void start_send(Transfer& send);
  bool offer(Pair& pair, Channel& channel, Transfer& send, bool may_skip_credit);
  void push(Pair& pair, Channel& channel);
  void hear_pull(Pair& pair, const Header& header);
  void finish_once_flushed(Pair& pair, Channel& channel, Transfer& send);

  // receiving.cpp
  void start_receive(Transfer& receive);
  void hear_envelope(Pair& pair, const Envelope& envelope);
  Transfer* oldest_receive(int64_t tag, int peer) const;
  bool match(Pair& pair, const Envelope& envelope, Transfer& receive);
  bool hear_data(Pair& pair, Channel& channel, const Message& message, uint64_t id);
  void hear_retract(Pair& pair, const Header& header);
  bool try_copy(Pair& pair, Loan loan, MutableBytes target);
  void copy_loan(Pair& pair);

  static constexpr size_t kCreditBytes = 2 << 20;
  static constexpr size_t kEnvelopeCost = 128;  // so that empty messages use up credit too
  // On a network, this much of a larger message follows its envelope unasked, which hides the
  // pull's round trip. Only `kMaxSentAhead` such messages of a pair are unmatched at once.
  static constexpr size_t kAheadBytes = 128 << 10;
  static constexpr int kMaxSentAhead = 2;
  static constexpr size_t kBytesPerTurn = 1 << 20;  // so that other work gets its turn

  // A lender sees nothing move, so it is told that the copying goes on, and does not time out.
  static constexpr size_t kReportEveryBytes = 32 << 20;

  const Topology& topology_;
  const Table& table_;
  const Rings rings_;
  Links& links_;
  Lockstep& lockstep_;
  PeerMemory& memory_;
  const WaitTimes& wait_times_;
  Activity& activity_;
  const double tick_s_ = seconds_per_tick();

  std::vector<Pair> pairs_;
  std::vector<Pair*> active_;  // those with anything pending or unflushed
  Queue posted_;               // receives that have not matched
  std::map<Transfer::Key, Unmatched> unmatched_;
  uint64_t next_order_ = 0;  // of both
  size_t num_pending_ = 0, num_from_any_ = 0;
  std::optional<std::string> damage_;  // why the protocol cannot be trusted any more
};

}  // namespace hixl
