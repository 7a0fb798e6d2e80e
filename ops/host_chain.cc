#include "ops/host_chain.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "formats/parallel.h"
#include "formats/stack.h"
#include "formats/status.h"
#include "ops/rank_key.h"

namespace quantd {
namespace {

absl::StatusOr<Tensor> Multiply(const Quantized& matrix, const GemmCall& call, HostGemm gemm) {
  ABSL_ASSIGN_OR_RETURN(Tensor y, Tensor::Zeros(call.out_dtype, {call.m(), matrix.n}));
  if (call.m() > 0) gemm(matrix.View(), call, y);
  return y;
}

// What `layer` yields, from the y of each of its products.
absl::StatusOr<Tensor> Join(const ChainLayer& layer, const std::vector<Tensor>& ys) {
  if (!layer.joins()) return ys.front();
  const auto element = [&ys](int64_t row, int64_t column) {
    const Tensor* y = ys.data();
    for (; column >= y->dim(1); ++y) column -= y->dim(1);
    return y->FloatAt(row * y->dim(1) + column);
  };
  const int64_t columns = layer.columns;
  const bool gated = IsGated(layer.nonlinearity);
  ABSL_ASSIGN_OR_RETURN(Tensor out, Tensor::Zeros(layer.dtype(), {ys.front().dim(0), columns}));
  ParallelFor(out.size(), /*cost_per_item=*/16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float up = gated ? element(i / columns, columns + i % columns) : 0;
      StoreFloat(out.dtype(), out.mutable_data(), i,
                 Apply(layer.nonlinearity, element(i / columns, i % columns), up));
    }
  });
  return out;
}

// Takes a row of `scores`, which starts at index `first`, into a heap whose front is its worst key.
void Offer(const Tensor& scores, int64_t row, int64_t first, std::span<RankKey> heap) {
  const int64_t columns = scores.dim(1);
  const float* values = scores.data<float>() + row * columns;
  float worst = ValueOfKey(heap.front());  // NaN until the heap has filled.
  for (int64_t i = 0; i < columns; ++i) {
    if (values[i] <= worst) continue;
    const RankKey key = RankKeyOf(values[i], static_cast<uint32_t>(first + i));
    if (key < heap.front()) continue;
    std::ranges::pop_heap(heap, std::greater());
    heap.back() = key;
    std::ranges::push_heap(heap, std::greater());
    worst = ValueOfKey(heap.front());
  }
}

absl::StatusOr<ChainResult> TopK(const Quantized& matrix, const GemmCall& call, int k,
                                 DType out_dtype, HostGemm gemm,
                                 absl::FunctionRef<absl::Status()> wanted) {
  ABSL_ASSIGN_OR_RETURN(Tensor values, Tensor::Zeros(out_dtype, {call.m(), k}));
  // Holds the keys until they are final.
  ABSL_ASSIGN_OR_RETURN(Tensor indices, Tensor::Zeros(DType::kInt64, {call.m(), k}));
  const auto heap_of = [&](int64_t row) {
    return std::span(indices.mutable_data<RankKey>() + row * k, k);
  };
  const int64_t range_rows = TopKRangeRows(call.m(), matrix.n);
  for (int64_t first = 0; first < matrix.n; first += range_rows) {
    const int64_t rows = std::min(range_rows, matrix.n - first);
    ABSL_RETURN_IF_ERROR(first > 0 ? wanted() : absl::OkStatus());
    GemmCall ranged = call;
    ranged.n = rows;
    if (call.bias) ranged.bias = call.bias->Rows(first, rows);
    ABSL_ASSIGN_OR_RETURN(const Quantized range, SliceRows(matrix, first, rows));
    ABSL_ASSIGN_OR_RETURN(const Tensor scores, Multiply(range, ranged, gemm));
    ParallelFor(call.m(), rows, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) Offer(scores, row, first, heap_of(row));
    });
  }
  ParallelFor(call.m(), int64_t{16} * k, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      std::ranges::sort_heap(heap_of(row), std::greater());
      for (int64_t i = row * k; RankKey& key : heap_of(row)) {
        StoreFloat(values.dtype(), values.mutable_data(), i++, ValueOfKey(key));
        key = IndexOfKey(key);
      }
    }
  });
  return ChainResult{std::move(values), std::move(indices)};
}

}  // namespace

absl::StatusOr<ChainResult> RunHostChain(std::span<const HostMatrix* const> weights,
                                         const ChainCall& call, HostGemm gemm,
                                         absl::FunctionRef<absl::Status()> wanted) {
  const ChainParams& params = call.params;
  Tensor input = call.x;
  size_t next = 0;
  for (const ChainLayer& layer : params.layers) {
    std::vector<Tensor> ys;
    for (const ProductParams& product : layer.products) {
      ABSL_RETURN_IF_ERROR(next > 0 ? wanted() : absl::OkStatus());
      const HostMatrix& weight = *weights[next];
      const std::optional<Tensor>& bias = call.products[next++].bias;
      const GemmCall bound{product, input, {call.m(), product.n}, bias ? bias : weight.bias};
      if (params.Ranks(layer)) {
        ABSL_ASSIGN_OR_RETURN(const ChainResult best, TopK(weight.matrix, bound, params.top_k,
                                                           params.out_dtype, gemm, wanted));
        return ChainResult{best.y.Reshaped(call.y_shape), best.indices->Reshaped(call.y_shape)};
      }
      ABSL_ASSIGN_OR_RETURN(ys.emplace_back(), Multiply(weight.matrix, bound, gemm));
    }
    ABSL_ASSIGN_OR_RETURN(input, Join(layer, ys));
  }
  return ChainResult{input.Reshaped(call.y_shape)};
}

}  // namespace quantd
