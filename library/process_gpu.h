// A GPU as the library shares it with the process around it.

#pragma once

#include <cuda.h>

#include <memory>
#include <mutex>
#include <set>

#include "devices/cuda/gpu_weight.h"
#include "library/stream_tracker.h"

namespace quantd::library {

// Lets the library use CUDA on a caller's thread, and then leaves that as it was. Meanwhile the
// library's own allocations and waits do not break a capture that is under way.
class CudaScope {
 public:
  explicit CudaScope(int ordinal);
  CudaScope(const CudaScope&) = delete;
  CudaScope& operator=(const CudaScope&) = delete;
  ~CudaScope();

 private:
  CUcontext previous_ = nullptr;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Thread-safe, and never destroyed. Its methods want a CudaScope.
class ProcessGpu {
 public:
  // Opens it on first use, with the variables QUANTD_FORCE_ARCH and QUANTD_DISABLE_KERNELS.
  static absl::StatusOr<ProcessGpu*> Get(int ordinal);

  int ordinal() const { return gpu_.context->ordinal(); }
  // Its disabled kernels change under Load, and must not be read.
  const cuda::GpuCaps& caps() const { return gpu_.caps; }
  cudaMemPool_t pool() const { return gpu_.context->pool(); }
  StreamTracker& streams() { return streams_; }

  // Both return when the memory is ready for any stream.
  absl::StatusOr<std::unique_ptr<cuda::GpuWeight>> Load(const Quantized& matrix,
                                                        const std::optional<Tensor>& bias);
  absl::StatusOr<cuda::DeviceMemory> Upload(std::span<const float> values);
  absl::Status Download(std::span<float> to, const float* from);

  // The daemon has checked these very kernels on this GPU.
  absl::StatusOr<std::unique_ptr<cuda::GpuWeight>> Import(const ExportedWeight& exported) const {
    return cuda::GpuWeight::Import(gpu_, exported);
  }

  // Gives the driver back what has been freed, since the rest of the process may want it.
  void ReleaseFreedMemory() const;

 private:
  ProcessGpu(cuda::Gpu gpu, std::unique_ptr<cuda::Context> second_stream);

  absl::Status CheckKernelsFor(const Quantized& matrix);

  std::mutex mutex_;  // Guards the next two.
  cuda::Gpu gpu_;
  std::set<const Kernel*> checked_;
  StreamTracker streams_;
};

}  // namespace quantd::library
