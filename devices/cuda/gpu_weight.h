#pragma once

#include <memory>
#include <optional>

#include "devices/cuda/gpu.h"
#include "devices/cuda/shared_block.h"
#include "kernels/cuda/weight.h"

namespace quantd::cuda {

// A weight with its memory. Whoever destroys it knows that no work uses it, but that on the stream
// which loaded it.
class GpuWeight : public PackedWeight {
 public:
  // Only enqueues the work; the weight may be used by whatever follows on the GPU's stream.
  static absl::StatusOr<std::unique_ptr<GpuWeight>> Load(Gpu& gpu, const Quantized& matrix,
                                                         const std::optional<Tensor>& bias);
  static LoadSize SizeOfLoad(const GpuCaps& caps, const Quantized& matrix, bool has_bias);

  // A copy in memory that other processes can map. Waits for the stream.
  absl::StatusOr<std::unique_ptr<GpuWeight>> CopyToShare(Context& context) const;
  // For such a copy.
  absl::StatusOr<ExportedWeight> Export() const;
  // What a process with the same GpuCaps::SharingKey exported, read-only.
  static absl::StatusOr<std::unique_ptr<GpuWeight>> Import(const Gpu& gpu,
                                                           const ExportedWeight& exported);

  const WeightLayout& layout() const { return layout_; }
  const void* block() const { return block_; }
  int64_t shared_bytes() const { return shared_ != nullptr ? shared_->size_bytes() : 0; }

 private:
  GpuWeight(const WeightLayout& layout, DeviceMemory own, std::unique_ptr<SharedBlock> shared);

  WeightLayout layout_;
  DeviceMemory own_;  // Either this or shared_ has the block.
  std::unique_ptr<SharedBlock> shared_;
  void* block_;
};

}  // namespace quantd::cuda
