// The kernel gets a *twin* of each NPU tensor: a CPU tensor on the same memory. Arguments that are
// one tensor, or share a storage, have twins that do too, so the kernel sees the same aliasing.
// Afterwards the NPU tensors take over what the kernel has resized or allocated.
#include "cpu_call.hpp"

#include <c10/util/SmallVector.h>

#include <cstring>

#include "allocators.hpp"
#include "block_cache.hpp"
#include "device.hpp"
#include "host.hpp"
#include "views.hpp"

namespace npu {
namespace {

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool has_tensors(const c10::IValue& value) {
  return value.isList() && (value.isTensorList() || value.isOptionalTensorList());
}

// A copy of the list, since the caller still owns the original.
template <typename Function>
c10::IValue map_list(const c10::IValue& value, Function function) {
  c10::impl::GenericList result(value.toList().elementType());
  result.reserve(value.toListRef().size());
  for (const c10::IValue& each : value.toListRef()) {
    result.push_back(each.isTensor() ? c10::IValue(function(each.toTensor())) : each);
  }
  return result;
}

class CpuCall {
 public:
  CpuCall(const c10::OperatorHandle& op, torch::jit::Stack& stack) : op_(op), stack_(stack) {}

  void run() {
    const auto& parameters = op_.schema().arguments();
    size_t first = stack_.size() - parameters.size();
    find_device(first);
    for (size_t each = 0; each < parameters.size(); ++each) {
      to_cpu(stack_[first + each], parameters[each]);
    }
    {
      // These have seen the call already, and must not see the calls that the kernel makes.
      c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                               c10::autocast_dispatch_keyset);
      AllocateOnDevice allocate(device_.index());
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    }
    for (const auto& [npu, cpu] : storages_) take_over_if_resized(npu, cpu);
    for (const auto& [npu, cpu, is_written] : tensors_) {
      if (is_written && !npu.is_cpu()) take_over_layout(npu, cpu);
    }
    for (size_t each = first; each < stack_.size(); ++each) to_npu(stack_[each]);
  }

 private:
  struct TensorPair {
    at::Tensor npu, cpu;  // the same tensor, for an argument that is on the CPU
    bool is_written;
  };
  struct StoragePair {
    c10::Storage npu, cpu;
  };

  // The device that a factory is asked for, or else that of the first NPU tensor.
  void find_device(size_t first) {
    auto consider = [this](const c10::IValue& value) {
      if (!device_.has_index() && value.isTensor() && value.toTensor().is_privateuseone()) {
        device_ = value.toTensor().device();
      }
    };
    for (size_t each = first; each < stack_.size(); ++each) {
      const c10::IValue& value = stack_[each];
      if (value.isDevice() && value.toDevice().type() == kNpu) {
        device_ = resolve_device(value.toDevice().index());
      } else if (!device_.has_index() && has_tensors(value)) {
        for (const c10::IValue& element : value.toListRef()) consider(element);
      } else {
        consider(value);
      }
    }
    if (!device_.has_index()) device_ = resolve_device(-1);
  }

  void to_cpu(c10::IValue& value, const c10::Argument& parameter) {
    auto twin = [&](const at::Tensor& tensor) { return twin_of(tensor, parameter); };
    if (value.isTensor()) {
      value = twin(value.toTensor());
    } else if (has_tensors(value)) {
      value = map_list(value, twin);
    } else if (value.isStorage()) {
      if (value.toStorage().device() != device_)
        refuse_device(value.toStorage().device(), parameter);
      value = twin_of(value.toStorage());
    } else if (value.isDevice() && value.toDevice().type() == kNpu) {
      value = c10::Device(c10::kCPU);
    } else if (value.isGenerator()) {
      value = cpu_generator_of(value.toGenerator());
    } else if (value.isNone() && parameter.name() == std::string_view("generator")) {
      value = cpu_generator_of(default_generator(device_.index()));
    }
  }

  at::Tensor twin_of(const at::Tensor& tensor, const c10::Argument& parameter) {
    if (!tensor.defined()) return tensor;
    if (tensor.device() != device_ && !may_be_elsewhere(tensor, parameter)) {
      refuse_device(tensor.device(), parameter);
    }
    for (TensorPair& pair : tensors_) {
      if (pair.npu.is_same(tensor)) {
        pair.is_written |= is_written(parameter);
        return pair.cpu;
      }
    }
    at::Tensor twin = tensor.is_cpu() ? tensor : tensor_like(tensor, twin_of(tensor.storage()));
    tensors_.push_back({tensor, twin, is_written(parameter)});
    return twin;
  }

