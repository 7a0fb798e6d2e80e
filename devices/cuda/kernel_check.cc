#include "devices/cuda/kernel_check.h"

#include "devices/cuda/gemm_job.h"
#include "devices/cuda/gpu_weight.h"
#include "formats/status.h"

namespace quantd::cuda {

absl::Status CheckOrDisable(Gpu& gpu, const Kernel& kernel, const MatrixLoader& load,
                            std::vector<std::string>& notes) {
  GpuCaps& caps = gpu.caps;
  absl::Status status = CheckKernel(kernel, caps.kernel_capability, caps.disabled_kernels, load);
  if (status.ok() || absl::IsResourceExhausted(status)) return status;
  if (&kernel == &PlainKernel()) {
    return Prefixed("cuda_plain, which has no stand-in, failed its check: ", status);
  }
  if (!gpu.context->Wait().ok()) {
    return absl::FailedPreconditionError(absl::StrCat(
        kernel.name, " faulted in its check, which leaves the GPU unusable: ", status.message(),
        "; start with --disable-kernels ", kernel.name, ", or name it in QUANTD_DISABLE_KERNELS"));
  }
  caps.disabled_kernels.emplace_back(kernel.name);
  const Kernel& next = ChooseKernelLike(kernel, caps.kernel_capability, caps.disabled_kernels);
  notes.push_back(absl::StrCat(kernel.name, " failed its check and is switched off; ", next.name,
                               " takes over. ", status.message()));
  return absl::OkStatus();
}

MatrixLoader LoaderOf(Gpu& gpu) {
  return [&gpu](const Quantized& matrix) -> absl::StatusOr<Multiplier> {
    ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<GpuWeight> weight,
                          GpuWeight::Load(gpu, matrix, std::nullopt));
    return [&gpu, weight](const GemmCall& call, Trace& trace) -> absl::StatusOr<Tensor> {
      ABSL_ASSIGN_OR_RETURN(const GemmJob job, GemmJob::Create(gpu, *weight, call));
      trace.kernel = job.kernel().name;
      ABSL_RETURN_IF_ERROR(job.Prepare());
      ABSL_RETURN_IF_ERROR(job.Multiply(*weight, /*pdl=*/job.prepares()));
      return job.Result();
    };
  };
}

}  // namespace quantd::cuda
