#include "kernels/cuda/gemm_job.h"

#include <algorithm>
#include <array>

#include "formats/layouts/nvfp4_swizzle.h"
#include "formats/status.h"
#include "kernels/sm100/fp4_operands.h"
#include "kernels/sm90/tensor_map.h"

namespace quantd::cuda {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

absl::Status NotBuilt(const Kernel& kernel) {
  return absl::UnimplementedError(absl::StrCat("this build has no ", kernel.name, " for this GPU"));
}

}  // namespace

absl::StatusOr<GemmJob> GemmJob::Create(Gpu& gpu, const GpuWeight& weight, const GemmCall& call,
                                        const std::optional<TilePlan>& plan,
                                        const GemmPlaces& places) {
  Context& context = *gpu.context;
  GemmJob job(gpu);
  job.kernel_ = &gpu.KernelFor(weight.slabs, call.m(), call.x.dtype());
  job.y_shape_ = call.y_shape;
  Epilogue& epilogue = job.epilogue_;
  epilogue = {.y = places.y,
              .dtype = call.out_dtype,
              .m = static_cast<int>(call.m()),
              .n = static_cast<int>(weight.slabs.n),
              .alpha = call.alpha,
              .bias = places.bias};
  if (epilogue.y == nullptr) {
    ABSL_ASSIGN_OR_RETURN(epilogue.y, job.memory_.Keep(context.Allocate(call.m() * epilogue.n *
                                                                        SizeOf(epilogue.dtype))));
  }
  if (call.bias && epilogue.bias == nullptr) {
    ABSL_ASSIGN_OR_RETURN(epilogue.bias,
                          job.memory_.Keep<float>(context.Upload(call.bias->bytes())));
  }
  ABSL_RETURN_IF_ERROR(job.StageActivations(weight, call, places.x));
  if (job.kernel_->is_tiled()) {
    ABSL_RETURN_IF_ERROR(job.StageTiles(weight, plan));
  }
  if (job.kernel_->mainloop == Mainloop::kFp4) {
    ABSL_RETURN_IF_ERROR(job.StageFp4(weight));
  }
  return job;
}

int64_t GemmJob::MostBytes(const Gpu& gpu, const Quantized& matrix, const GemmCall& call) {
  const int64_t n = matrix.n;
  const int64_t m = call.m();
  // Act-order pads each group.
  const int64_t padding = matrix.g_idx ? GroupCount(matrix.scheme, matrix.k) * kSmallestGroup : 0;
  const int64_t columns = RoundUp(matrix.k + padding, 128);
  int64_t bytes = call.x.size_bytes() + m * columns * std::max(SizeOf(call.x.dtype()), 2) +
                  m * n * SizeOf(call.out_dtype) +
                  (m + 1 + (call.bias ? matrix.n : 0)) * kFloatBytes;
  if (gpu.fp4_kernel != nullptr && matrix.scheme.preset == Preset::kNvfp4) {
    bytes += SwizzledScaleBytes(m, columns / kNvfp4GroupSize) + m * Fp4PaddedN(n) * kFloatBytes;
  }
  return bytes;
}

