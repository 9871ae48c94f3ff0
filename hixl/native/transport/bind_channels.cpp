// Python bindings of the transports, and of bare channels, which only tests use.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/memory.hpp"
#include "transport/curve.hpp"
#include "transport/from_python.hpp"
#include "transport/ring.hpp"
#include "transport/tcp.hpp"

namespace hixl {
namespace {

Activity unwatched_activity = 0;  // the GIL guards it

struct BareChannel {
  std::unique_ptr<Doorbell> doorbell;  // only for a ring channel
  std::unique_ptr<Channel> channel;

  Channel& operator*() const {
    require(channel != nullptr, "the channel is closed");
    return *channel;
  }
  const Message& message() const {
    const Message* const message = (**this).peek();
    require(message, "no message has arrived");
    return *message;
  }
};

BareChannel make_ring(Mapping& shared, size_t side, size_t ring_bytes) {
  constexpr size_t kPage = 4096;
  require(side < 2 && kPage + 2 * ring_bytes <= shared.nbytes(), "the rings do not fit");
  const auto direction = [&](size_t index) {
    auto* const controls = reinterpret_cast<RingChannel::Control*>(shared.data());
    return RingChannel::Direction{controls + index, shared.data() + kPage + index * ring_bytes};
  };
  BareChannel bare = {std::make_unique<Doorbell>(), nullptr};
  bare.channel = std::make_unique<RingChannel>(
      direction(side), direction(1 - side), ring_bytes, [](MutableBytes) {}, *bare.doorbell,
      unwatched_activity);
  return bare;
}

CurveTransport::Options options_in(nb::dict given) {
  CurveTransport::Options options;
  for (const auto [option, value] : given) {
    const View view(value);
    options.emplace_back(nb::cast<int>(option),
                         std::string(reinterpret_cast<char*>(view.data()), view.nbytes()));
  }
  return options;
}

void bind_bare_channel(nb::module_& m) {
  nb::class_<BareChannel>(m, "Channel")
      .def_static("ring", make_ring, nb::keep_alive<0, 1>())
      .def("send",
           [](BareChannel& self, nb::handle header, nb::list parts) {
             std::vector<View> views;
             std::vector<Bytes> payload;
             for (nb::handle part : parts) payload.push_back(views.emplace_back(part).bytes());
             (*self).send(View(header).bytes(), payload);
           })
      .def("flush", [](BareChannel& self) { return (*self).flush(); })
      .def("has_room", [](BareChannel& self, size_t nbytes) { return (*self).has_room(nbytes); })
      .def("has_delivered", [](BareChannel& self) { return (*self).has_delivered(); })
      .def("peek",
           [](BareChannel& self) -> nb::object {
             const Message* const message = (*self).peek();
             if (!message) return nb::none();
             return nb::make_tuple(nb::bytes(message->header.data(), message->header.size()),
                                   message->nbytes, message->unread);
           })
      .def("read",
           [](BareChannel& self, nb::handle target) {
             return self.message(), (*self).read(View(target, PyBUF_WRITABLE).bytes());
           })
      .def("view",
           [](BareChannel& self) -> std::optional<nb::bytes> {
             const size_t nbytes = self.message().unread;
             const std::byte* const data = (*self).view();
             return data ? std::optional(nb::bytes(data, nbytes)) : std::nullopt;
           })
      .def("pop", [](BareChannel& self) { self.message(), (*self).pop(); })
      .def("watch",
           [](BareChannel& self, bool reads) {
             Watchlist list;
             if (self.doorbell) {
               while (recv(self.doorbell->fd(), nullptr, 0, 0) == 0) continue;
               list.add(self.doorbell->fd(), POLLIN);
             }
             (*self).watch(list, reads);
             std::vector<std::pair<int, short>> fds;
             for (const pollfd& each : list.fds) fds.emplace_back(each.fd, each.events);
             return std::pair(list.is_ready, fds);
           })
      .def_prop_ro("state", [](BareChannel& self) { return (*self).state(); })
      .def("close", [](BareChannel& self) { self = {}; });
}

}  // namespace

void bind_channels(nb::module_& m) {
  nb::class_<Signal>(m, "Signal")
      .def(nb::init<>())
      .def("raise_", &Signal::raise)
      .def("wait", &Signal::wait, nb::call_guard<Unlocked>());
  nb::enum_<LinkState>(m, "LinkState")
      .value("OPEN", LinkState::open)
      .value("REFUSED", LinkState::refused)
      .value("DISCONNECTED", LinkState::disconnected)
      .value("BROKEN", LinkState::broken);
  bind_bare_channel(m);
  nb::class_<HeldListener>(m, "Listener")
      .def_prop_ro("port", [](HeldListener& self) { return (*self).port(); })
      .def("accept",
           [](HeldListener& self) -> std::optional<BareChannel> {
             auto channel = (*self).accept(unwatched_activity);
             if (!channel) return {};
             return BareChannel{nullptr, std::move(channel)};
           })
      .def("close", [](HeldListener& self) { self.listener.reset(); });
  nb::class_<HeldTransport>(m, "Transport")
      .def_static(
          "tcp",
          [](size_t max_payload_bytes, double silence_s) {
            return HeldTransport{std::make_shared<TcpTransport>(max_payload_bytes, silence_s)};
          })
      .def_static("curve",
                  [](const std::string& library, uintptr_t context, nb::dict listening,
                     nb::dict connecting, size_t window_bytes) {
                    return HeldTransport{std::make_shared<CurveTransport>(
                        library, reinterpret_cast<void*>(context), options_in(listening),
                        options_in(connecting), window_bytes)};
                  })
      .def("listen", [](HeldTransport& self, const std::string& ip,
                        int port) { return HeldListener{self->listen(ip, port)}; })
      .def("connect", [](HeldTransport& self, const std::string& ip, int port) {
        return BareChannel{nullptr, self->connect(ip, port, unwatched_activity)};
      });
}

}  // namespace hixl
