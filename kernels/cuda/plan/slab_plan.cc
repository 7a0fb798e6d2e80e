#include "kernels/cuda/plan/slab_plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "formats/parallel.h"
#include "ops/quantize_survey.h"

namespace quantd::cuda {
namespace {

// Whether a code in row `n` of grouped w4a8 leaves int8 when it is rescaled.
bool RowSaturates(const QuantizedView& w, int64_t n) {
  const auto* codes = static_cast<const uint8_t*>(w.codes) + n * CeilDiv(w.k, 2);
  for (int64_t k = 0; k < w.k; k += w.scheme.group_size) {
    const float scale = ParamsOf(w, n, GroupOf(w, k)).scale;
    if (std::fabs(scale) * kInt4Zero <= 127) continue;
    const auto leaves = [scale](uint32_t code) {
      const float value = rintf((static_cast<float>(code) - kInt4Zero) * scale);
      return value < -128 || value > 127;
    };
    uint32_t lowest = kInt4Zero;
    uint32_t highest = kInt4Zero;
    for (int64_t i = k; i < std::min(w.k, k + w.scheme.group_size); ++i) {
      const uint32_t code = LoadNibble(codes, i);
      lowest = std::min(lowest, code);
      highest = std::max(highest, code);
    }
    if (leaves(lowest) || leaves(highest)) return true;
  }
  return false;
}

// Quantizers aim at 127, so this is rare, and worth a decoder that does without the clamp.
bool Saturates(const Quantized& matrix) {
  const QuantizedView w = matrix.View();
  return FindFirst(w.n, w.k, [&w](int64_t n) { return RowSaturates(w, n); }).has_value();
}

bool SuitsFusedDecoder(const Quantized& matrix) {
  return matrix.float_type() == DType::kBFloat16 && matrix.scheme.symmetric &&
         matrix.scheme.sparsity == Sparsity::kDense &&
         LargestMagnitude(*matrix.scales) < kFusedScaleLimit;
}

Decoding ChooseDecoding(std::span<const Quantized> matrices, const Kernel& kernel) {
  const Quantized& matrix = matrices.front();
  const bool for_warpgroups = kernel.mainloop == Mainloop::kWarpgroup;
  switch (matrix.scheme.preset) {
    case Preset::kW4a16:
      if (kernel.has_float32_scales) return Decoding::kInt4Centred;
      return for_warpgroups && std::ranges::all_of(matrices, SuitsFusedDecoder)
                 ? Decoding::kInt4Fused
                 : Decoding::kInt4Scaled;
    case Preset::kW4a8:
      if (matrix.scheme.group_size == kPerChannel) return Decoding::kInt4Shifted;
      if (for_warpgroups) return Decoding::kInt4Table;
      return std::ranges::any_of(matrices, Saturates) ? Decoding::kInt4RescaledClamped
                                                      : Decoding::kInt4Rescaled;
    case Preset::kW4afp8:
      return for_warpgroups ? Decoding::kInt4Table : Decoding::kInt4ToE4m3;
    case Preset::kNvfp4:
    case Preset::kNvfp4a16:
    case Preset::kMxfp4:
      return kernel.has_float32_scales ? Decoding::kE2m1Unscaled : Decoding::kE2m1;
    case Preset::kMxfp4afp8:
      if (kernel.has_float32_scales) {
        return kernel.scales_sums ? Decoding::kE2m1UnscaledInSpans : Decoding::kE2m1Unscaled;
      }
      if (!kernel.native) return kernel.scales_sums ? Decoding::kE2m1InSpans : Decoding::kE2m1;
      return kernel.scales_sums ? Decoding::kE2m1TableInSpans : Decoding::kE2m1Table;
    case Preset::kW8a16:
      return kernel.has_float32_scales ? Decoding::kUInt8Centred : Decoding::kUInt8Scaled;
    case Preset::kFp8:
      return kernel.scales_sums ? Decoding::kE4m3Blocks : Decoding::kE4m3;
    case Preset::kW8a8:
    case Preset::kW16a16:
      break;
  }
  return Decoding::kAsStored;
}

// Sorts the inputs by group, and pads each group to whole runs of `run` inputs.
std::vector<int32_t> SortByGroup(const Quantized& matrix, int run) {
  const std::span groups(matrix.g_idx->data<int32_t>(), static_cast<size_t>(matrix.k));
  std::vector<int32_t> next(GroupCount(matrix.scheme, matrix.k));
  for (const int32_t group : groups) ++next[group];
  int32_t columns = 0;
  for (int32_t& entry : next) columns += RoundUp(std::exchange(entry, columns), run);
  std::vector<int32_t> order(columns, -1);
  for (int32_t k = 0; k < matrix.k; ++k) order[next[groups[k]]++] = k;
  return order;
}

// Gives the orders of all matrices the length of the longest.
void SortAllByGroup(std::span<const Quantized> matrices, int run, SlabPlan& plan) {
  std::vector<std::vector<int32_t>> orders;
  plan.columns = 0;
  for (const Quantized& matrix : matrices) {
    orders.push_back(SortByGroup(matrix, run));
    plan.columns = std::max(plan.columns, static_cast<int>(orders.back().size()));
  }
  plan.order.clear();
  for (std::vector<int32_t>& order : orders) {
    order.resize(plan.columns, -1);
    plan.order.insert(plan.order.end(), order.begin(), order.end());
  }
}

// Returns how many consecutive columns are sure to share a group.
int OrderInputs(std::span<const Quantized> matrices, const Kernel& kernel, SlabPlan& plan) {
  const Quantized& matrix = matrices.front();
  plan.columns = static_cast<int>(matrix.k);
  const int slab_inputs = plan.matrix.layout.slab_inputs();
  if (!matrix.scheme.grouped()) return slab_inputs;
  const int run = std::min(matrix.scheme.group_size, slab_inputs);
  if (!matrix.g_idx) return run;
  SortAllByGroup(matrices, run, plan);
  const bool scales_slabs = kernel.has_float32_scales && kernel.mainloop == Mainloop::kWarpgroup;
  if (plan.columns <= RoundUp(matrix.k, run) || scales_slabs) return run;
  SortAllByGroup(matrices, kSmallestGroup, plan);  // Uneven groups: pad them less.
  return kSmallestGroup;
}

void ListLiveRuns(const Quantized& matrix, SlabPlan& plan) {
  const SlabLayout& layout = plan.matrix.layout;
  const int side = matrix.scheme.block_size;
  const int slab_runs = layout.slab_inputs() / kRunInputs;
  const auto* starts = matrix.block_row_starts->data<int64_t>();
  const auto* columns = matrix.block_columns->data<int64_t>();
  plan.panel_starts = {0};
  for (int64_t row = 0; row < matrix.n; row += layout.rows()) {
    for (int64_t block = starts[row / side]; block < starts[row / side + 1]; ++block) {
      for (int input = 0; input < side; input += kRunInputs) {
        plan.runs.push_back(static_cast<int32_t>((columns[block] * side + input) / kRunInputs));
      }
    }
    plan.runs.resize(RoundUp(plan.runs.size(), slab_runs), -1);
    plan.panel_starts.push_back(static_cast<int32_t>(plan.runs.size() / slab_runs));
  }
  plan.slabs = plan.panel_starts.back();
  plan.matrix.slabs_per_panel = static_cast<int>(CeilDiv(plan.slabs, plan.matrix.panels()));
}

}  // namespace

SlabPlan PlanSlabs(std::span<const Quantized> matrices, const Kernel& kernel) {
  const Quantized& matrix = matrices.front();
  const Scheme& scheme = matrix.scheme;
  SlabPlan plan{.matrix = {.scheme = scheme, .float_type = matrix.float_type(), .n = matrix.n},
                .decoding = ChooseDecoding(matrices, kernel)};
  SlabLayout& layout = plan.matrix.layout;
  layout.code_bits = CodeBits(scheme.preset);
  layout.operand_bytes =
      SizeOf(OperandType(kernel, scheme.preset, matrix.float_type(), DType::kFloat16));
  layout.picks_from_tables = PicksFromTables(plan.decoding);
  layout.splits_signs = SplitsSigns(plan.decoding);
  layout.for_warpgroups = kernel.mainloop == Mainloop::kWarpgroup;
  layout.swizzles_rows = layout.for_warpgroups && scheme.preset == Preset::kFp8;
  layout.block_sparse = scheme.sparsity == Sparsity::kBlock;
  layout.two_of_four = scheme.sparsity == Sparsity::kTwoOfFour;

  const int run = OrderInputs(matrices, kernel, plan);
  // Unless the only scales are those of the epilogue.
  if (matrix.scales && (scheme.grouped() || !HasChannelScales(scheme))) {
    layout.param_bytes =
        SizeOf(plan.decoding == Decoding::kE4m3Blocks ? DType::kFloat32 : matrix.float_type());
    layout.param_planes = scheme.symmetric ? 1 : 2;
    layout.param_shift = std::countr_zero(static_cast<unsigned>(run));
  }

  plan.matrix.k_slabs = CeilDiv(plan.columns, layout.slab_inputs());
  if (layout.block_sparse) {
    // A panel no taller than a block holds no zero block at all.
    layout.strips = std::min(scheme.block_size / kStripRows, kMaxStrips);
    ListLiveRuns(matrix, plan);
  } else {
    plan.matrix.slabs_per_panel = plan.matrix.k_slabs;
    plan.slabs = plan.matrix.panels() * plan.matrix.slabs_per_panel;
  }
  return plan;
}

}  // namespace quantd::cuda
