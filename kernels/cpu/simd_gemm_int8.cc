// Multiplies int8 activations as bytes, where one instruction adds four products to each lane. The
// sums are exact, so they are those of simd_gemm.cc.

#include <algorithm>
#include <array>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_gemm_int8.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
#include "kernels/cpu/strip_reader-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_AVX3_DL

using IntVec = hn::Vec<Ints>;
using Activations = hn::Repartition<uint8_t, Ints>;
using Int8s = hn::Repartition<int8_t, Ints>;
constexpr int64_t kVectorBytes = hn::MaxLanes(Int8s());

// One side of the instruction is unsigned, so activations are raised by this.
constexpr uint8_t kRaise = 128;

void ToBytes(std::span<float> row) {
  const hn::Rebind<uint8_t, Ints> narrow;
  auto* bytes = reinterpret_cast<uint8_t*>(row.data());
  for (size_t i = 0; i < row.size(); i += kLanes) {
    const Vec raised = hn::Add(hn::Load(Floats(), &row[i]), hn::Set(Floats(), kRaise));
    hn::Store(hn::DemoteTo(narrow, hn::ConvertInRangeTo(Ints(), raised)), narrow, bytes + i);
  }
}

// As StripSums. It gathers the weights of several extents into one panel, since a byte is small.
class Int8Sums {
 public:
  explicit Int8Sums(const Band& band) : band_(band) {}

  template <typename Weights>
  void Add(const Weights& weights, const Extent& extent) {
    const hn::Rebind<int8_t, Ints> narrow;
    for (const Run& run : extent.Runs()) {
      for (int64_t first = 0; first < run.count; first += kVectorBytes) {
        if (vectors_ == kPanelVectors) Multiply();
        auto& rows = panel_[vectors_];
        columns_[vectors_++] = run.first_column + first;
        // Zeros fill a run's last vector, and meet whatever bytes follow in the row of x.
        const int64_t count = std::min(kVectorBytes, run.count - first);
        if (count < kVectorBytes) hwy::ZeroBytes<sizeof(rows)>(rows);
        for (int64_t i = 0; i < count; i += kLanes) {
          const int64_t position = run.position + first + i;
          weights.FetchAhead(0, position);
#pragma GCC unroll 8
          for (int r = 0; r < kStripRows; ++r) {
            const IntVec operands = hn::ConvertInRangeTo(Ints(), weights.At(r, position, 0));
            hn::Store(hn::DemoteTo(narrow, operands), narrow, &rows[r][i]);
          }
        }
      }
    }
  }

  void Finish(float* sums) {
    Multiply();
    // Sums may wrap on the way, but the result fits.
    const auto excess = Totals(excess_);
    const hn::Half<Floats> d;
    for (int64_t m = 0; m < band_.rows; ++m) {
      hn::StoreU(hn::ConvertTo(d, hn::Sub(Totals(lanes_[m]), excess)), d, sums + m * kStripRows);
    }
  }

 private:
  // A panel must leave room in the first-level cache.
  static constexpr int kPanelVectors = 32;
  using RowLanes = int32_t[kStripRows][kLanes];

  // The sum of each row's lanes.
  static HWY_INLINE hn::Vec<hn::Half<Ints>> Totals(const RowLanes& lanes) {
    static_assert(kLanes == 2 * kStripRows);
    const Ints d;
    const auto fold = [&](IntVec low, IntVec high) HWY_ATTR {
      return hn::Add(hn::ConcatEven(d, high, low), hn::ConcatOdd(d, high, low));
    };
    const auto pair = [&](int r) HWY_ATTR {
      return fold(hn::Load(d, lanes[r]), hn::Load(d, lanes[r + 1]));
    };
    const IntVec all = fold(fold(pair(0), pair(2)), fold(pair(4), pair(6)));
    return hn::LowerHalf(fold(all, all));
  }

  // Empties the panel.
  HWY_NOINLINE void Multiply() {
    const auto* x = reinterpret_cast<const uint8_t*>(band_.x);
    const int64_t stride = band_.stride * int64_t{sizeof(float)};
    const auto operands = [&](int64_t first_m) {
      return [=, this](int m, int vector) HWY_ATTR {
        return hn::LoadU(Activations(), x + (first_m + m) * stride + columns_[vector]);
      };
    };
    int64_t m = 0;
    for (; m + kTileRows <= band_.rows; m += kTileRows) {
      MultiplyTile<kTileRows>(operands(m), &lanes_[m]);
    }
    for (; m < band_.rows; ++m) MultiplyTile<1>(operands(m), &lanes_[m]);
    MultiplyTile<1>([](int, int) HWY_ATTR { return hn::Set(Activations(), kRaise); }, &excess_);
    vectors_ = 0;
    has_sums_ = true;
  }

  template <int kXRows, typename Operands>
  HWY_INLINE void MultiplyTile(const Operands& operands_at, RowLanes* lanes) const {
    const Ints d;
    IntVec tile[kXRows * kStripRows];
#pragma GCC unroll 24
    for (int i = 0; i < kXRows * kStripRows; ++i) {
      tile[i] = has_sums_ ? hn::Load(d, lanes[i / kStripRows][i % kStripRows]) : hn::Zero(d);
    }
    for (int vector = 0; vector < vectors_; ++vector) {
      hn::Vec<Activations> operands[kXRows];
#pragma GCC unroll 3
      for (int m = 0; m < kXRows; ++m) operands[m] = operands_at(m, vector);
#pragma GCC unroll 8
      for (int r = 0; r < kStripRows; ++r) {
        const auto row = hn::Load(Int8s(), panel_[vector][r]);
#pragma GCC unroll 3
        for (int m = 0; m < kXRows; ++m) {
          IntVec& sum = tile[m * kStripRows + r];
          sum = hn::SumOfMulQuadAccumulate(d, operands[m], row, sum);
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kXRows * kStripRows; ++i) {
      hn::Store(tile[i], d, lanes[i / kStripRows][i % kStripRows]);
    }
  }

  HWY_ALIGN int8_t panel_[kPanelVectors][kStripRows][kVectorBytes];
  HWY_ALIGN RowLanes lanes_[kMostBandRows];
  HWY_ALIGN RowLanes excess_;                   // What kRaise adds to each sum.
  std::array<int64_t, kPanelVectors> columns_;  // Of x, for each vector of the panel.
  const Band& band_;
  int vectors_ = 0;
  bool has_sums_ = false;
};

void MultiplyBytes(const QuantizedView& w, int64_t first_n, const Band& band, float* tables,
                   float* sums) {
  Int8Sums strip(band);
  StripReader(w, first_n, band, tables).ReadIntegers(strip);
  strip.Finish(sums);
}

const ByteLoops* FindByteLoops() {
  static constexpr ByteLoops kLoops{ToBytes, MultiplyBytes};
  return &kLoops;
}

#else

const ByteLoops* FindByteLoops() { return nullptr; }

#endif

}  // namespace quantd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::cpu {

HWY_EXPORT(FindByteLoops);
const ByteLoops* FindByteLoops() { return HWY_DYNAMIC_DISPATCH(FindByteLoops)(); }

}  // namespace quantd::cpu
#endif
