// Python bindings of client.hpp and server.hpp.
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>

#include "engine/client.hpp"
#include "engine/held.hpp"
#include "engine/server.hpp"
#include "transport/from_python.hpp"

namespace hixl {
namespace {

using HeldServer = OwnedByProcess<EngineServer>;
using HeldClient = OwnedByProcess<EngineClient>;

struct HeldLink {
  nb::object holder;
  HeldClient& client;
  std::shared_ptr<EngineLink> link;
};

struct HeldExchange : Exchange {
  HeldExchange(HeldLink& link, nb::object holder) : link(link), holder(holder) {}
  ~HeldExchange() {
    if (id != 0 && state() == kRunning && !link.client.is_inherited()) cancel();
  }

  Progress& progress() const { return link.client->progress; }
  // Returns false if the exchange has already succeeded.
  bool cancel() {
    const PythonLock locked(progress());
    if (id != 0) link.link->cancel(*this);
    return state() != kSucceeded;
  }

  HeldLink& link;
  nb::object holder;  // keeps alive everything that the exchange points to
};

// Returns false if the link's queue is full.
bool start(HeldExchange& self, nb::handle work, nb::dict registry, Signal& signal) {
  registry[work] = nb::none();
  signal.note_work();
  bool has_started;
  {
    PythonLock locked(self.progress());
    if (self.blocks && self.blocks->num_batches() > 1) locked.caller.will_block();
    self.signal_end(signal);
    has_started = self.link.link->post(self);
    self.progress().continue_in_background();
  }
  if (!has_started) registry.attr("pop")(work, nb::none());
  return has_started;
}

bool wait(HeldExchange& self, double seconds, bool eager) {
  if (self.state() != Task::kRunning) return true;
  PythonLock locked(self.progress());
  locked.caller.will_block();
  self.progress().wait(locked.lock, self, seconds, eager);
  if (self.link.client->is_busy()) self.progress().continue_in_background();
  return self.state() != Task::kRunning;
}

void bind_exchange(nb::module_& m) {
  nb::enum_<ReplyCode>(m, "ReplyCode")
      .value("ACCEPTED", ReplyCode::accepted)
      .value("STALE", ReplyCode::stale)
      .value("READ_ONLY", ReplyCode::read_only)
      .value("OUTSIDE", ReplyCode::outside)
      .value("SIZE_MISMATCH", ReplyCode::size_mismatch)
      .value("MALFORMED", ReplyCode::malformed);
  nb::enum_<Exchange::Failure>(m, "ExchangeFailure")
      .value("CANCELLED", Exchange::kCancelled)
      .value("REFUSED", Exchange::kRefused)
      .value("LOCAL_CLOSED", Exchange::kLocalClosed)
      .value("REMOTE_CLOSED", Exchange::kRemoteClosed)
      .value("LINK_ENDED", Exchange::kLinkEnded);
  nb::class_<HeldExchange>(m, "Exchange")
      .def("start", start)
      .def("wait", wait)
      .def("cancel", &HeldExchange::cancel)
      .def("has_ended", [](HeldExchange& self) { return self.state() != Task::kRunning; })
      .def("has_succeeded", [](HeldExchange& self) { return self.state() == Task::kSucceeded; })
      .def("signal_success",
           [](HeldExchange& self) {
             const PythonLock locked(self.progress());
             self.signal_success();
           })
      .def("result",
           [](HeldExchange& self) -> nb::object {
             if (self.kind != RequestKind::control) return nb::none();
             return nb::bytes(self.answer.data(), self.answer.size());
           })
      .def_ro("id", &HeldExchange::id)
      .def_ro("failure", &HeldExchange::failure)
      .def_ro("code", &HeldExchange::code);
}

void bind_client(nb::module_& m) {
  using Link = nb::pointer_and_handle<HeldLink>;
  m.attr("MAX_WAITING") = EngineLink::kMaxWaiting;
  m.attr("MAX_WAITING_BYTES") = EngineLink::kMaxWaitingBytes;
  nb::class_<HeldLink>(m, "EngineLink")
      .def_prop_ro("state", [](HeldLink& self) { return self.link->state(); })
      .def("control",
           [](Link self, nb::bytes message) {
             auto exchange =
                 std::make_unique<HeldExchange>(*self.p, nb::make_tuple(self.h, message));
             exchange->message = {static_cast<const std::byte*>(message.data()), message.size()};
             return exchange;
           })
      .def("transfer",
           [](Link self, bool writes, nb::handle blocks, nb::handle local, nb::handle gate,
              uint64_t token, nb::handle entry) {
             const nb::tuple held = nb::make_tuple(self.h, blocks, local, gate, entry);
             auto exchange = std::make_unique<HeldExchange>(*self.p, held);
             exchange->kind = writes ? RequestKind::write : RequestKind::read;
             exchange->blocks = nb::cast<const Blocks*>(blocks);
             exchange->local = nb::cast<const HeldWindow*>(local);
             exchange->remote_gate = nb::cast<const HeldGate*>(gate);
             exchange->token = token, exchange->entry = nb::cast<Entry*>(entry);
             require(exchange->blocks->num_batches() > 0, "there is nothing to transfer");
             return exchange;
           })
      .def("num_waiting",
           [](HeldLink& self) {
             const PythonLock locked(self.client->progress);
             return self.link->num_waiting();
           })
      .def("is_writing",
           [](HeldLink& self, uint64_t exchange_id) {
             const PythonLock locked(self.client->progress);
             return self.link->is_writing(exchange_id);
           })
      .def("close", [](HeldLink& self) {
        const PythonLock locked(self.client->progress);
        self.link->end(LinkState::disconnected);
      });
  nb::class_<HeldClient>(m, "EngineClient")
      .def(
          "__init__",
          [](HeldClient* self, Signal& signal) { new (self) HeldClient(new EngineClient(signal)); },
          nb::keep_alive<1, 2>())
      .def("connect",
           [](nb::pointer_and_handle<HeldClient> self, HeldTransport& transport,
              const std::string& ip, int port) {
             HeldLink held = {nb::borrow(self.h), *self.p, nullptr};
             {
               const PythonLock locked(held.client->progress);
               held.link = held.client->connect(*transport.transport, ip, port);
             }
             return held;
           })
      .def("close", [](HeldClient& self) { self->close(); }, nb::call_guard<Unlocked>());
}

void bind_server(nb::module_& m) {
  nb::class_<HeldServer>(m, "EngineServer")
      .def(
          "__init__",
          [](HeldServer* self, HeldTransport& transport, HeldListener& listener, Signal& signal) {
            new (self) HeldServer(
                new EngineServer(transport.transport, std::move(listener.listener), signal));
          },
          nb::keep_alive<1, 4>())
      .def("add",
           [](HeldServer& self, uint64_t token, const HeldWindow& window, bool writable) {
             const PythonLock locked(self->progress);
             self->add(token, window, writable);
           })
      .def("remove",
           [](HeldServer& self, uint64_t token) {
             const PythonLock locked(self->progress);
             self->remove(token);
           })
      .def("take_controls",
           [](HeldServer& self) {
             std::vector<EngineServer::Control> controls;
             {
               const PythonLock locked(self->progress);
               controls = self->take_controls();
             }
             nb::list taken;
             for (const auto& [connection, serial, message] : controls) {
               taken.append(
                   nb::make_tuple(connection, serial, nb::bytes(message.data(), message.size())));
             }
             return taken;
           })
      .def("reply",
           [](HeldServer& self, uint64_t connection, uint64_t serial, nb::bytes message) {
             const Bytes bytes = {static_cast<const std::byte*>(message.data()), message.size()};
             const PythonLock locked(self->progress);
             self->answer(connection, serial, bytes);
           })
      .def(
          "close", [](HeldServer& self, double linger_s) { self->close(linger_s); },
          nb::call_guard<Unlocked>());
}

}  // namespace

void bind_engine(nb::module_& m) {
  bind_exchange(m);
  bind_client(m);
  bind_server(m);
}

}  // namespace hixl
