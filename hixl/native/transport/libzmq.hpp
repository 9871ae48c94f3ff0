// Calls the libzmq that pyzmq has loaded, without Python. The constants are from its stable ABI.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <stdexcept>
#include <string>

namespace hixl {

class Libzmq {
  void* const library_;

  template <class Function>
  Function* find(const char* name) const {
    void* const found = library_ ? dlsym(library_, name) : nullptr;
    if (!found) throw std::runtime_error(std::string("pyzmq's libzmq does not export ") + name);
    return reinterpret_cast<Function*>(found);
  }

 public:
  enum SocketType { kPair = 0, kDealer = 5, kRouter = 6 };
  enum Option { kFd = 14, kEvents = 15, kLinger = 17, kLastEndpoint = 32 };
  enum Flag { kDontWait = 1, kSendMore = 2, kReadable = 1 };
  enum Event { kConnectRetried = 0x4, kDisconnected = 0x200, kHandshakeFailed = 0x6800 };

  struct alignas(void*) Frame {
    std::byte opaque[64];
  };

  // `path` names a shared object that is already loaded, and that is libzmq or links to it.
  explicit Libzmq(const std::string& path)
      : library_(dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD)) {}

  template <class Function>
  using Pointer = Function* const;
#define HIXL_LIBZMQ(name, ...) Pointer<__VA_ARGS__> name = find<__VA_ARGS__>("zmq_" #name)
  HIXL_LIBZMQ(socket, void*(void* context, int type));
  HIXL_LIBZMQ(close, int(void* socket));
  HIXL_LIBZMQ(setsockopt, int(void* socket, int option, const void* value, size_t nbytes));
  HIXL_LIBZMQ(getsockopt, int(void* socket, int option, void* value, size_t* nbytes));
  HIXL_LIBZMQ(bind, int(void* socket, const char* address));
  HIXL_LIBZMQ(connect, int(void* socket, const char* address));
  HIXL_LIBZMQ(socket_monitor, int(void* socket, const char* address, int events));
  HIXL_LIBZMQ(msg_init, int(Frame*));
  HIXL_LIBZMQ(msg_init_size, int(Frame*, size_t nbytes));
  HIXL_LIBZMQ(msg_close, int(Frame*));
  HIXL_LIBZMQ(msg_data, void*(Frame*));
  HIXL_LIBZMQ(msg_size, size_t(const Frame*));
  HIXL_LIBZMQ(msg_more, int(const Frame*));
  HIXL_LIBZMQ(msg_send, int(Frame*, void* socket, int flags));
  HIXL_LIBZMQ(msg_recv, int(Frame*, void* socket, int flags));
#undef HIXL_LIBZMQ
};

}  // namespace hixl
