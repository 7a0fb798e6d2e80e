// The CPU's GEMM, one loop for every scheme.
//
// Activations become float32 operands a batch of rows at a time. A task takes a band of those rows,
// about the size of a second-level cache, and a strip of kStripRows rows of weights, which it
// decodes as it goes. Each lane of a vector sums its products in float32, in the order of the
// columns, and the lanes are added in float64. That order depends on the weight alone, so a row's
// bits do not depend on M, on the other rows or on the threads. Sums of int8 products are exact,
// so many rows of them may be multiplied as bytes instead.

#include "kernels/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <span>
#include <vector>

#include "formats/parallel.h"
#include "hwy/aligned_allocator.h"
#include "kernels/cpu/simd.h"

namespace quantd::cpu {
namespace {

constexpr int64_t kBandBytes = 1120 << 10;
constexpr int64_t kBatchFloats = int64_t{1} << 21;
// Up to this, activations times codes overflow in no sum, whatever K is.
constexpr float kHuge = 0x1p64F;

// Puts whole vectors into the order in which 4-bit codes are decoded.
template <typename T>
void ToNibbleOrder(std::span<T> values) {
  const std::array<uint8_t, kMaxLanes> order = NibbleOrder();
  if (std::ranges::is_sorted(order)) return;
  for (size_t first = 0; first < values.size(); first += kMaxLanes) {
    std::array<T, kMaxLanes> inputs;
    std::copy_n(&values[first], kMaxLanes, inputs.begin());
    for (int i = 0; i < kMaxLanes; ++i) values[first + i] = inputs[order[i]];
  }
}

// For Band.
std::vector<int32_t> TableOffsets(const QuantizedView& w) {
  if (w.g_idx == nullptr) return {};
  std::vector<int32_t> offsets(RoundUp(w.k, kMaxLanes));
  for (int64_t k = 0; k < w.k; ++k) offsets[k] = w.g_idx[k] * kTableSize;
  if (CodeBits(w.scheme.preset) == 4) ToNibbleOrder(std::span(offsets));
  return offsets;
}

// For MultiplyStrip.
std::vector<float> RoomForTables(const QuantizedView& w) {
  return std::vector<float>(w.g_idx != nullptr ? GroupCount(w.scheme, w.k) * kStripRows * kTableSize
                                               : 0);
}

// The operands of some rows of x, padded with zeros to whole vectors.
class Batch {
 public:
  // With `bytes`, the operands are kept as those loops take them.
  Batch(const GemmCall& call, bool meets_nibbles, const ByteLoops* bytes)
      : call_(call),
        meets_nibbles_(meets_nibbles),
        bytes_(bytes),
        k_(call.x.dim(1)),
        // An odd number of cache lines, so that the rows of a tile fall in different cache sets.
        stride_((CeilDiv(k_, kMaxLanes) | 1) * kMaxLanes),
        capacity_(std::clamp<int64_t>(kBatchFloats / stride_, 1, call.m())),
        operands_(capacity_ * stride_),
        scales_(capacity_),
        largest_(capacity_),
        tensor_largest_(call.activations.scaling == InputScaling::kPerTensor ? TensorLargest()
                                                                             : 0) {}

  // Takes as many rows from `first_row` as fit.
  void Load(int64_t first_row) {
    first_row_ = first_row;
    rows_ = std::min(capacity_, call_.m() - first_row);
    ParallelFor(rows_, k_, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) LoadRow(row);
    });
  }

  int64_t first_row() const { return first_row_; }
  int64_t rows() const { return rows_; }
  int64_t stride() const { return stride_; }
  int64_t row_bytes() const { return stride_ * (bytes_ != nullptr ? 1 : int64_t{sizeof(float)}); }
  const float* operands(int64_t row) const { return &operands_[row * stride_]; }
  float scale(int64_t row) const { return scales_[row]; }
  // Whether float32 could overflow on the way to a result that fits. With int8 it cannot.
  bool IsHuge(int64_t row) const {
    return call_.activations.type != ActivationType::kInt8 &&
           (largest_[row] > kHuge || scales_[row] > kHuge);
  }

 private:
  float TensorLargest() const {
    const Tensor& x = call_.x;
    std::mutex mutex;
    float largest = 0;
    ParallelFor(x.size(), /*cost_per_item=*/1, [&](int64_t begin, int64_t end) {
      Chunk values;
      float local = 0;
      for (int64_t i = begin; i < end; i += kChunkSize) {
        const int64_t count = std::min(kChunkSize, end - i);
        Widen(x.dtype(), x.data(), i, count, values.data());
        local = std::max(local, MeasureRow(std::span(values.data(), count)).largest_finite);
      }
      const std::scoped_lock lock(mutex);
      largest = std::max(largest, local);
    });
    return largest;
  }

  void LoadRow(int64_t row) {
    const std::span<float> padded(&operands_[row * stride_], RoundUp(k_, kMaxLanes));
    const std::span<float> values = padded.first(k_);
    std::ranges::fill(padded.subspan(k_), 0);
    Widen(call_.x.dtype(), call_.x.data(), (first_row_ + row) * k_, k_, values.data());
    const Magnitude magnitude = MeasureRow(values);
    largest_[row] = magnitude.largest_finite;
    if (call_.marks_nonfinite_rows && !magnitude.all_finite) {
      std::ranges::fill(values, 0);
      scales_[row] = QuietNan();  // So the sums do not matter, even if zeros are read as bytes.
      return;
    }
    const float largest = std::max(tensor_largest_, magnitude.largest_finite);
    scales_[row] = ToOperands(call_.activations, largest, values);
    if (meets_nibbles_) ToNibbleOrder(padded);
    if (bytes_ != nullptr) bytes_->to_bytes(padded);
  }

