// PyTorch's allocators: of device memory, of a CPU kernel's results, and of pinned memory.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

namespace npu {

c10::Allocator* device_allocator();
c10::DataPtr allocate_on(c10::Device device, size_t nbytes);
void resize_storage(const c10::Storage& storage, size_t nbytes);

// Whether `data` owns a block of device memory, whichever device it is labelled with.
bool owns_block(const c10::DataPtr& data);

// Another owner of the block of `data`, labelled as CPU memory.
c10::DataPtr share_block(const c10::DataPtr& data);

// While this exists, the thread's new CPU tensors lie in a device's memory. So a CPU kernel writes
// its results where they will stay, and its workspace counts against the device's capacity.
class AllocateOnDevice {
 public:
  explicit AllocateOnDevice(c10::DeviceIndex index);  // -1 allocates ordinary memory again
  AllocateOnDevice(const AllocateOnDevice&) = delete;
  ~AllocateOnDevice();

 private:
  c10::DeviceIndex previous_;
};

// Pinned memory is ordinary memory for which `is_pinned` is true.
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

void register_allocators();

}  // namespace npu
