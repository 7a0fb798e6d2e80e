#include "kernels/cuda/gpu_device.h"

#include <utility>

#include "formats/status.h"
#include "kernels/cuda/gemm_job.h"
#include "kernels/quantize/cuda.h"
#include "kernels/self_test.h"

namespace quantd::cuda {
namespace {

class GpuDevice final : public Device {
 public:
  explicit GpuDevice(Gpu gpu) : gpu_(std::move(gpu)) {}

  const DeviceInfo& info() const override { return gpu_.info; }
  int64_t memory_used_bytes() const override { return gpu_.context->used_bytes(); }

  absl::StatusOr<std::vector<QuantizeResult>> Quantize(const QuantizePlan& plan,
                                                       Trace& trace) override {
    return cuda::Quantize(*gpu_.context, plan, trace);
  }

  absl::StatusOr<Tensor> Dequantize(const Quantized& matrix, DType dtype, Trace& trace) override {
    return cuda::Dequantize(*gpu_.context, matrix, dtype, trace);
  }

  absl::StatusOr<std::unique_ptr<ResidentWeight>> Load(const Quantized& matrix,
                                                       const std::optional<Tensor>& bias,
                                                       Trace& trace) override {
    ABSL_RETURN_IF_ERROR(gpu_.context->Begin());
    ABSL_ASSIGN_OR_RETURN(std::unique_ptr<GpuWeight> weight, GpuWeight::Load(gpu_, matrix, bias));
    ABSL_RETURN_IF_ERROR(gpu_.context->Finish(trace));
    return weight;
  }

  absl::StatusOr<Tensor> Gemm(const ResidentWeight& resident, const GemmCall& call,
                              Trace& trace) override {
    if (call.m() == 0) return Tensor::Zeros(call.out_dtype, call.y_shape);
    const auto& weight = static_cast<const GpuWeight&>(resident);
    Context& context = *gpu_.context;
    ABSL_RETURN_IF_ERROR(context.Begin());
    ABSL_ASSIGN_OR_RETURN(const GemmJob job, GemmJob::Create(gpu_, weight, call));
    trace.kernel = job.kernel().name;
    context.Enter(Stage::kKernel);
    ABSL_RETURN_IF_ERROR(job.Prepare());
    ABSL_RETURN_IF_ERROR(job.Multiply(weight, /*starts_early=*/job.prepares()));
    context.Enter(Stage::kCopyOut);
    ABSL_ASSIGN_OR_RETURN(Tensor y, job.Result());
    ABSL_RETURN_IF_ERROR(context.Finish(trace));
    return y;
  }

  // The table is in order of preference, so a kernel that takes over is checked in its turn.
  absl::Status CheckKernels(std::vector<std::string>& notes) {
    DeviceInfo& info = gpu_.info;
    for (const Kernel& kernel : Kernels()) {
      absl::Status status = CheckKernel(*this, kernel);
      if (status.ok()) continue;
      if (cudaDeviceSynchronize() != cudaSuccess) {
        return absl::FailedPreconditionError(absl::StrCat(
            kernel.name, " faulted in its check, which leaves the GPU unusable: ", status.message(),
            "; start with --disable-kernels ", kernel.name));
      }
      if (absl::IsResourceExhausted(status)) return status;
      info.disabled_kernels.emplace_back(kernel.name);
      const Kernel next =
          ChooseKernel({.preset = kernel.preset, .sparsity = kernel.sparsity}, DType::kFloat16,
                       info.kernel_capability, info.disabled_kernels, kernel.least_tokens);
      notes.push_back(absl::StrCat(info.name, ": ", kernel.name,
                                   " failed its check and is switched off; ", next.name,
                                   " takes over. ", status.message()));
    }
    return Prefixed("cuda_plain, which has no stand-in, failed its check: ",
                    CheckKernel(*this, PlainKernel()));
  }

 private:
  Gpu gpu_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> MakeGpuDevice(Gpu gpu, std::vector<std::string>& notes) {
  auto device = std::make_unique<GpuDevice>(std::move(gpu));
  ABSL_RETURN_IF_ERROR(device->CheckKernels(notes));
  return device;
}

}  // namespace quantd::cuda
