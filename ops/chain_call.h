// The step from a Gemm request with several weights, an activation or top-k to work that any device
// can do.
//
// A chain is a list of layers. A layer multiplies its input by one or more weights, each exactly as
// a Gemm would, and puts the results, rounded to out_dtype, side by side. Its activation is then
// computed in float32 and rounded to that type again. A gated one takes the first half of the
// columns as the gate and the second as the up projection, and so yields half as many.
//
// With top-k, the last layer has one weight and no activation. Its y is computed in float32. In its
// place come the k best elements of each row, in the order of ops/rank_key.h, and their
// indices. Only then are they rounded to out_dtype. Only rows of the weight that the mask allows
// take part. Where those are fewer than k, the rest get the index -1 and the value -infinity.
//
// With routes, each layer has one weight, and all have the same number of experts. Each row of x
// passes through the layers once for each of its routes, and meets that route's expert. Its y is
// the sum of what they yield, each times its route's weight, in float32 and in the order of the
// routes. The id -1 adds nothing. No scale of activations is computed over several rows.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "ops/gemm_call.h"
#include "ops/nonlinearity.h"

namespace quantd {

inline constexpr int kMaxTopK = 1024;
inline constexpr int kMaxLayers = 128;
inline constexpr int kMaxLayerWeights = 16;
inline constexpr int kMaxRoutes = 64;  // Of a row.

// A request as the caller spelled it. The matrices must outlive the ChainCall, but
// their elements are never read.
struct LayerOptions {
  absl::InlinedVector<const Quantized*, 1> matrices;
  GemmOptions options;  // Its bias spans the rows of all the matrices.
  Nonlinearity nonlinearity = Nonlinearity::kNone;
};

// What a request says of the rows of x; quantd.v1.GemmRequest and MoeRequest document the fields.
struct RowOptions {
  std::optional<Tensor> expert_ids;
  std::optional<Tensor> expert_weights;  // With them, both end in an extent of routes.
  std::optional<Tensor> mask;
  // Only the types and shapes of the three are checked, and the call gets none of them.
  bool are_elsewhere = false;
};

struct ProductParams : GemmParams {
  bool has_bias = false;  // Whether the call brings one, in the place of the weight's.

  bool operator==(const ProductParams&) const = default;
};

struct ChainLayer {
  absl::InlinedVector<ProductParams, 1> products;  // At least one.
  Nonlinearity nonlinearity = Nonlinearity::kNone;
  int64_t columns = 0;  // Of what it yields.

  DType dtype() const { return products.front().out_dtype; }
  // False if it yields the y of its one product.
  bool joins() const { return products.size() > 1 || nonlinearity != Nonlinearity::kNone; }
  bool operator==(const ChainLayer&) const = default;
};

// Which rows of x a mask has bits for.
enum class MaskKind : uint8_t { kNone, kForAll, kForEach };

// Rows of a weight. `first` is a multiple of 256, and so is `count` unless they reach to the end.
struct RowRange {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  bool operator==(const RowRange&) const = default;
};

// All that the work of a call depends on, but for its weights, the elements of its tensors and the
// number of its rows. A GPU's launches are made from this alone. So equal ones may share a graph,
// and the rows of equal ones may share a batch.
struct ChainParams {
  absl::InlinedVector<ChainLayer, 1> layers;  // At least one.
  int top_k = 0;
  DType out_dtype = DType::kFloat16;
  MaskKind mask = MaskKind::kNone;
  // With top-k: the rows of the weight that are multiplied by, in rising order, and at least one.
  // The mask allows no other.
  absl::InlinedVector<RowRange, 1> ranked_rows;
  int routes = 0;              // Of each row of x; 0 without experts.
  bool weighs_routes = false;  // If not, each has the weight 1.

  // Whether top-k takes the place of that layer's y.
  bool Ranks(const ChainLayer& layer) const { return top_k > 0 && &layer == &layers.back(); }
  // False if a scale is computed over all rows.
  bool RowsAreIndependent() const;
  // How often each row of x passes through the layers.
  int Passes() const { return routes > 0 ? routes : 1; }
  // The multiply-adds for one row of x.
  double RowWork() const;
  bool operator==(const ChainParams&) const = default;
};

struct ChainProduct {
  const Quantized* matrix = nullptr;
  std::optional<Tensor> bias;  // float32 [n], or [experts, n]
};

// A checked request. Options belong in `params`, which is what calls are compared by.
struct ChainCall {
  ChainParams params;
  Tensor x;                                       // [m, k]
  absl::InlinedVector<ChainProduct, 1> products;  // Of all layers, in their order.
  Shape y_shape;                                  // With top-k, it ends in k.
  std::optional<Tensor> expert_ids;               // int32 [m, routes], from -1.
  std::optional<Tensor> expert_weights;           // float32 [m, routes]
  // uint8 [1 or m, ceil(n / 8)]. Bit i % 8 of byte i / 8, from the lowest, allows row i. It is the
  // caller's memory, so no bit is to be trusted to stay, and the spare ones mean nothing.
  std::optional<Tensor> mask;

  int64_t m() const { return x.dim(0); }
};

// Whether the rows of two calls can run as those of one.
bool DifferInRowsAlone(const ChainCall& a, const ChainCall& b);

// The chain of that one GEMM.
ChainCall ChainOf(const GemmCall& call, const Quantized* matrix = nullptr);

struct ChainResult {
  Tensor y;
  std::optional<Tensor> indices;  // With top-k: int64, in the shape of y.
};

// `top_k` is 0 for none. The call has copies of the routes of `rows`.
absl::StatusOr<ChainCall> MakeChainCall(std::span<const LayerOptions> layers, const Tensor& x,
                                        int64_t top_k = 0, const RowOptions& rows = {});

// As WidenBias, but [experts, n] unless `experts` is 0.
absl::StatusOr<Tensor> WidenBias(const Tensor& bias, int64_t experts, int64_t n);

// Refuses a `top_k` that is out of range.
absl::Status CheckTopK(int64_t top_k);

// How many rows of the weight top-k multiplies by at a time, so that their scores take 256 MiB at
// the most (or 1 KiB for each row of x, if that is more). Unless it is all rows, a multiple of 256.
int64_t TopKRangeRows(int64_t m, int64_t n);
inline constexpr int64_t kRangeMultiple = 256;  // Of those rows, unless they are all.

}  // namespace quantd
