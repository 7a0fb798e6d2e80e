#include "kernels/quantize/cuda.h"

#include <utility>

#include "formats/status.h"
#include "kernels/quantize/launch.h"
#include "kernels/quantize/run.h"

namespace quantd::cuda {
namespace {

// Mirrors a job's tensors in device memory, which it holds until the job is done.
class GpuRounder final : public Rounder {
 public:
  GpuRounder(Context& context, Trace& trace) : context_(context), trace_(trace) {}

  const void* Input(const Tensor& tensor) override {
    return Begin() ? Hold(context_.Upload(tensor.bytes())) : nullptr;
  }

  void* Output(Tensor& tensor) override {
    void* mirror = Begin() ? Hold(context_.Allocate(tensor.size_bytes())) : nullptr;
    outputs_.push_back({&tensor, mirror});
    return mirror;
  }

  absl::Status Round(const RoundingJob& job) override {
    void* scratch = Begin() ? Hold(context_.Allocate(RoundingScratchBytes(job))) : nullptr;
    ABSL_RETURN_IF_ERROR(status_);
    context_.Enter(Stage::kKernel);
    ABSL_RETURN_IF_ERROR(ToStatus(LaunchRounding(job, scratch, context_.stream()), "quantizing"));
    context_.Enter(Stage::kCopyOut);
    for (const auto& [tensor, mirror] : outputs_) {
      ABSL_RETURN_IF_ERROR(
          ToStatus(cudaMemcpyAsync(tensor->mutable_data(), mirror, tensor->size_bytes(),
                                   cudaMemcpyDeviceToHost, context_.stream()),
                   "copying from the GPU"));
    }
    outputs_.clear();
    memory_.clear();
    return context_.Finish(trace_);
  }

 private:
  // Each job is timed apart, which leaves out the host's work between two. False after a failure.
  bool Begin() {
    if (status_.ok() && memory_.empty()) status_ = context_.Begin();
    return status_.ok();
  }

  void* Hold(absl::StatusOr<DeviceMemory> memory) {
    status_ = memory.status();
    return memory.ok() ? memory_.emplace_back(*std::move(memory)).get() : nullptr;
  }

  Context& context_;
  Trace& trace_;
  absl::Status status_;
  std::vector<DeviceMemory> memory_;
  std::vector<std::pair<Tensor*, const void*>> outputs_;
};

}  // namespace

absl::StatusOr<std::vector<QuantizeResult>> Quantize(Context& context, const QuantizePlan& plan,
                                                     Trace& trace) {
  trace.kernel = "cuda_quantize";
  GpuRounder rounder(context, trace);
  return RunQuantize(plan, rounder);
}

absl::StatusOr<Tensor> Dequantize(Context& context, const Quantized& matrix, DType dtype,
                                  Trace& trace) {
  trace.kernel = "cuda_dequantize";
  ABSL_RETURN_IF_ERROR(context.Begin());
  ABSL_ASSIGN_OR_RETURN(const DeviceMatrix w, context.Upload(matrix));
  ABSL_ASSIGN_OR_RETURN(const DeviceMemory out,
                        context.Allocate(matrix.n * matrix.k * SizeOf(dtype)));
  context.Enter(Stage::kKernel);
  ABSL_RETURN_IF_ERROR(
      ToStatus(LaunchDequantize(w.view, dtype, out.get(), context.stream()), "dequantizing"));
  context.Enter(Stage::kCopyOut);
  ABSL_ASSIGN_OR_RETURN(Tensor result, context.Download(out.get(), dtype, {matrix.n, matrix.k}));
  ABSL_RETURN_IF_ERROR(context.Finish(trace));
  return result;
}

}  // namespace quantd::cuda
