// What the tests of chains, routes and top-k share.

#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "tests/kernels/fixture.h"

namespace quantd::testing {

// Matrices on a device, and the layers that are made of them.
class Network {
 public:
  explicit Network(Device& device) : device_(device) {}

  // Starts a layer.
  Network& Layer(Nonlinearity nonlinearity = Nonlinearity::kNone, const GemmOptions& options = {}) {
    layers_.push_back({.options = options, .nonlinearity = nonlinearity});
    return *this;
  }

  Network& Weight(const Quantized& matrix, const std::optional<Tensor>& bias = std::nullopt) {
    Trace trace;
    layers_.back().matrices.push_back(&matrices_.emplace_back(matrix));
    weights_.push_back(owned_.emplace_back(Ok(device_.Load(matrix, bias, trace))).get());
    return *this;
  }

  absl::StatusOr<ChainCall> Plan(const Tensor& x, int top_k = 0,
                                 const RowOptions& rows = {}) const {
    return MakeChainCall(layers_, x, top_k, rows);
  }

  absl::StatusOr<ChainResult> TryRun(const Tensor& x, int top_k, CheckWanted wanted) {
    return device_.Chain(weights_, Ok(Plan(x, top_k)), wanted, trace_);
  }
  ChainResult Run(const Tensor& x, int top_k = 0, const RowOptions& rows = {}) {
    return Ok(device_.Chain(weights_, Ok(Plan(x, top_k, rows)), absl::OkStatus, trace_));
  }

  // Of the latest call.
  const std::string& kernel() const { return trace_.kernel; }

 private:
  Device& device_;
  Trace trace_;
  std::deque<Quantized> matrices_;
  std::vector<std::unique_ptr<ResidentWeight>> owned_;
  std::vector<const ResidentWeight*> weights_;
  std::vector<LayerOptions> layers_;
};

using Allows = std::function<bool(int64_t query, int64_t row)>;

// The k best of each row that are allowed, by a stable sort, and then -1 and -infinity.
ChainResult BestOf(const Tensor& y, int k, const Allows& allows = nullptr);
// uint8 [queries, ceil(n / 8)], with its spare bits set.
Tensor MaskOf(int64_t queries, int64_t n, const Allows& allows);

void ExpectSame(const ChainResult& actual, const ChainResult& expected);

// int32 [tokens, routes]
Tensor IdsOf(int64_t tokens, int64_t routes,
             const std::function<int64_t(int64_t token, int64_t route)>& id);

}  // namespace quantd::testing
