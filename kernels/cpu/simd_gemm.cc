#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_gemm.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "kernels/cpu/strip_reader-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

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

template <InputScaling kScaling>
float SpansToOperands(ActivationRule rule, std::span<float> row) {
  rule.scaling = kScaling;
  const size_t inputs = SpanQuantizer::SpanInputs(rule, std::ssize(row));
  float scale = 1;
  for (size_t start = 0; start < row.size(); start += inputs) {
    const std::span<float> values = row.subspan(start, std::min(inputs, row.size() - start));
    const SpanQuantizer quantizer(rule, MeasureRow(values).largest_finite);
    for (float& value : values) value = quantizer.Operand(value);
    scale = quantizer.scale();
  }
  return scale;
}

HWY_FLATTEN float ToOperands(const ActivationRule& rule, float largest, std::span<float> row) {
  using enum ActivationType;
  using enum InputScaling;
  if (rule.scaling == kPerBlock) return SpansToOperands<kPerBlock>(rule, row);
  if (rule.scaling == kCompressedTensors) return SpansToOperands<kCompressedTensors>(rule, row);
  if (rule.type == kInt8) ToOperandsAs<kInt8>(rule, largest, row);
  if (rule.type == kE4m3) ToOperandsAs<kE4m3>(rule, largest, row);
  const RowQuantizer quantizer(rule, largest);
  if (rule.type != kNvfp4) return quantizer.scale();
  for (size_t start = 0; start < row.size(); start += kNvfp4GroupSize) {
    const std::span<float> values = row.subspan(start, kNvfp4GroupSize);
    const ModelOptBlock block = quantizer.Nvfp4Block(MeasureRow(values).largest_finite);
#pragma GCC unroll 1
    for (float& value : values) value = block.Operand(value);
  }
  return quantizer.scale();
}

std::array<uint8_t, kMaxLanes> NibbleOrder() {
  std::array<uint8_t, kMaxLanes> order;
  for (int i = 0; i < kMaxLanes; ++i) order[i] = NibbleInput(i);
  return order;
}

// A tile's sums stay in registers, of which AVX-512 has 32 and narrower x86 sets 16.
constexpr int kTileWeightRows = kLanes == kMaxLanes ? 8 : 4;
// A lane sums this many products in float32, which is exact for int8, before they join a float64.
constexpr int64_t kSpanColumns = (1 << 24) / (128 * 128) * kLanes;

// The sums of a band's rows with a strip's, to which one extent after another is added.
class StripSums {
 public:
  explicit StripSums(const Band& band) : band_(band) { std::fill_n(totals_, Count(), 0); }

  // One or two tiles of x decode the weights inside their loop. More share a panel of them.
  template <typename Weights>
  void Add(const Weights& weights, const Extent& extent) {
    if (band_.rows <= kMostDecodingRows) return Multiply(weights, extent);
    Panel panel;
    Extent decoded = extent;
    int64_t position = 0;
    for (Run& run : decoded.Runs()) {
      Decode(weights, run, panel.Row(0) + position);
      run.position = std::exchange(position, position + run.count);
    }
    Multiply(panel, decoded);
  }

  void Finish(float* sums) {
    Flush();
    for (int64_t i = 0; i < Count(); ++i) sums[i] = static_cast<float>(totals_[i]);
  }

 private:
  int64_t Count() const { return band_.rows * kStripRows; }

  // `out` is in the first row of a panel.
  template <typename Weights>
  static HWY_NOINLINE void Decode(const Weights& weights, Run run, float* HWY_RESTRICT out) {
    for (int64_t i = 0; i < run.count; i += kStep) {
      weights.FetchAhead(0, run.position + i);
#pragma GCC unroll 8
      for (int r = 0; r < kStripRows; ++r) {
        Vec parts[kStepParts];
        for (int p = 0; p < kStepParts; ++p) parts[p] = weights.At(r, run.position + i, p);
        for (int p = 0; p < kStepParts; ++p) {
          hn::Store(parts[p], Floats(), out + r * Panel::kPitch + i + p * kLanes);
        }
      }
    }
  }

