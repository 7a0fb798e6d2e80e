#include "tests/kernels/network.h"

#include <algorithm>
#include <cmath>

namespace quantd::testing {

ChainResult BestOf(const Tensor& y, int k, const Allows& allows) {
  const int64_t n = y.dim(1);
  Tensor indices = Ok(Tensor::Zeros(DType::kInt64, {y.dim(0), k}));
  std::vector<std::pair<double, int64_t>> order;
  for (int64_t row = 0; row < y.dim(0); ++row) {
    order.clear();
    for (int64_t i = 0; i < n; ++i) {
      if (allows && !allows(row, i)) continue;
      const float value = y.FloatAt(row * n + i);
      order.emplace_back(std::isnan(value) ? -HUGE_VAL : -std::min<double>(value, 1e300), i);
    }
    const int64_t found = std::min<int64_t>(k, std::ssize(order));
    std::ranges::nth_element(order, order.begin() + found);
    std::sort(order.begin(), order.begin() + found);
    for (int i = 0; i < k; ++i) {
      indices.mutable_data<int64_t>()[row * k + i] = i < found ? order[i].second : -1;
    }
  }
  const auto value = [&](int64_t row, int64_t i) {
    const int64_t index = indices.data<int64_t>()[row * k + i];
    return index < 0 ? -INFINITY : y.FloatAt(row * n + index);
  };
  return {Filled(y.dtype(), y.dim(0), k, value), indices};
}

Tensor MaskOf(int64_t queries, int64_t n, const Allows& allows) {
  Tensor mask = Ok(Tensor::Zeros(DType::kUInt8, {queries, CeilDiv(n, 8)}));
  for (int64_t query = 0; query < queries; ++query) {
    uint8_t* bits = mask.mutable_data<uint8_t>() + query * mask.dim(1);
    for (int64_t i = 0; i < 8 * mask.dim(1); ++i) {
      if (i >= n || allows(query, i)) bits[i / 8] |= 1 << i % 8;
    }
  }
  return mask;
}

void ExpectSame(const ChainResult& actual, const ChainResult& expected) {
  EXPECT_TRUE(SameTensor(actual.y, expected.y));
  EXPECT_TRUE(SameTensor(actual.indices.value_or(Tensor()), expected.indices.value_or(Tensor())));
}

Tensor IdsOf(int64_t tokens, int64_t routes,
             const std::function<int64_t(int64_t token, int64_t route)>& id) {
  Tensor ids = Ok(Tensor::Zeros(DType::kInt32, {tokens, routes}));
  for (int64_t i = 0; i < ids.size(); ++i) {
    ids.mutable_data<int32_t>()[i] = static_cast<int32_t>(id(i / routes, i % routes));
  }
  return ids;
}

}  // namespace quantd::testing
