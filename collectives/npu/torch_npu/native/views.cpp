#include "views.hpp"

#include <c10/core/CPUAllocator.h>

#include "allocators.hpp"

namespace npu {

c10::Storage relabel(const c10::Storage& storage, c10::Device device) {
  void* address = storage.mutable_data();  // this ends any copy-on-write sharing
  auto release = [](void* owner) {
    c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(owner));
  };
  c10::DataPtr data(address, c10::Storage(storage).unsafeReleaseStorageImpl(), release, device);
  auto* allocator = device.is_cpu() ? c10::GetCPUAllocator() : device_allocator();
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), allocator,
          storage.resizable()};
}

at::Tensor tensor_like(const at::Tensor& model, c10::Storage storage) {
  constexpr c10::DispatchKeySet kLazyFlags(
      {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});
  bool is_cpu = storage.device_type() == c10::kCPU;
  c10::DispatchKeySet keys(is_cpu ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1);
  auto tensor = c10::make_intrusive<c10::TensorImpl>(
      std::move(storage), keys | (model.key_set() & kLazyFlags), model.dtype());
  tensor->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return at::Tensor(std::move(tensor));
}

}  // namespace npu
