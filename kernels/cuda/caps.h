#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/quantized.h"
#include "kernels/cuda/gemm/sm100/fp4_gemm.h"
#include "kernels/cuda/plan/plan.h"

namespace quantd::cuda {

// What the choice of a kernel and of its plan depends on. Set it up, and then share it.
struct GpuCaps {
  // `force_capability` is 0, or an older one whose kernels and shared memory to keep to. Makes the
  // GPU current, and fails if the build has no code for it.
  static absl::StatusOr<GpuCaps> Of(int ordinal, int force_capability);

  const Kernel& KernelFor(const Quantized& matrix) const;
  // PlanTiles, which takes longer than a small GEMM, remembered for all weights of that shape.
  TilePlan PlanFor(const Kernel& kernel, const SlabMatrix& w, int m) const;
  // The same for PlanGroupedTiles.
  TilePlan PlanFor(const Kernel& kernel, const SlabMatrix& w, const Routing& routing) const;
  // That of Workspace::counters.
  int64_t counter_bytes() const {
    return int64_t{sizeof(uint32_t)} * kMaxBlocksPerMultiprocessor * limits.multiprocessors;
  }
  // Equal in two processes if the weights that one has loaded serve the other, with the same bits.
  std::string SharingKey() const;

  std::string model;  // Such as "NVIDIA H200".
  std::string uuid;   // In hexadecimal.
  int compute_capability = 0;
  int kernel_capability = 0;
  int64_t memory_bytes = 0;
  bool has_memory_pools = false;
  int most_shared_bytes = 0;  // Of a block, whatever capability is forced.
  GpuLimits limits;
  const Fp4Kernel* fp4_kernel = nullptr;
  std::vector<std::string> disabled_kernels;

 private:
  struct Plans;
  std::shared_ptr<Plans> plans_;
};

// A hash of the sources that layouts and plans come from. The build writes it.
const char* KernelBuildId();

}  // namespace quantd::cuda