absl::Status GemmJob::StageActivations(const GpuWeight& weight, const GemmCall& call,
                                       const void* x) {
  Context& context = *gpu_->context;
  const int64_t m = call.m();
  const auto k = static_cast<int>(call.x.dim(1));
  if (x == nullptr) {
    ABSL_ASSIGN_OR_RETURN(x, memory_.Keep(context.Upload(call.x.bytes())));
  }
  operands_ = {const_cast<void*>(x),
               OperandType(*kernel_, weight.slabs.scheme.preset, call.x.dtype()), k};
  const bool aligned =
      kernel_->mainloop == Mainloop::kPlain || k * SizeOf(operands_.dtype) % 16 == 0;
  const bool rewrites =
      call.activations.type != ActivationType::kFloat || weight.order != nullptr || !aligned;
  if (!rewrites && !call.marks_nonfinite_rows) return absl::OkStatus();

  activations_ = {.x = x,
                  .m = m,
                  .k = k,
                  .rule = call.activations,
                  .order = weight.order,
                  .ordered_columns = weight.columns};
  if (call.marks_nonfinite_rows) {
    ABSL_ASSIGN_OR_RETURN(activations_.token_scales,
                          memory_.Keep<float>(context.Allocate(m * kFloatBytes)));
    epilogue_.token_scales = activations_.token_scales;
  }
  if (call.activations.scaling == InputScaling::kPerTensor) {
    ABSL_ASSIGN_OR_RETURN(activations_.tensor_largest,
                          memory_.Keep<uint32_t>(context.Allocate(kFloatBytes)));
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

absl::Status GemmJob::StageTiles(const GpuWeight& weight, const std::optional<TilePlan>& plan) {
  const SlabMatrix& w = weight.slabs;
  plan_ = plan ? *plan : weight.PlanFor(kernel_->mainloop, epilogue_.m, gpu_->limits);
  const auto variant = std::ranges::find_if(gpu_->tile_kernels, [&](const TileKernel& candidate) {
    return candidate.mainloop == plan_.mainloop && candidate.decoding == weight.decoding &&
           candidate.operand == operands_.dtype && candidate.sparsity == w.scheme.sparsity &&
           candidate.strips == w.layout.strips && candidate.tile_tokens == plan_.tile_tokens;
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

absl::Status GemmJob::Prepare() const {
  if (!prepares()) return absl::OkStatus();
  return ToStatus(PrepareActivations(activations_, gpu_->context->stream()), "preparing x");
}

absl::Status GemmJob::Multiply(const GpuWeight& weight, bool starts_early) const {
  Epilogue epilogue = epilogue_;
  epilogue.channel_scales = weight.channel_scales;
  if (epilogue.bias == nullptr) epilogue.bias = weight.bias;
  switch (kernel_->mainloop) {
    case Mainloop::kWarp:
    case Mainloop::kWarpgroup:
      return LaunchTiles(weight, epilogue, starts_early);
    case Mainloop::kFp4:
      return ToStatus(LaunchFp4(weight, epilogue), "multiplying");
    default:
      return ToStatus(PlainGemm(weight.slabs, operands_, epilogue, gpu_->context->stream()),
                      "multiplying");
  }
}

absl::Status GemmJob::LaunchTiles(const GpuWeight& weight, const Epilogue& epilogue,
                                  bool starts_early) const {
  TileArgs args = ArgsOf(weight.slabs, epilogue.m, plan_);
  args.x = static_cast<const std::byte*>(operands_.data);
  args.x_row_bytes = operands_.columns * SizeOf(operands_.dtype);
  args.epilogue = epilogue;
  args.partial_sums = sums_;
  args.sum_scale = variant_->sum_scale;
  if (!plan_.finishes_apart) args.arrivals = reinterpret_cast<uint32_t*>(gpu_->arrivals.get());

  const TileGeometry geometry = GeometryOf(weight.slabs, epilogue.m, plan_);
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t launch{.gridDim = dim3(plan_.blocks),
                            .blockDim = dim3(geometry.threads),
                            .dynamicSmemBytes = static_cast<size_t>(geometry.shared_bytes),
                            .stream = gpu_->context->stream(),
                            .attrs = &early};
  CUtensorMap x_map;
  if (plan_.mainloop == Mainloop::kWarpgroup) {
    ABSL_ASSIGN_OR_RETURN(x_map, MapRows(operands_.data, epilogue.m, args.x_row_bytes,
                                         plan_.tile_tokens, BoxBytes(weight.slabs.layout)));
    launch.numAttrs = starts_early ? 1 : 0;
    args.early_steps = starts_early ? plan_.stages : 0;
  }
  std::array<void*, 2> arguments = {&args, &x_map};
  ABSL_RETURN_IF_ERROR(
      ToStatus(cudaLaunchKernelExC(&launch, variant_->function, arguments.data()), "multiplying"));
  if (!plan_.finishes_apart) return absl::OkStatus();
  const dim3 grid(std::min(geometry.tiles, plan_.blocks), CeilDiv(args.tile_cells, kFinishWarps));
  return ToStatus(cudaLaunchKernel(FinishFunction(operands_.dtype), grid, dim3(32 * kFinishWarps),
                                   arguments.data(), 0, launch.stream),
                  "adding partial sums");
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
