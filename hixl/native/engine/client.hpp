// The calling side of an engine: its links to other engines, and the exchanges on them.
//
// An *exchange* is a series of requests that ends when all are answered. Only a bounded window of
// requests is unanswered at once, so memory is bounded however large a transfer is. An exchange
// that is cancelled just stops sending, and its late answers are dropped: the link goes on.
//
// Except where a call says otherwise, hold the lock of the client's `progress`.
#pragma once

#include <deque>
#include <list>

#include "engine/wire.hpp"
#include "trace/trace.hpp"
#include "transport/progress.hpp"

namespace hixl {

struct Exchange : Task {
  enum Failure : uint8_t { kCancelled, kRefused, kLocalClosed, kRemoteClosed, kLinkEnded };

  // What the caller sets: a control message, or the blocks of a transfer.
  RequestKind kind = RequestKind::control;
  Bytes message;
  const Blocks* blocks = nullptr;
  const Window* local = nullptr;
  const Gate* remote_gate = nullptr;  // this process's own, for the remote region as it was opened
  uint64_t token = 0;
  Entry* entry = nullptr;  // is ended on success

  // The outcome.
  std::vector<std::byte> answer;
  Failure failure = kCancelled;
  AnswerCode code = AnswerCode::accepted;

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

  // Returns false, having done nothing, if too much is waiting already.
  bool post(Exchange& exchange);
  void cancel(Exchange& exchange);
  // Whether bytes of it may yet land.
  bool is_writing(uint64_t exchange_id) const;
  // Fails all its exchanges.
  void end(LinkState state);

  void advance();
  void watch(Watchlist& list);
  bool is_busy() const { return channel_ && (num_waiting_ != 0 || !unanswered_.empty()); }

  // For any thread. The signal is raised when it changes.
  LinkState state() const { return state_; }
  size_t num_waiting() const { return num_waiting_; }

 private:
  struct Unanswered {
    uint64_t serial, exchange_id;
    Exchange* exchange;  // null once that has ended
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

  std::unique_ptr<Channel> channel_;  // null once it has ended
  Signal& signal_;
  Activity& activity_;
  std::atomic<LinkState> state_ = LinkState::open;

  std::list<Exchange*> queues_[2];  // those of one request pass the longer ones
  std::deque<Unanswered> unanswered_;
  uint64_t next_serial_ = 0, next_id_ = 0;
  size_t num_waiting_ = 0, waiting_bytes_ = 0, window_bytes_ = 0;
  std::vector<Extent> local_, remote_;  // of one batch
  std::vector<std::byte> header_;
  std::vector<Bytes> parts_;
};

class EngineClient final : Progress::Client {
 public:
  explicit EngineClient(Signal& signal) : signal_(signal) { progress.start(); }
  ~EngineClient() { progress.stop(); }

  std::shared_ptr<EngineLink> dial(Transport& transport, const std::string& ip, int port);
  bool is_busy() const override;
  // Ends every link. Call it without the lock.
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
