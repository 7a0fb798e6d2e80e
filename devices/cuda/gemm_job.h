#pragma once

#include "devices/cuda/gpu_weight.h"
#include "kernels/cuda/gemm/plain.h"
#include "ops/gemm_call.h"

namespace quantd::cuda {

// The tensors of a call, in device memory and aligned to 256 bytes. A null bias is the weight's,
// and for a null y a job takes memory of its own.
struct GemmPointers {
  const void* x = nullptr;
  const float* bias = nullptr;
  void* y = nullptr;
};

// One GEMM with its inputs on the GPU and its memory taken. What remains only enqueues kernels, so
// it can be repeated, or captured in a graph.
class GemmJob {
 public:
  // For `m` > 0 rows. The N of `params` is not read, so `weight` may be a range of rows.
  static absl::StatusOr<GemmJob> Create(Gpu& gpu, const GpuWeight& weight, const GemmParams& params,
                                        int64_t m, const GemmPointers& pointers);
  // The same with copies of the call's tensors.
  static absl::StatusOr<GemmJob> Create(Gpu& gpu, const GpuWeight& weight, const GemmCall& call);

  // At most what Create takes, with x, a bias and y.
  static int64_t MostBytes(const Gpu& gpu, const Quantized& matrix, const GemmParams& params,
                           int64_t m);

  const Kernel& kernel() const { return *kernel_; }
  const TilePlan& plan() const { return plan_; }
  void* y() const { return epilogue_.y; }
  // False if the kernel takes x as it came.
  bool prepares() const { return activations_.x != nullptr; }
  // What that must read and write.
  int64_t prepared_bytes() const { return activations_.MovedBytes(); }

  // For a tiled kernel: changes to one of its CandidatePlans.
  absl::Status Replan(const GpuWeight& weight, const TilePlan& plan);

  // Makes the kernel apply ReLU to y.
  void Rectify() { epilogue_.rectifies = true; }

  absl::Status Prepare(bool pdl = false) const;
  // `weight` is the one that the job was created for, or another copy of its matrix.
  // With `pdl`, a kernel that can reads its first weights under the kernel ahead of it.
  absl::Status Multiply(const GpuWeight& weight, bool pdl = false) const;
  // Waits for the stream.
  absl::StatusOr<Tensor> Result() const;

 private:
  explicit GemmJob(Gpu& gpu) : gpu_(&gpu) {}

  absl::Status StageActivations(const GpuWeight& weight, const GemmParams& params, const void* x);
  absl::Status StageFp4(const GpuWeight& weight);
  cudaError_t LaunchFp4(const GpuWeight& weight, const Epilogue& epilogue) const;

  Gpu* gpu_;
  const Kernel* kernel_ = nullptr;
  Shape y_shape_;
  ActivationArgs activations_;
  Operands operands_;
  Epilogue epilogue_;  // Without what belongs to the weight.
  TilePlan plan_;
  const TileKernel* variant_ = nullptr;
  void* sums_ = nullptr;  // Partial ones of a tiled mainloop, or all of an FP4 kernel.
  Arena inputs_;
  Arena memory_;
};

}  // namespace quantd::cuda
