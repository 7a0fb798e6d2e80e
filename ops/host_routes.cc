#include "ops/host_routes.h"

#include <cstring>
#include <utility>

#include "formats/experts.h"
#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd {
namespace {

// What one expert yields for its routes, which count through all rows of x.
absl::StatusOr<Tensor> RunExpert(std::span<const HostMatrix* const> weights, const ChainCall& call,
                                 int64_t expert, std::span<const int64_t> routes, HostGemm gemm) {
  ChainCall own{.params = {.layers = call.params.layers, .out_dtype = call.params.out_dtype},
                .y_shape = {std::ssize(routes), call.y_shape.back()}};
  ABSL_ASSIGN_OR_RETURN(own.x, Tensor::Zeros(call.x.dtype(), {std::ssize(routes), call.x.dim(1)}));
  const int64_t row_bytes = call.x.size_bytes() / call.m();
  for (auto* to = own.x.mutable_data<std::byte>(); const int64_t route : routes) {
    std::memcpy(to, call.x.data<std::byte>() + route / call.params.routes * row_bytes, row_bytes);
    to += row_bytes;
  }
  std::vector<HostMatrix> matrices(weights.size());
  std::vector<const HostMatrix*> pointers;
  for (size_t i = 0; i < weights.size(); ++i) {
    matrices[i].matrix = ExpertOf(weights[i]->matrix, expert);
    const std::optional<Tensor>& given = call.products[i].bias;
    if (const std::optional<Tensor>& bias = given ? given : weights[i]->bias) {
      matrices[i].bias = EntryOf(*bias, expert);
    }
    float& alpha = own.params.layers[i].products.front().alpha;
    alpha = matrices[i].matrix.tensor_scale.value_or(TensorScale{}).Apply(alpha);
    own.products.emplace_back();
    pointers.push_back(&matrices[i]);
  }
  ABSL_ASSIGN_OR_RETURN(ChainResult result, RunHostChain(pointers, own, gemm, absl::OkStatus));
  return std::move(result.y);
}

// `yields` has the row of each route, or null.
absl::StatusOr<Tensor> SumRoutes(const ChainCall& call, std::span<const std::byte* const> yields) {
  const DType dtype = call.params.out_dtype;
  const int64_t routes = call.params.routes;
  const int64_t n = call.y_shape.back();
  ABSL_ASSIGN_OR_RETURN(Tensor y, Tensor::Zeros(dtype, call.y_shape));
  ParallelFor(call.m(), routes * n, [&](int64_t begin, int64_t end) {
    std::vector<float> sums;
    for (int64_t token = begin; token < end; ++token) {
      sums.assign(n, 0);
      for (int64_t route = token * routes; route < (token + 1) * routes; ++route) {
        if (yields[route] == nullptr) continue;
        const float weight = call.expert_weights ? call.expert_weights->data<float>()[route] : 1;
        for (int64_t i = 0; i < n; ++i) sums[i] += weight * LoadFloat(dtype, yields[route], i);
      }
      for (int64_t i = 0; i < n; ++i) StoreFloat(dtype, y.mutable_data(), token * n + i, sums[i]);
    }
  });
  return y;
}

}  // namespace

absl::StatusOr<ChainResult> RunHostRoutes(std::span<const HostMatrix* const> weights,
                                          const ChainCall& call, HostGemm gemm,
                                          absl::FunctionRef<absl::Status()> wanted) {
  const std::span ids(call.expert_ids->data<int32_t>(), call.expert_ids->size());
  std::vector<std::vector<int64_t>> routes_of(weights.front()->matrix.experts);
  for (int64_t route = 0; route < std::ssize(ids); ++route) {
    if (ids[route] >= 0) routes_of[ids[route]].push_back(route);
  }
  std::vector<Tensor> outputs;
  std::vector<const std::byte*> yields(ids.size());
  const int64_t row_bytes = call.y_shape.back() * SizeOf(call.params.out_dtype);
  for (int64_t expert = 0; expert < std::ssize(routes_of); ++expert) {
    const std::vector<int64_t>& routes = routes_of[expert];
    if (routes.empty()) continue;
    ABSL_RETURN_IF_ERROR(outputs.empty() ? absl::OkStatus() : wanted());
    ABSL_ASSIGN_OR_RETURN(outputs.emplace_back(), RunExpert(weights, call, expert, routes, gemm));
    for (int64_t i = 0; i < std::ssize(routes); ++i) {
      yields[routes[i]] = outputs.back().data<std::byte>() + i * row_bytes;
    }
  }
  ABSL_ASSIGN_OR_RETURN(Tensor y, SumRoutes(call, yields));
  return ChainResult{std::move(y)};
}

}  // namespace quantd
