#include "transport/curve.hpp"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <optional>

#include "kernels/kernels.hpp"
#include "transport/descriptor.hpp"
#include "transport/libzmq.hpp"

namespace hixl {

struct CurveTransport::Shared {
  Libzmq zmq;
  void* context;
  size_t window_bytes;
  int linger_ms = 0;
};

namespace {

using Shared = CurveTransport::Shared;

constexpr size_t kMessageCost = 128;             // so that empty messages use up the window too
constexpr size_t kMaxUnreadWithoutWindow = 128;  // messages

std::string endpoint(const std::string& ip, int port) {
  return "tcp://" + (ip.find(':') == ip.npos ? ip : '[' + ip + ']') + ':' + std::to_string(port);
}

// Any call that handles a socket's commands can fail with EINTR, even one that does not block.
int uninterrupted(auto call) {
  for (;;) {
    if (const int result = call(); result >= 0 || errno != EINTR) return result;
  }
}

class Frame {
 public:
  explicit Frame(const Libzmq& zmq) : zmq_(zmq) { zmq.msg_init(&frame_); }
  Frame(const Libzmq& zmq, std::span<const Bytes> parts) : zmq_(zmq) {
    if (zmq.msg_init_size(&frame_, total_bytes(parts)) != 0) throw std::bad_alloc();
    auto* to = static_cast<std::byte*>(zmq.msg_data(&frame_));
    for (Bytes part : parts) copy_bytes(to, part.data(), part.size()), to += part.size();
  }
  Frame(Frame&& other) : zmq_(other.zmq_), frame_(other.frame_) { zmq_.msg_init(&other.frame_); }
  ~Frame() { zmq_.msg_close(&frame_); }

  Libzmq::Frame* get() { return &frame_; }
  Bytes bytes() { return {static_cast<std::byte*>(zmq_.msg_data(get())), zmq_.msg_size(get())}; }

 private:
  const Libzmq& zmq_;
  Libzmq::Frame frame_;
};

using Frames = std::deque<Frame>;  // of one message

class Socket {
 public:
  Socket(std::shared_ptr<Shared> shared, int type, const CurveTransport::Options& options)
      : shared(shared), zmq(shared->zmq), handle(zmq.socket(shared->context, type)) {
    if (!handle) throw_errno("zmq_socket");
    for (const auto& [option, value] : options) {
      if (zmq.setsockopt(handle, option, value.data(), value.size()) == 0) continue;
      const int code = errno;
      zmq.close(handle);
      throw_errno("zmq_setsockopt", code);
    }
  }
  Socket(const Socket&) = delete;
  ~Socket() {
    const int linger_ms = lingers ? shared->linger_ms : 0;
    zmq.setsockopt(handle, Libzmq::kLinger, &linger_ms, sizeof linger_ms);
    zmq.close(handle);
  }

  void bind(const std::string& address) {
    if (uninterrupted([&] { return zmq.bind(handle, address.c_str()); })) throw_errno("zmq_bind");
  }

  void connect(const std::string& address) {
    const auto call = [&] { return zmq.connect(handle, address.c_str()); };
    if (uninterrupted(call)) throw_errno("zmq_connect");
  }

  void monitor(const std::string& address, int events) {
    const auto call = [&] { return zmq.socket_monitor(handle, address.c_str(), events); };
    if (uninterrupted(call)) throw_errno("zmq_socket_monitor");
  }

  // Errors are ignored: a send fails only if the peer has disconnected, or has made more requests
  // than its protocol allows.
  void send(Frames& frames) {
    for (Frame& frame : frames) {
      const int flags = Libzmq::kDontWait | (&frame == &frames.back() ? 0 : Libzmq::kSendMore);
      if (uninterrupted([&] { return zmq.msg_send(frame.get(), handle, flags); }) < 0) return;
    }
  }

  // Returns no frames if no message has arrived.
  Frames receive() {
    Frames frames;
    for (bool more = true; more; more = zmq.msg_more(frames.back().get())) {
      Libzmq::Frame* frame = frames.emplace_back(zmq).get();
      if (uninterrupted([&] { return zmq.msg_recv(frame, handle, Libzmq::kDontWait); }) < 0) {
        return {};
      }
    }
    return frames;
  }

  // ZeroMQ's descriptor is edge-triggered, and any call on the socket may have consumed the edge.
  void watch(Watchlist& list) {
    list.add(number(Libzmq::kFd), POLLIN);
    list.is_ready |= number(Libzmq::kEvents) & Libzmq::kReadable;
  }

  const std::shared_ptr<Shared> shared;
  const Libzmq& zmq;
  void* const handle;
  bool lingers = true;