  c10::Storage twin_of(const c10::Storage& storage) {
    for (const StoragePair& pair : storages_) {
      if (pair.npu.is_alias_of(storage)) return pair.cpu;
    }
    storages_.push_back({storage, relabel(storage, c10::kCPU)});
    return storages_.back().cpu;
  }

  // The arguments that PyTorch accepts from another device, as it does for a card.
  bool may_be_elsewhere(const at::Tensor& tensor, const c10::Argument& parameter) const {
    std::string_view op = op_.schema().name(), name = parameter.name();
    if (op == "aten::copy_" || op == "aten::_foreach_copy_") return true;
    if (!tensor.is_cpu() || is_written(parameter)) return false;
    bool is_index_list = name == "indices" && parameter.type()->kind() == c10::ListType::Kind;
    return tensor.dim() == 0 || is_index_list || name == "scalars" || name.ends_with("_lengths");
  }

  [[noreturn]] void refuse_device(c10::Device other, const c10::Argument& parameter) const {
    TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two ",
                "devices, ", device_, " and ", other, "! (when checking argument '",
                parameter.name(), "' of ", op_.schema().name(), ")");
  }

  void to_npu(c10::IValue& value) {
    auto result = [this](const at::Tensor& tensor) { return result_of(tensor); };
    if (value.isTensor()) {
      value = result(value.toTensor());
    } else if (has_tensors(value)) {
      value = map_list(value, result);
    }
  }

  at::Tensor result_of(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.is_privateuseone()) return tensor;
    for (const TensorPair& pair : tensors_) {
      if (pair.cpu.is_same(tensor)) return pair.npu;
    }
    if (tensor.layout() != c10::kStrided || tensor.is_quantized() || tensor.is_nested()) {
      host::refuse("The sparse, quantized or nested result of " + op_.schema().name());
    }
    return tensor_like(tensor, result_of(tensor.storage()));
  }

  c10::Storage result_of(const c10::Storage& storage) {
    for (const StoragePair& pair : storages_) {
      if (pair.cpu.is_alias_of(storage)) return pair.npu;
    }
    c10::Storage result(c10::Storage::use_byte_size_t(), storage.nbytes(),
                        memory_of(storage, device_), device_allocator(), /*resizable=*/true);
    storages_.push_back({result, storage});
    return result;
  }

  static void take_over_if_resized(const c10::Storage& npu, const c10::Storage& cpu) {
    if (cpu.data() == npu.data() && cpu.nbytes() == npu.nbytes()) return;
    npu.set_data_ptr_noswap(memory_of(cpu, npu.device()));
    npu.set_nbytes(cpu.nbytes());
  }

  void take_over_layout(const at::Tensor& npu, const at::Tensor& cpu) {
    c10::TensorImpl* target = npu.unsafeGetTensorImpl();
    if (c10::Storage storage = result_of(cpu.storage()); !storage.is_alias_of(npu.storage())) {
      target->set_storage_keep_dtype(std::move(storage));
    }
    if (npu.sizes() != cpu.sizes() || npu.strides() != cpu.strides() ||
        npu.storage_offset() != cpu.storage_offset()) {
      target->set_sizes_and_strides(cpu.sizes(), cpu.strides(), cpu.storage_offset());
    }
    if (npu.is_conj() != cpu.is_conj()) target->_set_conj(cpu.is_conj());
  }

  // The memory of a CPU storage, as device memory. It is copied only if the kernel has not used
  // PyTorch's allocator on this thread.
  static c10::DataPtr memory_of(const c10::Storage& cpu, c10::Device device) {
    if (owns_block(cpu.data_ptr())) {
      c10::DataPtr data = share_block(cpu.data_ptr());
      data.unsafe_set_device(device);
      return data;
    }
    c10::DataPtr data = allocate_on(device, cpu.data() ? cpu.nbytes() : 0);
    if (data.get()) std::memcpy(data.get(), cpu.data(), cpu.nbytes());
    return data;
  }

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  c10::Device device_{kNpu};
  c10::SmallVector<TensorPair, 8> tensors_;
  c10::SmallVector<StoragePair, 8> storages_;
};

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  BlockCache::instance().refuse_forked_child();
  if (!op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) host::refuse(op.schema().name());
  CpuCall(op, *stack).run();
}

}  // namespace npu
