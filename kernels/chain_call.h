// The step from a Gemm request with several weights, an activation or top-k to work that any device
// can do.
//
// A chain is a list of layers. A layer multiplies its input by one or more weights, each exactly as
// a Gemm would, and puts the results, rounded to out_dtype, side by side. Its activation is then
// computed in float32 and rounded to that type again. A gated one takes the first half of the
// columns as the gate and the second as the up projection, and so yields half as many.
//
// With top-k, the last layer has one weight and no activation. In place of its y come the k best
// elements of each row, in the order of kernels/rank_key.h, and their indices.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/activation.h"
#include "kernels/gemm_call.h"

namespace quantd {

inline constexpr int kMaxTopK = 1024;
inline constexpr int kMaxLayers = 128;
inline constexpr int kMaxLayerWeights = 16;

// A request as the caller spelled it. The matrices must outlive the ChainCall, but
// their elements are never read.
struct LayerOptions {
  std::vector<const Quantized*> matrices;
  GemmOptions options;  // Its bias spans the rows of all the matrices.
  Activation activation = Activation::kNone;
};

struct ChainProduct {
  const Quantized* matrix = nullptr;
  GemmCall call;  // After the first layer, its x has a type and a shape but no elements.
};

struct ChainLayer {
  std::vector<ChainProduct> products;
  Activation activation = Activation::kNone;
  int64_t columns = 0;  // Of what it yields.

  DType dtype() const { return products.front().call.out_dtype; }
  // False if it yields the y of its one product.
  bool joins() const { return products.size() > 1 || activation != Activation::kNone; }
};

// A checked request.
struct ChainCall {
  std::vector<ChainLayer> layers;  // At least one, each with at least one product.
  int top_k = 0;
  Shape y_shape;  // With top-k, it ends in k.

  const Tensor& x() const { return layers.front().products.front().call.x; }
  int64_t m() const { return x().dim(0); }
  DType out_dtype() const { return layers.back().dtype(); }
  // Whether top-k takes the place of that layer's y.
  bool Ranks(const ChainLayer& layer) const { return top_k > 0 && &layer == &layers.back(); }
};

struct ChainResult {
  Tensor y;
  std::optional<Tensor> indices;  // With top-k: int64, in the shape of y.
};

// `top_k` is 0 for none.
absl::StatusOr<ChainCall> PlanChain(std::span<const LayerOptions> layers, const Tensor& x,
                                    int64_t top_k = 0);

// How many rows of the weight top-k multiplies by at a time, so that their scores take 256 MiB at
// the most (or 1 KiB for each row of x, if that is more). Unless it is all rows, a multiple of 256.
int64_t TopKRangeRows(const GemmCall& call);

}  // namespace quantd
