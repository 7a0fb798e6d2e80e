#include "devices/cuda/kernel_check.h"

#include <array>

#include "devices/cuda/gpu_weight.h"
#include "formats/status.h"
#include "kernels/cuda/chain.h"

namespace quantd::cuda {
namespace {

// A Multiplier that takes its memory for the call alone.
absl::StatusOr<Tensor> RunOnce(Gpu& gpu, const PackedWeight& weight, const ChainCall& call,
                               Trace& trace) {
  Context& context = *gpu.context;
  const std::array weights = {&weight};
  const ChainParams& params = call.params;
  ABSL_ASSIGN_OR_RETURN(const ChainLaunch launch, PlanChain(gpu.caps, weights, params, call.m()));
  trace.kernel = launch.last_kernel().name;

  Arena tensors;
  ChainPointers pointers{.biases = {nullptr}};
  ABSL_ASSIGN_OR_RETURN(pointers.x, tensors.Keep(context.Upload(call.x.bytes())));
  if (const std::optional<Tensor>& bias = call.products.front().bias) {
    ABSL_ASSIGN_OR_RETURN(pointers.biases[0], tensors.Keep<float>(context.Upload(bias->bytes())));
  }
  if (call.expert_ids) {
    ABSL_ASSIGN_OR_RETURN(void* const ids, tensors.Keep(context.Upload(call.expert_ids->bytes())));
    pointers.expert_ids = Strided::RowMajor(ids, DType::kInt32, call.m(), params.routes);
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t y_bytes, ByteSize(params.out_dtype, call.y_shape));
  ABSL_ASSIGN_OR_RETURN(pointers.y, tensors.Keep(context.Allocate(y_bytes)));
  ABSL_ASSIGN_OR_RETURN(const DeviceMemory scratch, context.Allocate(launch.scratch_bytes));
  ABSL_RETURN_IF_ERROR(Enqueue(launch, weights, params, pointers, {scratch.get(), gpu.counters()},
                               Pdl::kAllButFirst, context.stream(),
                               [](double) { return absl::OkStatus(); }));
  return context.Download(pointers.y, params.out_dtype, call.y_shape);
}

}  // namespace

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
    return [&gpu, weight](const ChainCall& call, Trace& trace) {
      return RunOnce(gpu, *weight, call, trace);
    };
  };
}

}  // namespace quantd::cuda
