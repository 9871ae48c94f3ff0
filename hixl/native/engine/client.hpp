// The client side of an engine: its links (connections) to other engines, and their exchanges.
//
// An *exchange* is a series of requests, and it ends when all of them are answered. Only a bounded
// window of requests is unanswered at once, so memory is bounded however large a transfer is. A
// cancelled exchange just stops sending. Its late answers are dropped, and the link stays usable.
//
// Hold the lock of the client's `progress` for every call, unless a comment says otherwise.
#pragma once

#include <deque>
#include <list>

#include "engine/wire.hpp"
#include "trace/trace.hpp"
#include "transport/progress.hpp"

namespace hixl {

struct Exchange : Task {
  enum Failure : uint8_t { kCancelled, kRefused, kLocalClosed, kRemoteClosed, kLinkEnded };

  // The caller sets these: either a control message, or the blocks of a transfer.
  RequestKind kind = RequestKind::control;
  Bytes message;
  const Blocks* blocks = nullptr;
  const Window* local = nullptr;
  // A gate in this process, shut when the remote region is closed here.
  const Gate* remote_gate = nullptr;
  uint64_t token = 0;
  Entry* entry = nullptr;  // the trace entry, which is ended on success

  // The outcome.
  std::vector<std::byte> answer;
  Failure failure = kCancelled;
  ReplyCode code = ReplyCode::accepted;

  uint64_t id = 0;
  size_t count = 1, num_sent = 0, num_answered = 0;
  std::list<Exchange*>::iterator position;  // in its queue, until all its requests are sent
};

class EngineLink {
 public:
  static constexpr size_t kMaxWaiting = 65'536;         // exchanges
  static constexpr size_t kMaxWaitingBytes = 64 << 20;  // of control messages

  EngineLink(std::unique_ptr<Channel> channel, Signal& signal, Activity& activity)
      : channel_(std::move(channel)), signal_(signal), activity_(activity) {}

  // Does nothing and returns false if the queue is full.
  bool post(Exchange& exchange);
  void cancel(Exchange& exchange);
  // Whether a write of this exchange may still reach the remote region.
  bool is_writing(uint64_t exchange_id) const;
  // Closes the link, and fails all its exchanges.
  void end(LinkState state);

  void advance();
  void watch(Watchlist& list);
  bool is_busy() const { return channel_ && (num_waiting_ != 0 || !unanswered_.empty()); }

  // Any thread may call `state`. The signal is raised when the state changes.
  LinkState state() const { return state_; }
  size_t num_waiting() const { return num_waiting_; }

 private:
  struct Unanswered {
    uint64_t serial, exchange_id;
    Exchange* exchange;  // null once the exchange has ended
    RequestKind kind;
    size_t batch, nbytes;
  };

  std::list<Exchange*>& queue_of(const Exchange& exchange) { return queues_[exchange.count > 1]; }
  void send_more();
  void send_request(Exchange& exchange);
  bool take_answer(const Message& message);
  bool take_bytes(const Message& message, const Unanswered& request);
  size_t split(const Exchange& exchange, size_t batch);
  void finish(Exchange& exchange, Task::State state, Exchange::Failure failure = {});

  std::unique_ptr<Channel> channel_;  // null once the link has ended
  Signal& signal_;
  Activity& activity_;
  std::atomic<LinkState> state_ = LinkState::open;

  std::list<Exchange*> queues_[2];  // exchanges of one request go before longer ones
  std::deque<Unanswered> unanswered_;
  uint64_t next_serial_ = 0, next_id_ = 0;
  size_t num_waiting_ = 0, waiting_bytes_ = 0, window_bytes_ = 0;
  std::vector<Extent> local_, remote_;  // the extents of one batch
  std::vector<std::byte> header_;
  std::vector<Bytes> parts_;
};

class EngineClient final : Progress::Client {
 public:
  explicit EngineClient(Signal& signal) : signal_(signal) { progress.start(); }
  ~EngineClient() { progress.stop(); }

  std::shared_ptr<EngineLink> connect(Transport& transport, const std::string& ip, int port);
  bool is_busy() const override;
  // Closes every link. Call this without the lock.
  void close();

  Progress progress{*this, -1};

 private:
  void advance(bool sweeps) override;
  void watch(Watchlist& list) override;
  bool should_spin() const override { return true; }

  Signal& signal_;
  std::vector<std::shared_ptr<EngineLink>> links_;
  bool is_closed_ = false;
};

}  // namespace hixl
