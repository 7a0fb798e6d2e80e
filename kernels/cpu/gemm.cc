// The CPU's GEMM, one loop for every scheme.
//
// Activations become float32 operands a batch of rows at a time. A task takes a band of those rows
// and kPanelRows rows of weights, which it decodes a chunk of columns at a time into a panel that
// stays in the first-level cache. Each panel's products are summed in float32, and the panels' sums
// in float64, in the order of the columns. That order depends on the weight alone, so a row's bits
// do not depend on M, on the other rows or on the threads. Sums of int8 products are exact.

#include "kernels/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <span>
#include <vector>

#include "formats/parallel.h"
#include "hwy/aligned_allocator.h"
#include "kernels/cpu/row_decoder.h"
#include "kernels/cpu/simd.h"

namespace quantd::cpu {
namespace {

static_assert(kChunkSize * 128 * 128 <= 1 << 24, "a panel's int8 products must sum exactly");

constexpr int64_t kBandRows = 64;
constexpr int64_t kBatchFloats = int64_t{1} << 21;

// The operands of some rows of x, padded with zeros to whole vectors.
class Batch {
 public:
  explicit Batch(const GemmCall& call)
      : call_(call),
        k_(call.x.dim(1)),
        // An odd number of cache lines, so that the rows of a tile fall in different cache sets.
        stride_((CeilDiv(k_, kMaxLanes) | 1) * kMaxLanes),
        capacity_(std::clamp<int64_t>(kBatchFloats / stride_, 1, call.m())),
        operands_(capacity_ * stride_),
        scales_(capacity_),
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
  const float* operands(int64_t row) const { return &operands_[row * stride_]; }
  float scale(int64_t row) const { return scales_[row]; }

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
    const std::span<float> values(&operands_[row * stride_], k_);
    Widen(call_.x.dtype(), call_.x.data(), (first_row_ + row) * k_, k_, values.data());
    const Magnitude magnitude = MeasureRow(values);
    if (call_.marks_nonfinite_rows && !magnitude.all_finite) {
      std::ranges::fill(values, 0);
      scales_[row] = QuietNan();
      return;
    }
    const float largest = std::max(tensor_largest_, magnitude.largest_finite);
    ToOperands(call_.activations, largest, values);
    scales_[row] = RowQuantizer(call_.activations, largest).scale();
  }

  const GemmCall& call_;
  int64_t k_;
  int64_t stride_;
  int64_t capacity_;
  hwy::AlignedVector<float> operands_;
  std::vector<float> scales_;
  float tensor_largest_;  // 0 unless one scale serves all rows.
  int64_t first_row_ = 0;
  int64_t rows_ = 0;
};

// Decodes kPanelRows rows of weights into one panel after another.
class PanelReader {
 public:
  explicit PanelReader(const QuantizedView& w)
      : w_(w), decoders_(kPanelRows, RowDecoder(w, Meaning::kGemmOperand)) {}

  void Start(int64_t first_row) {
    first_row_ = first_row;
    rows_ = std::min<int64_t>(kPanelRows, w_.n - first_row);
    for (int64_t r = rows_; r < kPanelRows; ++r) panel_.rows[r].fill(0);
    // Blocks are at least as high as a panel, so its rows have the same ones.
    const int side = w_.scheme.block_size;
    next_ = side == 0 ? 0 : w_.block_row_starts[first_row / side];
    end_ = side == 0 ? w_.k : w_.block_row_starts[first_row / side + 1];
  }

  // Null after the last.
  const Panel* Next() {
    if (next_ == end_) return nullptr;
    if (w_.scheme.sparsity == Sparsity::kBlock) {
      ReadBlocks();
    } else {
      ReadColumns();
    }
    return &panel_;
  }

  int64_t rows() const { return rows_; }

 private:
  void ReadColumns() {
    const int64_t count = std::min(kChunkSize, end_ - next_);
    const int64_t padded = RoundUp(count, kMaxLanes);
    for (int64_t r = 0; r < rows_; ++r) {
      float* row = panel_.rows[r].data();
      decoders_[r].Decode(first_row_ + r, next_, count, row);
      std::fill(row + count, row + padded, 0);
    }
    panel_.runs[0] = {next_, padded};
    panel_.run_count = 1;
    next_ += count;
  }

  void ReadBlocks() {
    const int64_t side = w_.scheme.block_size;
    panel_.run_count = static_cast<int>(std::min(kChunkSize / side, end_ - next_));
    for (int run = 0; run < panel_.run_count; ++run, ++next_) {
      for (int64_t r = 0; r < rows_; ++r) {
        decoders_[r].DecodeBlock(first_row_ + r, next_, &panel_.rows[r][run * side]);
      }
      panel_.runs[run] = {w_.block_columns[next_] * side, side};
    }
  }

  Panel panel_;
  const QuantizedView& w_;
  std::vector<RowDecoder> decoders_;
  int64_t first_row_ = 0;
  int64_t rows_ = 0;
  int64_t next_ = 0;  // A column, or under block sparsity a stored block.
  int64_t end_ = 0;
};

// Multiplies the band from `band_row` of the batch by the weights' rows from `first_n`.
void RunTask(const QuantizedView& w, const GemmCall& call, const Batch& batch, int64_t band_row,
             int64_t first_n, PanelReader& reader, Tensor& y) {
  const int64_t rows = std::min(kBandRows, batch.rows() - band_row);
  std::array<double, kBandRows * kPanelRows> sums;
  std::fill_n(sums.begin(), rows * kPanelRows, 0);
  reader.Start(first_n);
  while (const Panel* panel = reader.Next()) {
    MultiplyPanel(*panel, batch.operands(band_row), batch.stride(), rows, sums.data());
  }
  for (int64_t r = 0; r < reader.rows(); ++r) {
    const int64_t n = first_n + r;
    const float channel_scale = ChannelScale(w, n);
    const float bias = call.bias ? call.bias->data<float>()[n] : 0;
    for (int64_t i = 0; i < rows; ++i) {
      const auto sum = static_cast<float>(sums[i * kPanelRows + r]);
      StoreFloat(call.out_dtype, y.mutable_data(), (batch.first_row() + band_row + i) * w.n + n,
                 sum * channel_scale * batch.scale(band_row + i) * call.alpha + bias);
    }
  }
}

}  // namespace

void Gemm(const QuantizedView& w, const GemmCall& call, Tensor& y) {
  const int64_t strips = CeilDiv(w.n, kPanelRows);
  Batch batch(call);
  for (int64_t m = 0; m < call.m(); m += batch.rows()) {
    batch.Load(m);
    const int64_t tasks = CeilDiv(batch.rows(), kBandRows) * strips;
    const int64_t task_cost = w.k * std::clamp<int64_t>(batch.rows(), kPanelRows, kBandRows);
    ParallelFor(tasks, task_cost, [&](int64_t begin, int64_t end) {
      PanelReader reader(w);
      for (int64_t task = begin; task < end; ++task) {
        RunTask(w, call, batch, task / strips * kBandRows, task % strips * kPanelRows, reader, y);
      }
    });
  }
}

}  // namespace quantd::cpu
