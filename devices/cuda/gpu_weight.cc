#include "devices/cuda/gpu_weight.h"

#include <algorithm>
#include <span>
#include <vector>

#include "formats/layouts/nvfp4_swizzle.h"
#include "formats/stack.h"
#include "formats/status.h"
#include "kernels/cuda/layout/fp4_operands.h"
#include "kernels/cuda/layout/mxfp4.h"
#include "kernels/cuda/layout/pack.h"
#include "kernels/cuda/plan/slab_plan.h"

namespace quantd::cuda {
namespace {

template <typename T>
absl::StatusOr<T*> KeepCopy(Context& context, const std::vector<T>& values, GpuWeight& weight) {
  if (values.empty()) return nullptr;
  return weight.memory.Keep<T>(context.Upload(std::as_bytes(std::span(values))));
}

// The plain form goes to the GPU in bands of this many rows.
int64_t PackedRows(const Quantized& matrix) {
  constexpr int64_t kBandBytes = int64_t{32} << 20;
  return BandRows(matrix.n, CeilDiv(matrix.k * CodeBits(matrix.scheme.preset), 8), kBandBytes);
}

SlabMatrix RowsOf(SlabMatrix w, int64_t first, int64_t count) {
  const int64_t panel = first / w.layout.rows();
  w.n = count;
  if (w.panel_starts != nullptr) {
    w.panel_starts += panel;
    if (w.live != nullptr) w.live += panel * CeilDiv(w.k_slabs, 32);
  } else if (w.words != nullptr) {
    w.words = w.Slab(panel, 0);
  }
  return w;
}

absl::Status LoadSlabs(Context& context, const Quantized& matrix, const Kernel& kernel,
                       GpuWeight& weight) {
  const SlabPlan plan = PlanSlabs(matrix, kernel);
  SlabMatrix& slabs = weight.slabs = plan.matrix;
  weight.decoding = plan.decoding;
  weight.columns = plan.columns;
  ABSL_ASSIGN_OR_RETURN(slabs.words,
                        weight.memory.Keep<uint32_t>(context.AllocateZeros(plan.size_bytes())));
  ABSL_ASSIGN_OR_RETURN(slabs.panel_starts, KeepCopy(context, plan.panel_starts, weight));
  ABSL_ASSIGN_OR_RETURN(slabs.runs, KeepCopy(context, plan.runs, weight));
  if (plan.live_bytes() > 0) {
    ABSL_ASSIGN_OR_RETURN(auto* live,
                          weight.memory.Keep<LiveSlabs>(context.AllocateZeros(plan.live_bytes())));
    ABSL_RETURN_IF_ERROR(ToStatus(MarkLiveSlabs(slabs, live, context.stream()), "listing blocks"));
    slabs.live = live;
  }
  ABSL_ASSIGN_OR_RETURN(weight.order, KeepCopy(context, plan.order, weight));
  const int64_t rows = PackedRows(matrix);
  for (int64_t first = 0; first < matrix.n; first += rows) {
    ABSL_ASSIGN_OR_RETURN(const Quantized band,
                          SliceRows(matrix, first, std::min(rows, matrix.n - first)));
    ABSL_ASSIGN_OR_RETURN(const DeviceMatrix plain, context.Upload(band));
    ABSL_RETURN_IF_ERROR(
        ToStatus(PackSlabs({plain.view, weight.order, plan.columns}, RowsOf(slabs, first, band.n),
                           plan.slabs, context.stream()),
                 "arranging a weight"));
  }
  return absl::OkStatus();
}

absl::Status LoadFp4(Context& context, const Quantized& matrix, GpuWeight& weight) {
  weight.slabs = {.scheme = matrix.scheme, .float_type = matrix.float_type(), .n = matrix.n};
  weight.columns = static_cast<int>(matrix.k);
  ABSL_ASSIGN_OR_RETURN(const Fp4Operands operands, ArrangeFp4(matrix));
  ABSL_ASSIGN_OR_RETURN(weight.fp4_codes,
                        weight.memory.Keep(context.Upload(operands.codes.bytes())));
  ABSL_ASSIGN_OR_RETURN(weight.fp4_scales,
                        weight.memory.Keep(context.Upload(operands.scales.bytes())));
  return absl::OkStatus();
}

// Empty for the schemes that have none.
std::vector<float> ChannelScales(const Quantized& matrix) {
  if (!HasChannelScales(matrix.scheme)) return {};
  const QuantizedView view = matrix.View();
  std::vector<float> scales(matrix.n);
  for (int64_t n = 0; n < matrix.n; ++n) scales[n] = ChannelScale(view, n);
  return scales;
}

absl::Status LoadMatrix(Context& context, const Quantized& matrix, const Kernel& kernel,
                        GpuWeight& weight) {
  if (matrix.scheme.preset == Preset::kMxfp4) {
    ABSL_ASSIGN_OR_RETURN(const std::optional<NarrowedMxfp4> narrowed, NarrowMxfp4(matrix));
    if (!narrowed) return LoadSlabs(context, matrix, PlainKernel(), weight);
    ABSL_ASSIGN_OR_RETURN(weight.channel_scales, KeepCopy(context, narrowed->row_scales, weight));
    return LoadSlabs(context, narrowed->matrix, kernel, weight);
  }
  ABSL_ASSIGN_OR_RETURN(weight.channel_scales, KeepCopy(context, ChannelScales(matrix), weight));
  return kernel.mainloop == Mainloop::kFp4 ? LoadFp4(context, matrix, weight)
                                           : LoadSlabs(context, matrix, kernel, weight);
}

const Kernel& KernelOf(const Gpu& gpu, const Quantized& matrix) {
  return ChooseKernel(matrix.scheme, matrix.float_type(), gpu.info.kernel_capability,
                      gpu.info.disabled_kernels);
}

}  // namespace

absl::StatusOr<std::unique_ptr<GpuWeight>> GpuWeight::Load(Gpu& gpu, const Quantized& matrix,
                                                           const std::optional<Tensor>& bias) {
  Context& context = *gpu.context;
  auto weight = std::make_unique<GpuWeight>();
  ABSL_RETURN_IF_ERROR(LoadMatrix(context, matrix, KernelOf(gpu, matrix), *weight));
  if (bias) {
    ABSL_ASSIGN_OR_RETURN(weight->bias, weight->memory.Keep<float>(context.Upload(bias->bytes())));
  }
  return weight;
}

LoadSize GpuWeight::SizeOfLoad(const Gpu& gpu, const Quantized& matrix) {
  const Kernel& kernel = KernelOf(gpu, matrix);
  if (kernel.mainloop == Mainloop::kFp4) {
    const int64_t k = Fp4PaddedK(matrix.k);
    return {Fp4PaddedN(matrix.n) * k / 2 + SwizzledScaleBytes(matrix.n, k / kNvfp4GroupSize)};
  }
  const SlabPlan plan = PlanSlabs(matrix, kernel);
  if (matrix.scheme.preset ==
      Preset::kMxfp4) {  // Narrowing doubles its scales, and adds the rows'.
    const SlabLayout& layout = plan.matrix.layout;
    const int64_t rows = PackedRows(matrix);
    return {plan.slabs * (2 * layout.slab_bytes() - layout.params_offset()) + 4 * matrix.n,
            LargestSliceBytes(matrix, rows) + rows * matrix.k / kMxfp4GroupSize};
  }
  const int64_t words = std::ssize(plan.panel_starts) + std::ssize(plan.runs) +
                        std::ssize(plan.order) + (HasChannelScales(matrix.scheme) ? matrix.n : 0);
  return {plan.size_bytes() + plan.live_bytes() + 4 * words,
          LargestSliceBytes(matrix, PackedRows(matrix))};
}

std::unique_ptr<const GpuWeight> GpuWeight::Rows(int64_t first, int64_t count) const {
  const auto from = []<typename T>(const T* values, int64_t offset) {
    return values != nullptr ? values + offset : nullptr;
  };
  const int64_t fp4_k = Fp4PaddedK(columns);
  auto range = std::make_unique<GpuWeight>();
  range->slabs = RowsOf(slabs, first, count);
  range->decoding = decoding;
  range->fp4_codes = from(static_cast<const std::byte*>(fp4_codes), first * fp4_k / 2);
  range->fp4_scales = from(static_cast<const std::byte*>(fp4_scales),
                           SwizzledScaleBytes(first, fp4_k / kNvfp4GroupSize));
  range->order = order;
  range->columns = columns;
  range->channel_scales = from(channel_scales, first);
  range->bias = from(bias, first);
  range->whole_ = whole_;
  return range;
}

TilePlan GpuWeight::PlanFor(const Kernel& kernel, int m, const GpuLimits& limits) const {
  constexpr size_t kMostPlans = 256;
  const std::scoped_lock lock(whole_->plans_mutex_);
  auto& plans = whole_->plans_;
  if (const auto known = plans.find({slabs.n, m}); known != plans.end()) return known->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans[{slabs.n, m}] = PlanTiles(kernel, slabs, m, limits);
}

}  // namespace quantd::cuda
