// Reads the memory that a local peer has lent. Ranks are numbered within the server.
//
// Device memory is mapped into this process. Ordinary memory is copied with `process_vm_readv`,
// where the system allows that.
#pragma once

#include <sys/prctl.h>
#include <sys/uio.h>

#include <functional>
#include <unordered_map>

#include "base/span.hpp"
#include "kernels/kernels.hpp"
#include "transport/channel.hpp"

namespace hixl {

class PeerMemory {
 public:
  // A pid can be reused after its process exits. So every read also fetches the *canary*, a word
  // whose value only the intended process has.
  struct Process {
    pid_t pid;
    uintptr_t canary_address;
    uint64_t canary;
  };
  struct Mapped {
    uintptr_t address;  // 0 if the peer cannot share the segment
    uint64_t evicted;   // a segment that will soon be unmapped to make room, or 0
  };
  using Map = std::function<Mapped(size_t peer, uint64_t segment)>;

  // After a failure, `errno` says why.
  static bool read(const Process& process, uintptr_t address, MutableBytes target) {
    uint64_t canary = ~process.canary;
    const iovec here[] = {{target.data(), target.size()}, {&canary, sizeof canary}};
    const iovec there[] = {{reinterpret_cast<void*>(address), target.size()},
                           {reinterpret_cast<void*>(process.canary_address), sizeof canary}};
    const ssize_t nbytes = process_vm_readv(process.pid, here, 2, there, 2, 0);
    const bool is_whole = nbytes == ssize_t(target.size() + sizeof canary);
    if (nbytes >= 0) errno = is_whole ? ESRCH : EFAULT;
    return is_whole && canary == process.canary;
  }

  // `processes` is empty unless every rank of the server can read every other.
  PeerMemory(Map map, std::vector<Process> processes)
      : map_(std::move(map)), processes_(std::move(processes)) {}

  // A process that has changed its user since the group was formed can no longer be read.
  bool can_lend(const Span& span) const {
    return span.is_on_device() || (!processes_.empty() && prctl(PR_GET_DUMPABLE) == 1);
  }

  // Returns the address of lent device memory in this process, or null if it cannot be mapped now.
  const std::byte* find(size_t peer, Loan loan) {
    auto known = segments_.find(loan.segment);
    if (known == segments_.end()) {
      const auto [address, evicted] = map_(peer, loan.segment);
      if (address == 0) return nullptr;
      segments_.erase(evicted);
      known = segments_.emplace(loan.segment, reinterpret_cast<const std::byte*>(address)).first;
    }
    return known->second + loan.offset;
  }

  // Copies lent memory of either kind. Returns whether that succeeded.
  bool copy(size_t peer, Loan loan, MutableBytes target, bool past_cache) {
    if (loan.segment == 0) return read(processes_.at(peer), loan.offset, target);
    const std::byte* const source = find(peer, loan);
    if (source) copy_bytes(target.data(), source, target.size(), past_cache);
    return source;
  }

 private:
  const Map map_;
  const std::vector<Process> processes_;
  std::unordered_map<uint64_t, const std::byte*> segments_;
};

}  // namespace hixl
