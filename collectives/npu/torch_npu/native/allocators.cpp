#include "allocators.hpp"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <cstring>

#include "block_cache.hpp"
#include "device.hpp"
#include "host.hpp"

namespace npu {
namespace {

using c10::CachingAllocator::Stat;

thread_local c10::DeviceIndex kernel_device = -1;
c10::Allocator* ordinary_allocator = nullptr;

void release_block(void* address) { BlockCache::instance().remove_user(address); }

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override { return allocate_on(resolve_device(-1), nbytes); }
  void copy_data(void* target, const void* source, size_t nbytes) const override {
    default_copy_data(target, source, nbytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { BlockCache::instance().empty(); }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  BlockCache::Stats getDeviceStats(c10::DeviceIndex index) override {
    return BlockCache::instance().stats(resolve_device(index).index());
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    BlockCache::instance().reset_stats(resolve_device(index).index(), &Stat::reset_accumulated);
  }
  void resetPeakStats(c10::DeviceIndex index) override {
    BlockCache::instance().reset_stats(resolve_device(index).index(), &Stat::reset_peak);
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override { return host::memory_info(); }
};

// Replaces PyTorch's CPU allocator, to which it passes every request outside `AllocateOnDevice`.
struct CpuAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    if (kernel_device < 0) return ordinary_allocator->allocate(nbytes);
    c10::DataPtr data = allocate_on({kNpu, kernel_device}, nbytes);
    data.unsafe_set_device(c10::kCPU);
    return data;
  }
  c10::DeleterFnPtr raw_deleter() const override {  // oneDNN keeps bare addresses
    return [](void* address) {
      if (!BlockCache::instance().remove_user(address)) ordinary_allocator->raw_deallocate(address);
    };
  }
  void copy_data(void* target, const void* source, size_t nbytes) const override {
    default_copy_data(target, source, nbytes);
  }
};

// It caches nothing.
struct PinnedAllocator final : at::HostAllocator {
  static PinnedAllocator& instance() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }
  PinnedAllocator() {  // a data loader forks while its thread pins memory
    auto unlock = [] { instance().mutex.unlock(); };
    pthread_atfork([] { instance().mutex.lock(); }, unlock, unlock);
  }

  c10::DataPtr allocate(size_t nbytes) override {
    void* address = c10::alloc_cpu(std::max<size_t>(nbytes, 1));
    std::lock_guard lock(mutex);
    addresses.insert(address);
    return {address, address, &release, c10::kCPU};
  }
  static void release(void* address) {
    std::lock_guard lock(instance().mutex);
    instance().addresses.erase(address);
    c10::free_cpu(address);
  }
  void copy_data(void* target, const void* source, size_t nbytes) const override {
    default_copy_data(target, source, nbytes);
  }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { host::refuse("The statistics of pinned memory"); }
  void reset_accumulated_stats() override { get_stats(); }
  void reset_peak_stats() override { get_stats(); }

  std::mutex mutex;
  std::set<const void*> addresses;
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::DataPtr allocate_on(c10::Device device, size_t nbytes) {
  void* address = nbytes ? BlockCache::instance().allocate(device.index(), nbytes) : nullptr;
  return {address, address, &release_block, device};
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr data = allocate_on(storage.device(), nbytes);
  if (size_t kept = std::min(nbytes, storage.nbytes()))
    std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(nbytes);
}

bool owns_block(const c10::DataPtr& data) {
  return data.get_deleter() == &release_block && data.get_context();
}

c10::DataPtr share_block(const c10::DataPtr& data) {
  BlockCache::instance().add_user(data.get_context());
  return {data.get(), data.get_context(), &release_block, c10::kCPU};
}

AllocateOnDevice::AllocateOnDevice(c10::DeviceIndex index)
    : previous_(std::exchange(kernel_device, index)) {}

AllocateOnDevice::~AllocateOnDevice() { kernel_device = previous_; }

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void* data) {
  std::lock_guard lock(PinnedAllocator::instance().mutex);
  return PinnedAllocator::instance().addresses.contains(data);
}

void register_allocators() {
  c10::SetAllocator(kNpu, device_allocator());
  at::setHostAllocator(kNpu, &PinnedAllocator::instance());
  ordinary_allocator = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new CpuAllocator, /*priority=*/1);
}

}  // namespace npu
