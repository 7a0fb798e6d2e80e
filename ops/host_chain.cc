#include "ops/host_chain.h"

#include <algorithm>
#include <utility>

#include "formats/parallel.h"
#include "formats/stack.h"
#include "formats/status.h"
#include "ops/host_routes.h"
#include "ops/ranking.h"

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

absl::StatusOr<ChainResult> TopK(const Quantized& matrix, const GemmCall& product,
                                 const ChainCall& call, HostGemm gemm,
                                 absl::FunctionRef<absl::Status()> wanted) {
  ABSL_ASSIGN_OR_RETURN(Ranking ranking, Ranking::Make(call.m(), call.params.top_k));
  const int64_t most_rows = TopKRangeRows(call.m(), matrix.n);
  for (const RowRange& ranked : call.params.ranked_rows) {
    const int64_t end = ranked.first + ranked.count;
    for (int64_t first = ranked.first; first < end; first += most_rows) {
      ABSL_RETURN_IF_ERROR(first > 0 ? wanted() : absl::OkStatus());
      GemmCall ranged = product;
      ranged.n = std::min(most_rows, end - first);
      if (product.bias) ranged.bias = product.bias->Rows(first, ranged.n);
      ABSL_ASSIGN_OR_RETURN(const Quantized range, SliceRows(matrix, first, ranged.n));
      ABSL_ASSIGN_OR_RETURN(const Tensor scores, Multiply(range, ranged, gemm));
      ranking.Offer(scores, first, call.mask);
    }
  }
  return std::move(ranking).Finish(call.params.out_dtype);
}

}  // namespace

absl::StatusOr<ChainResult> RunHostChain(std::span<const HostMatrix* const> weights,
                                         const ChainCall& call, HostGemm gemm,
                                         absl::FunctionRef<absl::Status()> wanted) {
  const ChainParams& params = call.params;
  if (params.routes > 0) return RunHostRoutes(weights, call, gemm, wanted);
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
        ABSL_ASSIGN_OR_RETURN(const ChainResult best,
                              TopK(weight.matrix, bound, call, gemm, wanted));
        return ChainResult{best.y.Reshaped(call.y_shape), best.indices->Reshaped(call.y_shape)};
      }
      ABSL_ASSIGN_OR_RETURN(ys.emplace_back(), Multiply(weight.matrix, bound, gemm));
    }
    ABSL_ASSIGN_OR_RETURN(input, Join(layer, ys));
  }
  return ChainResult{input.Reshaped(call.y_shape)};
}

}  // namespace quantd
