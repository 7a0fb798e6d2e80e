#include "devices/cuda/gemm_job.h"

#include <algorithm>

#include "formats/layouts/nvfp4_swizzle.h"
#include "formats/status.h"
#include "kernels/cuda/gemm/tile_launch.h"
#include "kernels/cuda/layout/fp4_operands.h"

namespace quantd::cuda {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

int64_t SpanScaleBytes(int64_t m, int64_t k) {
  return SpanScaleIndex(0, CeilDiv(k, kFp8BlockSize), m) * kFloatBytes;
}

absl::Status NotBuilt(const Kernel& kernel) {
  return absl::UnimplementedError(absl::StrCat("this build has no ", kernel.name, " for this GPU"));
}

}  // namespace

absl::StatusOr<GemmJob> GemmJob::Create(Gpu& gpu, const GpuWeight& weight, const GemmCall& call) {
  Arena inputs;
  GemmPointers pointers;
  ABSL_ASSIGN_OR_RETURN(pointers.x, inputs.Keep(gpu.context->Upload(call.x.bytes())));
  if (call.bias) {
    ABSL_ASSIGN_OR_RETURN(pointers.bias,
                          inputs.Keep<float>(gpu.context->Upload(call.bias->bytes())));
  }
  ABSL_ASSIGN_OR_RETURN(GemmJob job, Create(gpu, weight, call, call.m(), pointers));
  job.inputs_ = std::move(inputs);
  job.y_shape_ = call.y_shape;
  return job;
}

absl::StatusOr<GemmJob> GemmJob::Create(Gpu& gpu, const GpuWeight& weight, const GemmParams& params,
                                        int64_t m, const GemmPointers& pointers) {
  Context& context = *gpu.context;
  GemmJob job(gpu);
  job.kernel_ = &gpu.KernelFor(weight.slabs, params.activations.source);
  Epilogue& epilogue = job.epilogue_;
  epilogue = {.y = pointers.y,
              .dtype = params.out_dtype,
              .m = static_cast<int>(m),
              .n = static_cast<int>(weight.slabs.n),
              .alpha = params.alpha,
              .bias = pointers.bias};
  if (epilogue.y == nullptr) {
    ABSL_ASSIGN_OR_RETURN(
        epilogue.y, job.memory_.Keep(context.Allocate(m * epilogue.n * SizeOf(epilogue.dtype))));
  }
  ABSL_RETURN_IF_ERROR(job.StageActivations(weight, params, pointers.x));
  if (job.kernel_->is_tiled()) {
    ABSL_RETURN_IF_ERROR(job.Replan(weight, weight.PlanFor(*job.kernel_, epilogue.m, gpu.limits)));
  }
  if (job.kernel_->mainloop == Mainloop::kFp4) {
    ABSL_RETURN_IF_ERROR(job.StageFp4(weight));
  }
  return job;
}

int64_t GemmJob::MostBytes(const Gpu& gpu, const Quantized& matrix, const GemmParams& params,
                           int64_t m) {
  const int64_t n = matrix.n;
  const int x_bytes = SizeOf(params.activations.source);
  // Act-order pads each group.
  const int64_t padding = matrix.g_idx ? GroupCount(matrix.scheme, matrix.k) * kSmallestGroup : 0;
  const int64_t columns = RoundUp(matrix.k + padding, 128);
  const bool per_block = params.activations.scaling == InputScaling::kPerBlock;
  int64_t bytes = m * matrix.k * x_bytes + m * columns * std::max(x_bytes, per_block ? 4 : 2) +
                  m * n * SizeOf(params.out_dtype) +
                  (m + kTokenScalePadding + kLargestParts + n) * kFloatBytes;
  if (per_block) bytes += SpanScaleBytes(m, matrix.k);
  if (gpu.fp4_kernel != nullptr && matrix.scheme.preset == Preset::kNvfp4) {
    bytes += SwizzledScaleBytes(m, columns / kNvfp4GroupSize) + m * Fp4PaddedN(n) * kFloatBytes;
  }
  return bytes;
}

