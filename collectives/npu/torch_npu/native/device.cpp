// PyTorch's interfaces to an accelerator: the guard (devices, streams, events), generators, hooks.
//
// An operator has finished when its call returns. So a stream is only a number, and an event is
// only the time at which it was recorded.
#include "device.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <chrono>

#include "allocators.hpp"
#include "host.hpp"

namespace npu {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<int> device_count = 0;
std::atomic<c10::StreamId> last_stream = 0;
thread_local c10::DeviceIndex current_index = 0;
thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};

c10::Stream stream_of(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, resolve_device(device.index()), id);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kNpu, current_index}; }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kNpu, std::exchange(current_index, resolve_device(device.index()).index())};
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  void synchronizeDevice(c10::DeviceIndex) const override { host::synchronize(); }

  c10::Stream getStream(c10::Device device) const override {
    return stream_of(device, current_streams[resolve_device(device.index()).index()]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_of(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return stream_of(device, ++last_stream);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream previous = getStream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override {}

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Clock::time_point;
    time_of(*event) = Clock::now();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(time_of(second) - time_of(first)).count();
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}

  static Clock::time_point& time_of(void* event) { return *static_cast<Clock::time_point*>(event); }
};

// A CPU generator under a device's name, so the same seed gives the same numbers as on the CPU.
struct Generator final : c10::GeneratorImpl {
  Generator(c10::Device device, at::Generator cpu)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        cpu(std::move(cpu)) {}

  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu.current_seed(); }
  uint64_t seed() override { return cpu.unsafeGetGeneratorImpl()->seed(); }
  void set_offset(uint64_t) override { host::refuse("A generator's offset"); }
  uint64_t get_offset() const override { host::refuse("A generator's offset"); }
  void set_state(const c10::TensorImpl& state) override {
    cpu.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return cpu.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override { return new Generator(device_, cpu.clone()); }

  at::Generator cpu;
};

at::Generator new_generator(c10::Device device) {
  return at::make_generator<Generator>(device, at::detail::createCPUGenerator());
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(resolve_device(index).index());
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(resolve_device(index));
  }

  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes);
  }
};

}  // namespace

void set_device_count(int count) { device_count = count; }

c10::Device resolve_device(c10::DeviceIndex index) {
  if (index < 0) index = current_index;
  TORCH_CHECK(index < device_count, "invalid device npu:", int{index}, ": this process sees ",
              device_count.load(), " NPUs (ASCEND_RT_VISIBLE_DEVICES sets that)");
  return {kNpu, index};
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto& generators = *[] {  // never destroyed: Python objects may refer to them
    auto* all = new std::array<at::Generator, kMaxDevices>;
    for (int each = 0; each < kMaxDevices; ++each) {
      (*all)[each] = new_generator({kNpu, static_cast<c10::DeviceIndex>(each)});
    }
    return all;
  }();
  return generators.at(index);
}

const at::Generator& cpu_generator_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kNpu,
              "Expected a 'npu' device type for generator but found '", generator.device(), "'");
  return generator.get<Generator>()->cpu;
}

void register_device() {
  c10::impl::registerDeviceGuard(kNpu, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace npu
