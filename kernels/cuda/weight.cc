#include "kernels/cuda/weight.h"

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <utility>

#include "formats/experts.h"
#include "formats/layouts/nvfp4_swizzle.h"
#include "formats/status.h"
#include "kernels/cuda/gemm/variants.h"
#include "kernels/cuda/layout/fp4_operands.h"
#include "kernels/cuda/layout/mxfp4.h"
#include "ops/quantize_survey.h"

namespace quantd::cuda {
namespace {

static_assert(std::is_trivially_copyable_v<WeightLayout>);

const Kernel& KernelAt(int place) {
  return place < std::ssize(Kernels()) ? Kernels()[place] : PlainKernel();
}

int PlaceOf(const Kernel& kernel) {
  return static_cast<int>(&kernel == &PlainKernel() ? std::ssize(Kernels())
                                                    : &kernel - Kernels().data());
}

// Leaves `scales` empty for a matrix that has none.
void AppendChannelScales(const Quantized& matrix, bool with_tensor_scale,
                         std::vector<float>& scales) {
  const bool has_factor = with_tensor_scale && matrix.tensor_scale;
  if (!HasChannelScales(matrix.scheme) && !has_factor) return;
  const TensorScale factor =
      has_factor ? matrix.tensor_scale.value_or(TensorScale{}) : TensorScale{};
  const QuantizedView view = matrix.View();
  for (int64_t n = 0; n < matrix.n; ++n) {
    scales.push_back(factor.Apply(ChannelScale(view, n)));
  }
}

absl::Status NarrowAll(WeightPlan& plan, const Mxfp4Range& range) {
  for (Quantized& matrix : plan.matrices) {
    ABSL_ASSIGN_OR_RETURN(NarrowedMxfp4 narrowed, NarrowMxfp4(matrix, range));
    matrix = std::move(narrowed.matrix);
    std::ranges::copy(narrowed.row_scales, std::back_inserter(plan.channel_scales));
  }
  return absl::OkStatus();
}

float LargestOperand(const Quantized& matrix, const Kernel& kernel) {
  const Scheme& scheme = matrix.scheme;
  if (ActivationTypeOf(scheme.preset) != ActivationType::kFloat) return 0;
  if (IsMxfp4(scheme.preset) && !Mxfp4RangeOf(kernel)) {
    return kE2m1Max * DecodeE8m0(static_cast<uint8_t>(std::ranges::max(matrix.scales->bytes())));
  }
  if (CodeTypeOf(scheme.preset) == CodeType::kE2m1) return kE2m1Max * kE4m3Max;
  const float largest = LargestMagnitude(matrix.scales ? *matrix.scales : matrix.codes);
  if (!matrix.scales) return largest;
  return std::ldexp(largest, CodeBits(scheme.preset) - (scheme.symmetric ? 1 : 0));
}

template <typename T>
int64_t BytesOf(const std::vector<T>& values) {
  return std::ssize(values) * int64_t{sizeof(T)};
}

bool IsLaidOutAlike(const PackedWeight& a, const PackedWeight& b) {
  return a.kernel == b.kernel && GeneralOf(a.decoding) == GeneralOf(b.decoding) &&
         a.columns == b.columns && a.slabs.scheme == b.slabs.scheme &&
         a.slabs.float_type == b.slabs.float_type;
}

}  // namespace

PackedWeight PackedWeight::Rows(int64_t first, int64_t count) const {
  const auto from = []<typename T>(T* values, int64_t offset) {
    return values != nullptr ? values + offset : nullptr;
  };
  PackedWeight range = *this;
  SlabMatrix& w = range.slabs;
  const auto panel = static_cast<int>(first / w.layout.rows());
  w.n = count;
  if (w.panel_starts != nullptr) {
    w.panel_starts += panel;
    w.live = from(w.live, int64_t{panel} * CeilDiv(w.k_slabs, 32));
  } else {
    w.words = from(w.words, w.FirstSlab(panel) * (w.layout.slab_bytes() / 4));
    for (int& start : w.gaps.panels) start -= panel;
  }
  const int64_t fp4_k = Fp4PaddedK(columns);
  range.fp4_codes = from(fp4_codes, first * fp4_k / 2);
  range.fp4_scales = from(fp4_scales, SwizzledScaleBytes(first, fp4_k / kNvfp4GroupSize));
  range.channel_scales = from(channel_scales, first);
  range.bias = from(bias, first);
  return range;
}

PackedWeight PackedWeight::OfExpert(int expert) const {
  PackedWeight own = *this;
  own.slabs = slabs.OfExpert(expert);
  if (order != nullptr) own.order += int64_t{expert} * columns;
  return own;
}

PackedWeight WeightLayout::In(void* block) const {
  PackedWeight weight{.kernel = &KernelAt(kernel),
                      .slabs = slabs,
                      .decoding = decoding,
                      .fp4_codes = fp4_codes.In<std::byte>(block),
                      .fp4_scales = fp4_scales.In<std::byte>(block),
                      .order = order.In<int32_t>(block),
                      .columns = columns,
                      .largest_operand = largest_operand,
                      .channel_scales = channel_scales.In<float>(block),
                      .bias = bias.In<float>(block)};
  weight.slabs.words = words.In<uint32_t>(block);
  weight.slabs.panel_starts = panel_starts.In<int32_t>(block);
  weight.slabs.runs = runs.In<int32_t>(block);
  weight.slabs.live = live.In<LiveSlabs>(block);
  return weight;
}

Quantized WeightLayout::Outline() const {
  return {.scheme = scheme,
          .n = slabs.n,
          .k = k,
          .tensor_scale = tensor_scale,
          .input_scale = input_scale,
          .experts = slabs.experts};
}

absl::Status WeightLayout::LoadKernels(const GpuCaps& caps) const {
  return LoadVariants(KernelAt(kernel), slabs, decoding, caps.most_shared_bytes);
}

absl::StatusOr<WeightPlan> PlanWeight(const GpuCaps& caps, const Quantized& matrix, bool has_bias) {
  const Kernel* kernel = &caps.KernelFor(matrix);
  WeightPlan plan{.layout = {.scheme = matrix.scheme,
                             .k = matrix.k,
                             .tensor_scale = matrix.tensor_scale,
                             .input_scale = matrix.input_scale,
                             .largest_operand = LargestOperand(matrix, *kernel)}};
  for (int64_t expert = 0; expert < MatrixCount(matrix); ++expert) {
    plan.matrices.push_back(ExpertOf(matrix, expert));
    AppendChannelScales(plan.matrices.back(), matrix.experts > 0, plan.channel_scales);
  }
  if (const std::optional<Mxfp4Range> range = Mxfp4RangeOf(*kernel)) {
    ABSL_RETURN_IF_ERROR(NarrowAll(plan, *range));
  }

  WeightLayout& layout = plan.layout;
  layout.kernel = PlaceOf(*kernel);
  BlockLayout block;
  if (kernel->mainloop == Mainloop::kFp4) {
    const int64_t k = Fp4PaddedK(matrix.k);
    layout.slabs = {.scheme = matrix.scheme, .float_type = matrix.float_type(), .n = matrix.n};
    layout.columns = static_cast<int>(matrix.k);
    layout.fp4_codes = block.Add(Fp4PaddedN(matrix.n) * k / 2);
    layout.fp4_scales = block.Add(SwizzledScaleBytes(matrix.n, k / kNvfp4GroupSize));
  } else {
    SlabPlan& slabs = plan.slabs = PlanSlabs(plan.matrices, *kernel);
    slabs.matrix.experts = static_cast<int>(matrix.experts);
    layout.slabs = slabs.matrix;
    layout.decoding = slabs.decoding;
    layout.columns = slabs.columns;
    layout.words = block.Add(slabs.size_bytes());
    layout.panel_starts = block.Add(BytesOf(slabs.panel_starts));
    layout.runs = block.Add(BytesOf(slabs.runs));
    layout.live = block.Add(slabs.live_bytes());
    layout.order = block.Add(BytesOf(slabs.order));
  }
  layout.channel_scales = block.Add(BytesOf(plan.channel_scales));
  layout.bias = block.Add(has_bias ? MatrixCount(matrix) * matrix.n * SizeOf(DType::kFloat32) : 0);
  layout.size_bytes = block.size_bytes();
  return plan;
}

absl::StatusOr<PackedWeight> Stack(std::span<const PackedWeight> weights) {
  PackedWeight stack = weights.front();
  stack.channel_scales = stack.bias = nullptr;
  SlabMatrix& w = stack.slabs;
  w.n = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const PackedWeight& weight = weights[i];
    const bool is_plain_order =
        weight.order == nullptr && !weight.slabs.layout.block_sparse && weight.slabs.experts == 0;
    if (!IsLaidOutAlike(weight, stack) || !is_plain_order || weight.fp4_codes != nullptr ||
        weight.slabs.gaps.panels[0] != PanelGaps().panels[0] || w.n % w.layout.rows() != 0) {
      return absl::FailedPreconditionError(absl::StrCat(
          "weights[", i, "] cannot be stacked; that takes one scheme, type of scales and K, no ",
          "experts, act-order or block sparsity, and N in multiples of ", w.layout.rows(),
          " in all but the last; multiply by each on its own"));
    }
    if (i > 0) {
      const int64_t panel = w.panels();
      w.gaps.panels[i - 1] = static_cast<int>(panel);
      w.gaps.bytes[i - 1] = reinterpret_cast<intptr_t>(weight.slabs.words) -
                            reinterpret_cast<intptr_t>(w.words) -
                            w.FirstSlab(panel) * w.layout.slab_bytes();
    }
    w.n += weight.slabs.n;
    if (weight.decoding != stack.decoding) stack.decoding = GeneralOf(stack.decoding);
    stack.largest_operand = std::max(stack.largest_operand, weight.largest_operand);
  }
  return stack;
}

}  // namespace quantd::cuda
