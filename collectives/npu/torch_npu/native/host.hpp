// What the device asks of Python. `Host` in ../runtime.py answers.
//
// Each call takes the GIL, so the caller must hold no lock. A Python error passes through.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

namespace npu::host {

// Allocates a chunk from the process's hixl device. On a shortage it returns null, and says why.
char* reserve(size_t nbytes, std::string& why_not);
void release(char* chunk);

// The free bytes of the hixl device, and its capacity.
std::pair<size_t, size_t> memory_info();

// Waits for the collectives that are still running.
void synchronize();

// Raises `NotCoveredError`.
[[noreturn]] void refuse(const std::string& what);

}  // namespace npu::host