 private:
  int number(int option) {
    int value = 0;
    size_t nbytes = sizeof value;
    uninterrupted([&] { return zmq.getsockopt(handle, option, &value, &nbytes); });
    return value;
  }
};

// The base of both ends. `pump` receives every message that libzmq has, and passes each to `take`.
class CurveChannel : public Channel {
 public:
  CurveChannel(std::shared_ptr<Socket> socket, std::string route, Activity& activity)
      : socket_(std::move(socket)), route_(std::move(route)), activity_(activity) {}

  void send(Bytes header, std::span<const Bytes> payload) override {
    if (header.empty() || header.size() > kMaxHeaderBytes) {
      throw std::invalid_argument("the header is empty or too long");
    }
    const size_t cost = total_bytes(payload) + kMessageCost;
    backlog_.push_back({frames_of(header, payload), cost});
    backlog_bytes_ += cost;
    flush();
  }

  size_t flush() override {
    if (is_window_full()) pump();
    for (; !backlog_.empty() && !is_window_full(); backlog_.pop_front()) {
      auto& [frames, cost] = backlog_.front();
      if (state_ == LinkState::open) socket_->send(frames);
      backlog_bytes_ -= cost, unacknowledged_bytes_ += cost, ++activity_;
    }
    return backlog_bytes_;
  }

  bool has_room(size_t nbytes) override { return Channel::has_room(nbytes) && !is_window_full(); }

  const Message* peek() override {
    if (has_message_) return &message_;
    if (inbox_.empty()) pump();
    if (inbox_.empty()) return nullptr;
    Frames& frames = inbox_.front();
    payload_ = frames.size() > 1 ? frames[1].bytes() : frames[0].bytes().first(0);
    message_ = {frames[0].bytes(), payload_.size(), payload_.size()};
    has_message_ = true;
    return &message_;
  }

  size_t read(MutableBytes target) override {
    const size_t nbytes = std::min(target.size(), message_.unread);
    copy_bytes(target.data(), payload_.last(message_.unread).data(), nbytes);
    message_.unread -= nbytes;
    return nbytes;
  }

  const std::byte* view() override {
    const Bytes rest = payload_.last(message_.unread);
    if (rest.empty() || reinterpret_cast<uintptr_t>(rest.data()) % alignof(max_align_t) == 0) {
      return rest.data();
    }
    aligned_.assign(rest.begin(), rest.end());
    payload_ = aligned_;
    return payload_.data();
  }

  void pop() override {
    inbox_.pop_front();
    has_message_ = false, ++activity_;
    popped_bytes_ += message_.nbytes + kMessageCost;
    if (window_bytes() == 0 || popped_bytes_ < window_bytes() / 2) return;
    const Bytes acknowledged = bytes_of(popped_bytes_);
    Frames frames = frames_of({}, {&acknowledged, 1});
    socket_->send(frames);
    popped_bytes_ = 0;
  }

  void watch(Watchlist& list, bool reads) override {
    if (!reads && !is_window_full()) return;
    pump();
    if (state_ == LinkState::open) watch_sockets(list);
    list.is_ready |= reads && !has_message_ && !inbox_.empty();
  }

  void take(Frames frames) {
    ++activity_;
    if (state_ == LinkState::broken) return;
    uint64_t acknowledged;
    const bool has_too_many_unread =
        window_bytes() == 0 && inbox_.size() >= kMaxUnreadWithoutWindow;
    if (has_too_many_unread || frames.empty() || frames.size() > 2 ||
        frames[0].bytes().size() > kMaxHeaderBytes) {
      state_ = LinkState::broken;
    } else if (frames[0].bytes().empty() && parse(frames.back().bytes(), acknowledged)) {
      unacknowledged_bytes_ -= std::min(unacknowledged_bytes_, acknowledged);
    } else {
      inbox_.push_back(std::move(frames));
    }
  }

 protected:
  virtual void pump() = 0;
  virtual void watch_sockets(Watchlist& list) { socket_->watch(list); }

  const std::shared_ptr<Socket> socket_;
  const std::string route_;  // the peer's routing id at the ROUTER; empty on a DEALER
  Activity& activity_;

 private:
  size_t window_bytes() const { return socket_->shared->window_bytes; }
  bool is_window_full() const {
    return state_ == LinkState::open && window_bytes() && unacknowledged_bytes_ >= window_bytes();
  }

  Frames frames_of(Bytes header, std::span<const Bytes> payload) const {
    Frames frames;
    const Bytes route = std::as_bytes(std::span(route_));
    if (!route.empty()) frames.emplace_back(socket_->zmq, std::span(&route, 1));
    frames.emplace_back(socket_->zmq, std::span(&header, 1));
    if (total_bytes(payload) != 0) frames.emplace_back(socket_->zmq, payload);
    return frames;
  }

  std::deque<std::pair<Frames, size_t>> backlog_;
  size_t backlog_bytes_ = 0;
  uint64_t unacknowledged_bytes_ = 0, popped_bytes_ = 0;