  void Flush() {
    if (summed_columns_ == 0) return;
    const hn::Repartition<double, Floats> wide;
    const hn::Rebind<float, decltype(wide)> half;
    for (int64_t i = 0; i < Count(); ++i) {
      const auto low = hn::PromoteTo(wide, hn::Load(half, lanes_[i]));
      const auto high = hn::PromoteTo(wide, hn::Load(half, lanes_[i] + kLanes / 2));
      totals_[i] += hn::ReduceSum(wide, hn::Add(low, high));
    }
    summed_columns_ = 0;
  }

  template <typename Weights>
  void Multiply(const Weights& weights, const Extent& extent) {
    static_assert(kTileRows == 3);
    if (summed_columns_ + extent.columns > kSpanColumns) Flush();
    for (int64_t m = 0; m < band_.rows; m += kTileRows) {
      for (int r = 0; r < kStripRows; r += kTileWeightRows) {
        if (band_.rows - m == 1) {
          MultiplyTile<1>(weights, extent, m, r);
        } else if (band_.rows - m == 2) {
          MultiplyTile<2>(weights, extent, m, r);
        } else {
          MultiplyTile<3>(weights, extent, m, r);
        }
      }
    }
    summed_columns_ += extent.columns;
  }

  template <int kXRows, typename Weights>
  HWY_NOINLINE void MultiplyTile(const Weights& weights, const Extent& extent, int64_t first_m,
                                 int first_r) {
    const Floats d;
    constexpr int kSums = kXRows * kTileWeightRows;
    if constexpr (kTileWeightRows == kStripRows) first_r = 0;
    const auto lanes_of = [&](int i) {
      return lanes_[(first_m + i / kTileWeightRows) * kStripRows + first_r + i % kTileWeightRows];
    };
    Vec tile[kSums];
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) {
      tile[i] = summed_columns_ == 0 ? hn::Zero(d) : hn::Load(d, lanes_of(i));
    }
    const int64_t stride = band_.stride;
    for (const Run& run : extent.Runs()) {
      const float* x = band_.x + first_m * stride + run.first_column;
      for (int64_t position = run.position; position < run.position + run.count;
           position += kStep) {
        weights.FetchAhead(first_r, position);
#pragma GCC unroll 2
        for (int part = 0; part < kStepParts; ++part, x += kLanes) {
          Vec operands[kXRows];
#pragma GCC unroll 3
          for (int m = 0; m < kXRows; ++m) operands[m] = hn::Load(d, x + m * stride);
#pragma GCC unroll 8
          for (int r = 0; r < kTileWeightRows; ++r) {
            const Vec row = weights.At(first_r + r, position, part);
#pragma GCC unroll 3
            for (int m = 0; m < kXRows; ++m) {
              Vec& sum = tile[m * kTileWeightRows + r];
              sum = hn::MulAdd(operands[m], row, sum);
            }
          }
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) hn::Store(tile[i], d, lanes_of(i));
  }

  const Band& band_;
  int64_t summed_columns_ = 0;  // In lanes_.
  HWY_ALIGN float lanes_[kMostBandRows * kStripRows][kLanes];
  double totals_[kMostBandRows * kStripRows];
};

void MultiplyStrip(const QuantizedView& w, int64_t first_n, const Band& band, float* tables,
                   float* sums) {
  StripSums strip(band);
  StripReader(w, first_n, band, tables).Read(strip);
  strip.Finish(sums);
}

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::cpu {

HWY_EXPORT(MeasureRow);
Magnitude MeasureRow(std::span<const float> row) { return HWY_DYNAMIC_DISPATCH(MeasureRow)(row); }

HWY_EXPORT(ToOperands);
float ToOperands(const ActivationRule& rule, float largest, std::span<float> row) {
  return HWY_DYNAMIC_DISPATCH(ToOperands)(rule, largest, row);
}

HWY_EXPORT(NibbleOrder);
std::array<uint8_t, kMaxLanes> NibbleOrder() { return HWY_DYNAMIC_DISPATCH(NibbleOrder)(); }

HWY_EXPORT(MultiplyStrip);
void MultiplyStrip(const QuantizedView& w, int64_t first_n, const Band& band, float* tables,
                   float* sums) {
  HWY_DYNAMIC_DISPATCH(MultiplyStrip)(w, first_n, band, tables, sums);
}

}  // namespace quantd::cpu
#endif
