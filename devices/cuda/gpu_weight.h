#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "devices/cuda/gpu.h"
#include "kernels/cuda/layout/slab_layout.h"
#include "kernels/cuda/plan/kernel_table.h"

namespace quantd::cuda {

// A matrix on a GPU, arranged for the kernel that the table chose. Null pointers are absent parts.
struct GpuWeight {
  // Only enqueues the work; the weight may be used by whatever follows on the GPU's stream.
  static absl::StatusOr<std::unique_ptr<GpuWeight>> Load(Gpu& gpu, const Quantized& matrix,
                                                         const std::optional<Tensor>& bias);
  // What Load takes, without the bias.
  static LoadSize SizeOfLoad(const Gpu& gpu, const Quantized& matrix);

  // Rows [first, first + count), in this weight's memory. `first` is a multiple of 256.
  std::unique_ptr<const GpuWeight> Rows(int64_t first, int64_t count) const;

  // PlanTiles, which takes longer than a small GEMM, with its latest answers remembered.
  TilePlan PlanFor(const Kernel& kernel, int m, const GpuLimits& limits) const;

  // For the FP4 kernels, only its scheme, its type and its number of rows are set.
  SlabMatrix slabs;
  Decoding decoding = Decoding::kAsStored;
  const void* fp4_codes = nullptr;
  const void* fp4_scales = nullptr;
  // The input in each of the `columns` columns of the activations, if they must be reordered.
  const int32_t* order = nullptr;
  int columns = 0;
  const float* channel_scales = nullptr;
  const float* bias = nullptr;
  Arena memory;

 private:
  const GpuWeight* whole_ = this;   // Remembers the plans of its ranges too.
  mutable std::mutex plans_mutex_;  // Two streams may multiply at once.
  mutable std::map<std::pair<int64_t, int>, TilePlan> plans_;  // By N and M.
};

}  // namespace quantd::cuda
