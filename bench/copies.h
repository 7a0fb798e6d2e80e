#pragma once

#include <vector>

#include "bench/timer.h"
#include "devices/cuda/gpu_weight.h"
#include "formats/status.h"

namespace quantd::bench {

// Copies of a weight on the GPU, so that each is cold when its turn comes.
struct Copies {
  static absl::StatusOr<Copies> Of(cuda::Gpu& gpu, const Quantized& matrix, int count) {
    ABSL_ASSIGN_OR_RETURN(const auto first, cuda::GpuWeight::Load(gpu, matrix, std::nullopt));
    const int64_t bytes = first->layout().size_bytes;
    Copies copies;
    ABSL_ASSIGN_OR_RETURN(copies.memory, gpu.context->Allocate(count * bytes));
    for (int i = 0; i < count; ++i) {
      std::byte* block = copies.memory.get() + i * bytes;
      ABSL_RETURN_IF_ERROR(cuda::ToStatus(
          cudaMemcpyAsync(block, first->block(), bytes, cudaMemcpyDefault, gpu.context->stream()),
          "copying a weight"));
      copies.weights.push_back(first->layout().In(block));
    }
    ABSL_RETURN_IF_ERROR(gpu.context->Wait());
    return copies;
  }

  int count() const { return static_cast<int>(weights.size()); }

  cuda::DeviceMemory memory;
  std::vector<cuda::PackedWeight> weights;
};

}  // namespace quantd::bench
