// CUDA's driver API. It is reached through the runtime, so that programs start without a driver.

#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace quantd::cuda {

// Calls the driver's function of that name, which it looks up once.
#define QUANTD_DRIVER(function, ...)                                                      \
  [&] {                                                                                   \
    static auto* const found =                                                            \
        reinterpret_cast<decltype(&(function))>(::quantd::cuda::FindInDriver(#function)); \
    return found != nullptr ? static_cast<cudaError_t>(found(__VA_ARGS__))                \
                            : cudaErrorCallRequiresNewerDriver;                           \
  }()

// Null if the driver lacks it.
inline void* FindInDriver(const char* name) {
  constexpr int kCuda12 = 12000;
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, kCuda12, cudaEnableDefault);
  return function;
}

// The newest CUDA that the driver supports, such as 12090.
inline int DriverVersion() {
  static const int version = [] {
    int found = 0;
    cudaDriverGetVersion(&found);
    return found;
  }();
  return version;
}

}  // namespace quantd::cuda
