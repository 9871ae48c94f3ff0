// Starts the core's background threads.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <thread>

namespace hixl {

// The thread blocks all signals, so that they interrupt the threads that can handle them.
template <class Body>
std::thread start_thread(const char* name, Body body) {
  sigset_t all, usual;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &usual);
  const struct Restore {
    const sigset_t& mask;
    ~Restore() { pthread_sigmask(SIG_SETMASK, &mask, nullptr); }
  } restore = {usual};
  std::thread thread(body);
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace hixl