  const GemmCall& call_;
  bool meets_nibbles_;
  const ByteLoops* bytes_;
  int64_t k_;
  int64_t stride_;
  int64_t capacity_;
  hwy::AlignedVector<float> operands_;
  std::vector<float> scales_;
  std::vector<float> largest_;
  float tensor_largest_;  // 0 unless one scale serves all rows.
  int64_t first_row_ = 0;
  int64_t rows_ = 0;
};

// Finishes the sums of `rows` rows from `band_row` of the batch with the strip from `first_n`.
void StoreStrip(const QuantizedView& w, const GemmCall& call, const Batch& batch, int64_t band_row,
                int64_t rows, int64_t first_n, float* sums, Tensor& y) {
  const int64_t count = std::min<int64_t>(kStripRows, w.n - first_n);
  std::array<float, kStripRows> channel_scales{};
  std::array<float, kStripRows> bias{};
  for (int64_t r = 0; r < count; ++r) {
    channel_scales[r] = ChannelScale(w, first_n + r);
    if (call.bias) bias[r] = call.bias->data<float>()[first_n + r];
  }
  const float alpha = call.alpha;
  for (int64_t row = band_row; row < band_row + rows; ++row, sums += kStripRows) {
    const float scale = batch.scale(row);
    for (int r = 0; r < kStripRows; ++r) {
      sums[r] = sums[r] * channel_scales[r] * scale * alpha + bias[r];
    }
    Narrow(sums, count, call.out_dtype, y.mutable_data(),
           (batch.first_row() + row) * w.n + first_n);
  }
}

// Computes a huge row of the batch again, and finishes it in float64. A sum that overflows is taken
// from shrunken operands. The others are not, since shrinking loses the row's smallest numbers.
void RedoHugeRow(const QuantizedView& w, const GemmCall& call, const Batch& batch, int64_t row,
                 const int32_t* table_offsets, Tensor& y) {
  const std::span<const float> operands(batch.operands(row), batch.stride());
  hwy::AlignedVector<float> both(2 * operands.size());
  const auto shrunken = std::ranges::copy(operands, both.begin()).out;
  std::ranges::transform(operands, shrunken, [](float operand) { return operand / kHuge; });
  const Band band{both.data(), batch.stride(), 2, table_offsets};
  ParallelFor(CeilDiv(w.n, kStripRows), w.k, [&](int64_t begin, int64_t end) {
    std::vector<float> tables = RoomForTables(w);
    std::array<float, size_t{2} * kStripRows> sums;
    for (int64_t n = begin * kStripRows; n < std::min(end * kStripRows, w.n); ++n) {
      const int64_t r = n % kStripRows;
      if (r == 0) MultiplyStrip(w, n, band, tables.data(), sums.data());
      const double sum = IsFinite(sums[r]) ? sums[r] : double{sums[kStripRows + r]} * kHuge;
      const double result = sum * ChannelScale(w, n) * batch.scale(row) * call.alpha +
                            (call.bias ? call.bias->FloatAt(n) : 0);
      StoreFloat(y.dtype(), y.mutable_data(), (batch.first_row() + row) * w.n + n,
                 static_cast<float>(result));
    }
  });
}

// As many as stay in the cache, but enough to be worth decoding for; and alike for all bands.
int64_t BandRowsOf(const Batch& batch) {
  const int64_t most = std::clamp<int64_t>(kBandBytes / batch.row_bytes(), 18, kMostBandRows);
  return RoundUp(CeilDiv(batch.rows(), CeilDiv(batch.rows(), most)), kTileRows);
}

}  // namespace

void Gemm(const QuantizedView& w, const GemmCall& call, Tensor& y) {
  const int64_t strips = CeilDiv(w.n, kStripRows);
  const std::vector<int32_t> table_offsets = TableOffsets(w);
  // A single tile is quicker if it decodes the weights inside its loop.
  const bool as_bytes = call.activations.type == ActivationType::kInt8 && call.m() > kTileRows;
  const ByteLoops* bytes = as_bytes ? FindByteLoops() : nullptr;
  const auto multiply_strip = bytes != nullptr ? bytes->multiply_strip : MultiplyStrip;
  Batch batch(call, CodeBits(w.scheme.preset) == 4, bytes);
  for (int64_t m = 0; m < call.m(); m += batch.rows()) {
    batch.Load(m);
    const int64_t band_rows = BandRowsOf(batch);
    const int64_t tasks = CeilDiv(batch.rows(), band_rows) * strips;
    // A multiply-add costs far less than what ParallelFor calls an element.
    ParallelFor(tasks, w.k * band_rows / kTileRows, [&](int64_t begin, int64_t end) {
      std::vector<float> tables = RoomForTables(w);
      std::array<float, kMostBandRows * kStripRows> sums;
      for (int64_t task = begin; task < end; ++task) {
        const int64_t row = task / strips * band_rows;
        const int64_t first_n = task % strips * kStripRows;
        const Band band{batch.operands(row), batch.stride(),
                        std::min(band_rows, batch.rows() - row), table_offsets.data()};
        multiply_strip(w, first_n, band, tables.data(), sums.data());
        StoreStrip(w, call, batch, row, band.rows, first_n, sums.data(), y);
      }
    });
    for (int64_t row = 0; row < batch.rows(); ++row) {
      if (batch.IsHuge(row)) RedoHugeRow(w, call, batch, row, table_offsets.data(), y);
    }
  }
}

}  // namespace quantd::cpu