absl::Status GemmJob::StageActivations(const GpuWeight& weight, const GemmParams& params,
                                       const void* x) {
  Context& context = *gpu_->context;
  const int64_t m = epilogue_.m;
  const auto k = static_cast<int>(params.k);
  operands_ = {const_cast<void*>(x),
               OperandType(*kernel_, weight.slabs.scheme.preset, params.activations.source), k};
  if (params.activations.scaling == InputScaling::kPerBlock && kernel_->scales_sums) {
    ABSL_ASSIGN_OR_RETURN(operands_.span_scales,
                          memory_.Keep<float>(context.Allocate(SpanScaleBytes(m, k))));
  } else if (params.activations.scaling == InputScaling::kPerBlock) {
    operands_.dtype = DType::kFloat32;
  }
  const bool aligned =
      kernel_->mainloop == Mainloop::kPlain || k * SizeOf(operands_.dtype) % 16 == 0;
  const bool rewrites =
      params.activations.type != ActivationType::kFloat || weight.order != nullptr || !aligned;
  if (!rewrites && !params.marks_nonfinite_rows) return absl::OkStatus();

  activations_ = {.x = x,
                  .m = m,
                  .k = k,
                  .rule = params.activations,
                  .order = weight.order,
                  .ordered_columns = weight.columns};
  if (params.marks_nonfinite_rows) {
    ABSL_ASSIGN_OR_RETURN(
        activations_.token_scales,
        memory_.Keep<float>(context.Allocate(RoundUp(m, kTokenScalePadding) * kFloatBytes)));
    epilogue_.token_scales = activations_.token_scales;
  }
  if (params.activations.scaling == InputScaling::kPerTensor) {
    ABSL_ASSIGN_OR_RETURN(activations_.tensor_largest,
                          memory_.Keep<uint32_t>(context.Allocate(kLargestParts * kFloatBytes)));
  }
  if (!rewrites) return absl::OkStatus();

  int64_t row_bytes = 0;
  if (kernel_->mainloop == Mainloop::kFp4) {
    operands_.columns = static_cast<int>(Fp4PaddedK(k));
    row_bytes = operands_.columns / 2;
    const int64_t scale_bytes = SwizzledScaleBytes(m, operands_.columns / kNvfp4GroupSize);
    ABSL_ASSIGN_OR_RETURN(operands_.block_scales,
                          memory_.Keep<uint8_t>(context.AllocateZeros(scale_bytes)));
  } else {
    operands_.columns = RoundUp(weight.columns, 16);
    row_bytes = int64_t{operands_.columns} * SizeOf(operands_.dtype);
  }
  ABSL_ASSIGN_OR_RETURN(operands_.data, memory_.Keep(context.Allocate(m * row_bytes)));
  activations_.operands = operands_;
  return absl::OkStatus();
}

absl::Status GemmJob::Replan(const GpuWeight& weight, const TilePlan& plan) {
  const SlabMatrix& w = weight.slabs;
  plan_ = plan;
  const auto variant = std::ranges::find_if(gpu_->tile_kernels, [&](const TileKernel& candidate) {
    return candidate.mainloop == plan_.mainloop && candidate.decoding == weight.decoding &&
           candidate.operand == operands_.dtype && candidate.sparsity == w.scheme.sparsity &&
           candidate.strips == w.layout.strips && candidate.tile_tokens == plan_.tile_tokens &&
           candidate.most_workers >= plan_.workers;
  });
  if (variant == gpu_->tile_kernels.end()) return NotBuilt(*kernel_);
  variant_ = &*variant;
  if (const int64_t bytes = GeometryOf(w, epilogue_.m, plan_).partial_sum_bytes; bytes > 0) {
    ABSL_ASSIGN_OR_RETURN(sums_, memory_.Keep(gpu_->context->Workspace(bytes)));
  }
  return absl::OkStatus();
}

absl::Status GemmJob::StageFp4(const GpuWeight& weight) {
  if (gpu_->fp4_kernel == nullptr) return NotBuilt(*kernel_);
  const int64_t bytes = epilogue_.m * Fp4PaddedN(weight.slabs.n) * kFloatBytes;
  ABSL_ASSIGN_OR_RETURN(sums_, memory_.Keep(gpu_->context->Allocate(bytes)));
  return absl::OkStatus();
}

absl::Status GemmJob::Prepare(bool pdl) const {
  if (!prepares()) return absl::OkStatus();
  Pdl early = pdl ? Pdl::kAll : Pdl::kAllButFirst;
  if (gpu_->info.compute_capability < 90) early = Pdl::kNone;
  return ToStatus(PrepareActivations(activations_, early, gpu_->context->stream()), "preparing x");
}

absl::Status GemmJob::Multiply(const GpuWeight& weight, bool pdl) const {
  Epilogue epilogue = epilogue_;
  epilogue.channel_scales = weight.channel_scales;
  if (epilogue.bias == nullptr) epilogue.bias = weight.bias;
  switch (kernel_->mainloop) {
    case Mainloop::kWarp:
    case Mainloop::kWarpgroup:
      return LaunchTiles({*variant_, plan_, weight.slabs, operands_, epilogue, sums_,
                          reinterpret_cast<uint32_t*>(gpu_->arrivals.get()), pdl},
                         gpu_->context->stream());
    case Mainloop::kFp4:
      return ToStatus(LaunchFp4(weight, epilogue), "multiplying");
    default:
      return ToStatus(PlainGemm(weight.slabs, operands_, epilogue, gpu_->context->stream()),
                      "multiplying");
  }
}

cudaError_t GemmJob::LaunchFp4(const GpuWeight& weight, const Epilogue& epilogue) const {
  const Fp4Problem problem{.m = epilogue.m,
                           .n = static_cast<int>(Fp4PaddedN(epilogue.n)),
                           .k = operands_.columns,
                           .x_codes = operands_.data,
                           .x_scales = operands_.block_scales,
                           .w_codes = weight.fp4_codes,
                           .w_scales = weight.fp4_scales,
                           .sums = static_cast<float*>(sums_)};
  const cudaError_t error = gpu_->fp4_kernel->launch(problem, gpu_->context->stream());
  if (error != cudaSuccess) return error;
  return FinishSums(problem.sums, problem.n, epilogue, gpu_->context->stream());
}

absl::StatusOr<Tensor> GemmJob::Result() const {
  return gpu_->context->Download(epilogue_.y, epilogue_.dtype, y_shape_);
}

}  // namespace quantd::cuda