  std::deque<Frames> inbox_;
  Message message_;
  Bytes payload_;
  std::vector<std::byte> aligned_;
  bool has_message_ = false;
};

class DialledChannel final : public CurveChannel {
 public:
  DialledChannel(std::shared_ptr<Socket> socket, const std::string& address, Activity& activity)
      : CurveChannel(socket, "", activity), monitor_(socket->shared, Libzmq::kPair, {}) {
    static std::atomic<uint64_t> serial;
    const std::string events = "inproc://hixl-monitor-" + std::to_string(++serial);
    const int endings = Libzmq::kConnectRetried | Libzmq::kDisconnected | Libzmq::kHandshakeFailed;
    monitor_.lingers = false;
    socket->monitor(events, endings);
    monitor_.connect(events);
    socket->connect(address);
  }
  ~DialledChannel() {
    pump();
    socket_->lingers = state_ == LinkState::open;
    socket_->zmq.socket_monitor(socket_->handle, nullptr, 0);
  }

 private:
  // Checks for a disconnection first, so that no message that arrived before it is missed.
  void pump() override {
    Frames event = state_ == LinkState::open ? monitor_.receive() : Frames();
    for (Frames frames; !(frames = socket_->receive()).empty();) take(std::move(frames));
    if (uint16_t kind; !event.empty() && parse(event[0].bytes(), kind)) {
      state_ = kind == Libzmq::kConnectRetried ? LinkState::refused : LinkState::disconnected;
      ++activity_;
    }
  }
  void watch_sockets(Watchlist& list) override { socket_->watch(list), monitor_.watch(list); }

  Socket monitor_;
};

class AcceptedChannel;

// The ROUTER socket. Accepted channels share it with the listener, and may outlive the listener.
struct Router {
  void pump();

  std::shared_ptr<Socket> socket;
  std::map<std::string, AcceptedChannel*> channels = {};
  std::map<std::string, std::deque<Frames>> unaccepted = {};
};

class AcceptedChannel final : public CurveChannel {
 public:
  AcceptedChannel(std::shared_ptr<Router> router, const std::string& route, Activity& activity)
      : CurveChannel(router->socket, route, activity), router_(router) {
    router->channels[route] = this;
  }
  ~AcceptedChannel() { router_->channels.erase(route_); }

  bool is_connectionless() const override { return true; }

 private:
  void pump() override { router_->pump(); }

  const std::shared_ptr<Router> router_;
};

void Router::pump() {
  for (Frames frames; !(frames = socket->receive()).empty();) {
    const Bytes id = frames[0].bytes();
    const std::string route(reinterpret_cast<const char*>(id.data()), id.size());
    frames.pop_front();
    if (const auto known = channels.find(route); known != channels.end()) {
      known->second->take(std::move(frames));
    } else {
      unaccepted[route].push_back(std::move(frames));
    }
  }
}

class CurveListener final : public Listener {
 public:
  CurveListener(std::shared_ptr<Socket> socket, const std::string& address)
      : router_(std::make_shared<Router>(Router{socket})) {
    socket->bind(address);
  }

  std::unique_ptr<Channel> accept(Activity& activity) override {
    router_->pump();
    if (router_->unaccepted.empty()) return nullptr;
    auto first = router_->unaccepted.extract(router_->unaccepted.begin());
    auto channel = std::make_unique<AcceptedChannel>(router_, first.key(), activity);
    for (Frames& frames : first.mapped()) channel->take(std::move(frames));
    return channel;
  }

  void watch(Watchlist& list) override {
    router_->socket->watch(list);
    list.is_ready |= !router_->unaccepted.empty();
  }

  int port() const override {
    char address[256] = {};
    size_t nbytes = sizeof address;
    const Socket& socket = *router_->socket;
    socket.zmq.getsockopt(socket.handle, Libzmq::kLastEndpoint, address, &nbytes);
    return std::stoi(std::strrchr(address, ':') + 1);
  }

 private:
  const std::shared_ptr<Router> router_;
};

}  // namespace

CurveTransport::CurveTransport(const std::string& library, void* context, Options listening,
                               Options connecting, size_t window_bytes)
    : shared_(new Shared{Libzmq(library), context, window_bytes}),
      listening_(std::move(listening)),
      connecting_(std::move(connecting)) {}

std::unique_ptr<Listener> CurveTransport::listen(const std::string& ip, int port) {
  auto socket = std::make_shared<Socket>(shared_, Libzmq::kRouter, listening_);
  return std::make_unique<CurveListener>(socket, endpoint(ip, port));
}

std::unique_ptr<Channel> CurveTransport::connect(const std::string& ip, int port,
                                                 Activity& activity) {
  auto socket = std::make_shared<Socket>(shared_, Libzmq::kDealer, connecting_);
  return std::make_unique<DialledChannel>(socket, endpoint(ip, port), activity);
}

void CurveTransport::linger(double seconds) { shared_->linger_ms = seconds * 1000; }

}  // namespace hixl
