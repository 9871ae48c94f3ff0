// Point-to-point sends and receives: matches them by tag, and moves their bytes.
//
// Every send begins with an *envelope*, a message with its tag, count and dtype. A small send is
// *eager*: its bytes travel with the envelope. Eager sends use up a credit, which the receiver
// refunds as it matches them, so the memory for unmatched messages is bounded. Any other send ends
// only after a receive has matched it and *pulled* (requested) the bytes. Within a server, a large
// array may be *lent* instead: the receiver then copies it straight from the sender's memory.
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
  Queue* queue = nullptr;  // the queue that holds it, which also gives its state
  Queue::iterator position = {};
  uint64_t id = 0;  // assigned by the sender
  size_t num_moved = 0;
  Ticks posted = 0, moved = 0;
  int64_t sent = 0;  // for a receive: the send time in the envelope
  Loan loan = {};
  bool has_sent_ahead = false;
};

// Transfers that are posted together. A batch fails as a whole, and only when none of its transfers
// can access the program's memory any more.
struct Batch : Task {
  enum Failure : uint8_t { kCancelled, kMismatch, kCancelledByPeer, kBroken, kTooMany };

  std::vector<Transfer> transfers;
  size_t num_pending = 0;
  Failure failure = kCancelled;
  size_t failed_index = 0;  // the transfer that failed
  std::string reason;
};

class Messenger {
 public:
  static constexpr size_t kMaxPending = 65'536;
  static constexpr size_t kEagerBytes = 16 << 10;

  // The ring channel to each local peer, by its index within the server, and their largest payload.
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
  // When a pending transfer last made progress. The matched transfers of a pair share one channel,
  // so progress of any of them counts for all.
  Ticks last_moved(const Transfer& transfer) const;

  // With these counts, a rank can tell when it has received everything from a peer that has left.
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
    uint64_t number;  // an envelope's count, the offset of a pull, or the refunded bytes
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
    // A send passes through these queues in order, but may skip any of them.
    Queue unsent = {}, offered = {}, pulled = {}, flushing = {};
    Queue receiving = {}, copying = {};
    size_t num_pending = 0;
    bool is_active = false;
    uint64_t next_id = 0, num_sent = 0, num_received = 0;
    uint32_t num_retracts_seen = 0;
    size_t credit = 0, owed = 0;
    int num_sent_ahead = 0;
    Ticks moved = 0;  // when a matched transfer last moved bytes
    size_t unreported_bytes = 0;
  };

  // messenger.cpp
  Channel* channel_of(const Pair& pair) const;
  void advance(Pair& pair, bool sweeps);
  bool deliver(Pair& pair, Channel& channel, const Message& message);
  void send_message(Pair& pair, Header header, Bytes payload = {}, std::string_view dtype = {});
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
  void on_pull(Pair& pair, const Header& header);
  void finish_once_flushed(Pair& pair, Channel& channel, Transfer& send);

  // receiving.cpp
  void start_receive(Transfer& receive);
  void on_envelope(Pair& pair, const Envelope& envelope);
  Transfer* oldest_receive(int64_t tag, int peer) const;
  bool match(Pair& pair, const Envelope& envelope, Transfer& receive);
  bool on_data(Pair& pair, Channel& channel, const Message& message, uint64_t id);
  void on_retract(Pair& pair, const Header& header);
  bool try_copy(Pair& pair, Loan loan, MutableBytes target);
  void copy_loan(Pair& pair);

  static constexpr size_t kCreditBytes = 2 << 20;
  static constexpr size_t kEnvelopeCost = 128;  // so that empty messages use up credit too
  // Over a network, the first `kAheadBytes` of a large send travel with the envelope, which hides
  // the round trip of the pull. A pair has at most `kMaxSentAhead` such sends unmatched at once.
  static constexpr size_t kAheadBytes = 128 << 10;
  static constexpr int kMaxSentAhead = 2;
  static constexpr size_t kBytesPerTurn = 1 << 20;  // so that other work can make progress

  // A lender cannot see that the receiver is copying. So the receiver reports its progress after
  // this many bytes, and the lender does not time out.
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
  std::vector<Pair*> active_;  // the pairs with pending transfers or a backlog
  Queue posted_;               // receives that have not matched
  std::map<Transfer::Key, Unmatched> unmatched_;
  uint64_t next_order_ = 0;  // gives the order of arrival in both maps
  size_t num_pending_ = 0, num_from_any_ = 0;
  std::optional<std::string> broken_reason_;  // set when the messenger has become unusable
};

}  // namespace hixl
