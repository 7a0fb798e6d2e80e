#pragma once

#include "devices/cuda/gpu.h"
#include "kernels/cuda/gemm.h"

namespace quantd::cuda {

// One GEMM with copies of its tensors on the GPU and its scratch taken, for checks and benchmarks.
// What remains only enqueues kernels, so it can be repeated, or captured in a graph.
class GemmJob {
 public:
  // The call has at least one row. `weight` must outlive the job.
  static absl::StatusOr<GemmJob> Create(Gpu& gpu, const PackedWeight& weight, const GemmCall& call);

  const Kernel& kernel() const { return *launch_.kernel; }
  const TilePlan& plan() const { return launch_.plan; }
  bool splits_x() const { return launch_.limbs > 0; }
  int kernel_rows() const { return launch_.kernel_rows(); }
  void* y() const { return pointers_.y; }
  bool prepares() const { return launch_.prepares(); }
  // What that must read and write.
  int64_t prepared_bytes() const;

  // For a tiled kernel: changes to one of its CandidatePlans, and prepares x.
  absl::Status Replan(const TilePlan& plan);

  absl::Status Prepare(bool pdl = false) const;
  // `weight` is the job's, or another copy of its matrix.
  absl::Status Multiply(const PackedWeight& weight, bool pdl = false) const;
  // Both, as a call does them. With `pdl`, also from its first kernel on.
  absl::Status Run(const PackedWeight& weight, bool pdl = false) const;
  // Waits for the stream.
  absl::StatusOr<Tensor> Result() const;

 private:
  GemmJob(Gpu& gpu, const PackedWeight& weight) : gpu_(&gpu), weight_(&weight) {}

  absl::Status Plan(const GemmParams& params, int64_t m, const std::optional<TilePlan>& plan);
  Workspace workspace() const { return {scratch_.get(), gpu_->counters()}; }

  Gpu* gpu_;
  const PackedWeight* weight_;
  GemmLaunch launch_;
  GemmPointers pointers_;
  Shape y_shape_;
  Arena tensors_;
  DeviceMemory scratch_;
};

}  // namespace quantd::cuda
