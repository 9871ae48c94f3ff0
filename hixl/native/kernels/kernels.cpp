#include "kernels/kernels.hpp"

#include <stdexcept>

namespace hixl {

#if defined(__x86_64__)
const bool kNeedsExplicitPrefetch = __builtin_cpu_is("skylake-avx512") ||
                                    __builtin_cpu_is("cascadelake") ||
                                    __builtin_cpu_is("cooperlake");
#else
const bool kNeedsExplicitPrefetch = false;
#endif

const std::vector<const Kernels*>& usable_kernels() {
  static const auto usable = [] {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq")) {
      found.push_back(&avx512_kernels);
    }
    // Every processor with AVX2 also has F16C.
    if (__builtin_cpu_supports("avx2")) found.push_back(&avx2_kernels);
#endif
    found.push_back(&baseline_kernels);
    return found;
  }();
  return usable;
}

const Kernels& kernels_named(std::string_view name) {
  for (const Kernels* kernels : usable_kernels()) {
    if (name.empty() || name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor lacks those instructions");
}

}  // namespace hixl
