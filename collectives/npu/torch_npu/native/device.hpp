// The devices that a process sees: their number, the current one, and their random generators.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

namespace npu {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 128;  // c10::DeviceIndex has 8 bits

void set_device_count(int count);

// The device with its index filled in: -1 stands for the current one. Throws if there is none such.
c10::Device resolve_device(c10::DeviceIndex index);

const at::Generator& default_generator(c10::DeviceIndex index);

// The generator that draws the numbers of a device's generator. Throws for one of another device.
const at::Generator& cpu_generator_of(const at::Generator& generator);

void register_device();

}  // namespace npu
