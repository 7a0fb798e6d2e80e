#include <algorithm>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_gemm.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

// A tile's sums stay in registers, of which AVX-512 has 32 and narrower x86 sets 16.
constexpr int kTileXRows = kLanes == kMaxLanes ? 4 : 2;
constexpr int kTileWeightRows = 4;

HWY_FLATTEN Magnitude MeasureRow(std::span<const float> row) {
  // Magnitudes order as their bits do, with infinity and NaN last.
  constexpr int32_t kInfinityBits = 0x7F800000;
  int32_t largest = 0;
  int32_t largest_finite = 0;
  for (const float value : row) {
    const auto bits = static_cast<int32_t>(FloatToBits(fabsf(value)));
    largest = std::max(largest, bits);
    largest_finite = std::max(largest_finite, bits & -static_cast<int32_t>(bits < kInfinityBits));
  }
  return {BitsToFloat(largest_finite), largest < kInfinityBits};
}

template <ActivationType kType>
void ToOperandsAs(ActivationRule rule, float largest, std::span<float> row) {
  rule.type = kType;
  const RowQuantizer quantizer(rule, largest);
  for (float& value : row) value = quantizer.Operand(value);
}

HWY_FLATTEN void ToOperands(const ActivationRule& rule, float largest, std::span<float> row) {
  using enum ActivationType;
  if (rule.type == kInt8) return ToOperandsAs<kInt8>(rule, largest, row);
  if (rule.type == kE4m3) return ToOperandsAs<kE4m3>(rule, largest, row);
  if (rule.type != kNvfp4) return;
  const RowQuantizer quantizer(rule, largest);
  for (size_t start = 0; start < row.size(); start += kNvfp4GroupSize) {
    const std::span<float> values = row.subspan(start, kNvfp4GroupSize);
    const ModelOptBlock block = quantizer.Nvfp4Block(MeasureRow(values).largest_finite);
#pragma GCC unroll 1
    for (float& value : values) value = block.Operand(value);
  }
}

template <int kXRows>
void MultiplyTile(const Panel& panel, int first_row, const float* x, int64_t x_stride,
                  double* sums) {
  const Floats d;
  hn::Vec<Floats> tile[kXRows][kTileWeightRows];
  for (auto& row : tile) {
    for (auto& sum : row) sum = hn::Zero(d);
  }
  int64_t position = 0;
  for (const Panel::Run& run : std::span(panel.runs).first(panel.run_count)) {
    const float* columns = x + run.first_column;
    for (int64_t i = 0; i < run.count; i += kLanes, position += kLanes) {
      hn::Vec<Floats> weights[kTileWeightRows];
      for (int r = 0; r < kTileWeightRows; ++r) {
        weights[r] = hn::Load(d, panel.rows[first_row + r].data() + position);
      }
      for (int m = 0; m < kXRows; ++m) {
        const auto operands = hn::LoadU(d, columns + m * x_stride + i);
        for (int r = 0; r < kTileWeightRows; ++r) {
          tile[m][r] = hn::MulAdd(operands, weights[r], tile[m][r]);
        }
      }
    }
  }
#pragma GCC unroll 4
  for (int m = 0; m < kXRows; ++m) {
#pragma GCC unroll 4
    for (int r = 0; r < kTileWeightRows; ++r) {
      sums[m * kPanelRows + first_row + r] += hn::ReduceSum(d, tile[m][r]);
    }
  }
}

void MultiplyPanel(const Panel& panel, const float* x, int64_t x_stride, int64_t x_rows,
                   double* sums) {
  for (int first_row = 0; first_row < kPanelRows; first_row += kTileWeightRows) {
    int64_t m = 0;
    for (; m + kTileXRows <= x_rows; m += kTileXRows) {
      MultiplyTile<kTileXRows>(panel, first_row, x + m * x_stride, x_stride, sums + m * kPanelRows);
    }
    for (; m < x_rows; ++m) {
      MultiplyTile<1>(panel, first_row, x + m * x_stride, x_stride, sums + m * kPanelRows);
    }
  }
}

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::cpu {

HWY_EXPORT(MeasureRow);
Magnitude MeasureRow(std::span<const float> row) { return HWY_DYNAMIC_DISPATCH(MeasureRow)(row); }

HWY_EXPORT(ToOperands);
void ToOperands(const ActivationRule& rule, float largest, std::span<float> row) {
  HWY_DYNAMIC_DISPATCH(ToOperands)(rule, largest, row);
}

HWY_EXPORT(MultiplyPanel);
void MultiplyPanel(const Panel& panel, const float* x, int64_t x_stride, int64_t x_rows,
                   double* sums) {
  HWY_DYNAMIC_DISPATCH(MultiplyPanel)(panel, x, x_stride, x_rows, sums);
}

}  // namespace quantd::cpu
#endif
