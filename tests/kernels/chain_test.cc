// Chains and top-k of every device, against its own Gemm and the definitions of the activations.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "formats/stack.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/network.h"
#include "tests/support/devices.h"

namespace quantd::testing {
namespace {

using enum Nonlinearity;
using enum DType;

const MatrixKind kInt4Groups = {{Preset::kW4a16, 128}};

Tensor Columns(const Tensor& y, int64_t first, int64_t count) {
  return Filled(y.dtype(), y.dim(0), count, [&](int64_t row, int64_t column) {
    return y.FloatAt(row * y.dim(1) + first + column);
  });
}

class ChainTest : public DeviceTest {};
QUANTD_TEST_ON_DEVICES(ChainTest, TestDeviceNames());

TEST_P(ChainTest, ActivationsFollowTheirDefinitions) {
  const auto exact = [](Nonlinearity nonlinearity, double y, double up) {
    if (nonlinearity == kRelu) return std::max(y, 0.0);
    if (nonlinearity == kGelu) return y * std::erfc(-y / std::numbers::sqrt2) / 2;
    return y / (1 + std::exp(-y)) * (nonlinearity == kGatedSilu ? up : 1);
  };
  const Quantized w = MatrixOf(kInt4Groups, 74, 200);
  const Tensor x = Gaussian(kFloat16, {5, w.k});
  const GemmOptions options{.bias = Gaussian(kFloat32, {w.n}), .out_dtype = kFloat32};
  const Tensor y = Resident(device(), w).Times(x, options);
  for (const Nonlinearity nonlinearity : {kRelu, kGelu, kSilu, kGatedSilu}) {
    const Tensor out = Network(device()).Layer(nonlinearity, options).Weight(w).Run(x).y;
    const int64_t columns = nonlinearity == kGatedSilu ? w.n / 2 : w.n;
    ASSERT_EQ(out.shape(), (Shape{5, columns}));
    for (int64_t i = 0; i < out.size(); ++i) {
      const int64_t at = i / columns * w.n + i % columns;
      const double gate = y.FloatAt(at);
      const double wanted = exact(nonlinearity, gate, y.FloatAt(at + w.n - columns));
      // erfc is good to 4 units of the last place, and magnifies its argument's roundings by y^2.
      ASSERT_NEAR(out.FloatAt(i), wanted,
                  (12 + 2 * gate * gate) * 0x1p-24 * std::fabs(wanted) + 1e-30);
    }
  }
}

TEST_P(ChainTest, LayersGiveTheBitsOfOneCallEach) {
  for (const MatrixKind& kind : EveryMatrixKind()) {
    SCOPED_TRACE(Describe(kind));
    const Quantized first = MatrixOf(kind, 128, 96);
    const Quantized second = MatrixOf(kind, 40, 128);
    const Tensor own_bias = Gaussian(kFloat32, {first.n});
    const GemmOptions options{.bias = Gaussian(kFloat32, {second.n}), .out_scale = 0.5};
    const Tensor x = Gaussian(kind.float_type, {3, first.k});
    const Tensor y = Resident(device(), first, own_bias).Times(x);
    const Tensor hidden = Filled(y.dtype(), 3, first.n, [&](int64_t row, int64_t column) {
      return std::max(0.0F, y.FloatAt(row * first.n + column));
    });
    Network network(device());
    network.Layer(kRelu).Weight(first, own_bias).Layer(kNone, options).Weight(second);
    EXPECT_TRUE(SameTensor(network.Run(x).y, Resident(device(), second).Times(hidden, options)));
  }
}

TEST_P(ChainTest, ReluIsTheSameForAnyNumberOfRowsAndKeepsNaN) {
  const Quantized w = MatrixOf(kInt4Groups, 200, 256);
  for (const int64_t m : {2, 40, 300}) {
    const Tensor noise = Gaussian(kFloat16, {m, w.k});
    const Tensor x = Filled(kFloat16, m, w.k, [&](int64_t row, int64_t column) {
      return row == 1 && column == 7 ? NAN : noise.FloatAt(row * w.k + column);
    });
    const Tensor y = Resident(device(), w).Times(x);
    const Tensor out = Network(device()).Layer(kRelu).Weight(w).Run(x).y;
    for (int64_t i = 0; i < out.size(); ++i) {
      ASSERT_TRUE(i / w.n == 1 ? std::isnan(out.FloatAt(i))
                               : out.FloatAt(i) == std::max(0.0F, y.FloatAt(i)))
          << "M = " << m << ", element " << i;
    }
  }
}

TEST_P(ChainTest, SeveralWeightsLieSideBySideUnderOneBias) {
  const std::vector<Quantized> parts = {MatrixOf(kInt4Groups, 67, 256),
                                        MatrixOf({{Preset::kW8a8}}, 9, 256),
                                        MatrixOf(kInt4Groups, 300, 256)};
  const Tensor bias = Gaussian(kFloat32, {376});
  const Tensor x = Gaussian(kFloat16, {4, 256});
  Network network(device());
  network.Layer(kNone, {.bias = bias});
  for (const Quantized& part : parts) network.Weight(part);
  const Tensor y = network.Run(x).y;
  int64_t first = 0;
  for (const Quantized& part : parts) {
    EXPECT_TRUE(SameTensor(Columns(y, first, part.n),
                           Resident(device(), part).Times(x, {.bias = bias.Rows(first, part.n)})));
    first += part.n;
  }
}

TEST_P(ChainTest, GateAndUpGiveTheSameAsTwoWeightsAndAsOne) {
  // Integer sums do not depend on how a kernel cuts the rows up.
  const Quantized both = MatrixOf({{Preset::kW8a8}}, 140, 128);
  const Tensor x = Gaussian(kBFloat16, {2, 3, 128});
  Network apart(device());
  apart.Layer(kGatedSilu).Weight(Ok(SliceRows(both, 0, 70))).Weight(Ok(SliceRows(both, 70, 70)));
  const Tensor y = apart.Run(x).y;
  EXPECT_EQ(y.shape(), (Shape{2, 3, 70}));
  EXPECT_TRUE(SameTensor(y, Network(device()).Layer(kGatedSilu).Weight(both).Run(x).y));
}

// A GPU replays a graph from the fourth call on.
TEST_P(ChainTest, RepeatedCallsFollowTheirInputsAndTheirWeights) {
  for (int64_t seed = 0; seed < 3; ++seed) {  // New weights may get the old ones' addresses.
    const Quantized w = Ok(reference::RandomMatrix(kInt4Groups, 128, 128, seed));
    Network network(device());
    network.Layer(kSilu).Weight(w).Layer().Weight(w);
    Resident plain(device(), w);
    const Tensor xs = Gaussian(kFloat16, {16, 128});
    const ChainResult all = network.Run(xs, /*top_k=*/5);
    for (int64_t i = 0; i < 8; ++i) {
      const Tensor x = xs.Rows(2 * i, 2);
      ExpectSame(network.Run(x, 5),
                 {all.y.Rows(2 * i, 2), all.indices.value_or(xs).Rows(2 * i, 2)});
      const Tensor bias = xs.Rows(i, 1).Reshaped({128});
      EXPECT_TRUE(plain.IsRight(x, {.bias = bias, .out_scale = i < 6 ? 1 : 2}));
    }
  }
}

TEST_P(ChainTest, NoRowsGiveAnEmptyResult) {
  Network network(device());
  network.Layer(kGelu)
      .Weight(MatrixOf(kInt4Groups, 128, 64))
      .Layer()
      .Weight(MatrixOf(kInt4Groups, 30, 128));
  const ChainResult result = network.Run(Gaussian(kFloat16, {0, 64}), /*top_k=*/7);
  EXPECT_EQ(result.y.Describe(), "float16 [0, 7]");
  EXPECT_EQ(result.indices.value_or(Tensor()).Describe(), "int64 [0, 7]");
}

TEST_P(ChainTest, TopKIsTheStartOfAStableSortOfTheFloat32Sums) {
  for (const int64_t n : {1, 300, 5003, 9000}) {
    const Quantized w = MatrixOf(kInt4Groups, n, 32);
    Tensor x = Gaussian(kFloat16, {4, w.k});
    std::fill_n(x.mutable_data<uint16_t>(), w.k, 0);            // All of a row tie.
    StoreFloat(kFloat16, x.mutable_data(), w.k, QuietNan());    // All are NaN.
    StoreFloat(kFloat16, x.mutable_data(), 2 * w.k, INFINITY);  // NaN, and both infinities.
    // Rounded to bfloat16 many of these sums would tie, and as float16 the large ones overflow.
    const Tensor y = Resident(device(), w).Times(x, {.out_dtype = kFloat32, .out_scale = 1e5});
    for (const DType dtype : {kBFloat16, kFloat16, kFloat32}) {
      Network network(device());
      network.Layer(kNone, {.out_dtype = dtype, .out_scale = 1e5}).Weight(w);
      for (const int k : {1, 10, 300, kMaxTopK}) {
        SCOPED_TRACE(absl::StrCat(k, " of ", y.Describe()));
        const ChainResult best = BestOf(y, k);
        ExpectSame(network.Run(x, k), {Ok(best.y.Cast(dtype)), best.indices});
      }
    }
  }
}

class LargeChainTest : public DeviceTest {};
QUANTD_TEST_ON_DEVICES(LargeChainTest, (std::vector<std::string>{"cpu", "gpu", "gpu_as_sm80",
                                                                 "gpu_without_pools"}));

TEST_P(LargeChainTest, TopKOverSeveralRangesOfRowsMissesNone) {
  constexpr int64_t kRows = (2 << 20) + 4096;
  for (const Scheme& scheme :
       {Scheme{Preset::kW4a8}, {Preset::kW8a8, kPerChannel, true, Sparsity::kBlock, 16}}) {
    const Quantized w = MatrixOf({scheme}, kRows, 16);
    // The bias favours the rows on both sides of the CPU's border and the GPU's, and the last ones.
    const auto favour = [](int64_t, int64_t n) {
      const auto is_near = [n](int64_t border) { return std::abs(n - border) < 3; };
      return is_near(2 << 20) || is_near(4096) || is_near(kRows) ? 1000 : 0;
    };
    const Tensor bias = Filled(kFloat32, 1, kRows, favour).Reshaped({kRows});
    const Tensor x = Gaussian(kFloat16, {1, w.k});
    Network network(device());
    network.Layer(kNone, {.out_dtype = kFloat32}).Weight(w, bias);
    ASSERT_LT(TopKRangeRows(1, kRows), kRows);
    const ChainResult best =
        BestOf(Resident(device(), w, bias).Times(x, {.out_dtype = kFloat32}), kMaxTopK);
    ExpectSame(network.Run(x, kMaxTopK), best);
    EXPECT_TRUE(SameTensor(network.Run(x, 20).y, Columns(best.y, 0, 20)));
  }
}

TEST_P(LargeChainTest, ChainStopsBetweenLayersOnceItsCallerHasGone) {
  const bool on_gpu = GetParam() != "cpu";
  const Quantized w = MatrixOf(kInt4Groups, on_gpu ? 8192 : 128, on_gpu ? 8192 : 128);
  Network network(device());
  for (int i = 0; i < 40; ++i) network.Layer(kRelu, {.out_scale = 0.1}).Weight(w);
  const Tensor x = Gaussian(kFloat16, {512, w.k});
  const ChainResult before = network.Run(x);
  int asked = 0;
  const auto gives_up = [&] {
    return ++asked < 2 ? absl::OkStatus() : absl::CancelledError("gone");
  };
  EXPECT_TRUE(Fails(network.TryRun(x, 0, gives_up).status(), absl::StatusCode::kCancelled));
  EXPECT_EQ(asked, 2);
  ExpectSame(network.Run(x), before);
}

TEST(ChainPlanTest, CallsThatDifferInAnyOptionAreNotAlike) {
  const Quantized w = MatrixOf({{Preset::kW8a8}}, 8, 64);
  const Quantized twin = MatrixOf({{Preset::kW8a8}}, 8, 64);
  const auto plan = [](const LayerOptions& layer, DType type = kFloat16, int64_t m = 1,
                       int top_k = 0) {
    return Ok(MakeChainCall({&layer, 1}, Gaussian(type, {m, 64}), top_k));
  };
  const std::vector<ChainCall> calls = {plan({{&w}}),
                                        plan({{&w}}, kBFloat16),
                                        plan({{&w}}, kFloat16, 1, 3),
                                        plan({{&w}, {.out_dtype = kFloat32}}, kFloat16, 1, 3),
                                        plan({{&w}, {}, kRelu}),
                                        plan({{&w, &w}}),
                                        plan({{&w}, {.bias = Gaussian(kFloat32, {8})}}),
                                        plan({{&w}, {.out_dtype = kFloat32}}),
                                        plan({{&w}, {.input_scale = 1}}),
                                        plan({{&w}, {.input_scale = 2}}),
                                        plan({{&w}, {.input_scaling = InputScaling::kTorchao}}),
                                        plan({{&w}, {.out_scale = 2}})};
  for (const ChainCall& a : calls) {
    for (const ChainCall& b : calls) {
      EXPECT_EQ(a.params == b.params, &a == &b);
      EXPECT_EQ(DifferInRowsAlone(a, b), &a == &b);
    }
  }
  EXPECT_TRUE(DifferInRowsAlone(calls[0], plan({{&w}}, kFloat16, 9)));
  EXPECT_FALSE(DifferInRowsAlone(calls[0], plan({{&twin}})));
  EXPECT_FALSE(DifferInRowsAlone(calls[6], plan({{&w}, {.bias = Gaussian(kFloat32, {8}, 2)}})));
  const ChainCall over_all_rows = plan({{&w}, {.input_scaling = InputScaling::kPerTensor}});
  EXPECT_FALSE(DifferInRowsAlone(over_all_rows, over_all_rows));
}

TEST(ChainPlanTest, TopKTakesBoundedMemoryWhateverTheSizeOfY) {
  const Quantized w = {.scheme = kInt4Groups.scheme, .n = kMaxRows, .k = 256};
  const std::vector<LayerOptions> layers = {{{&w}}};
  const ChainCall call = Ok(MakeChainCall(layers, Tensor::Placeholder(kFloat32, {4096, w.k}), 10));
  for (const std::string& name : FastDeviceNames()) {
    if (const Device* device = TestDevice(name)) {
      // A GPU also sets 64 MiB aside for the partial sums of stream-K, and 32 for ranking.
      EXPECT_LT(device->ChainBytes(call), (name == "cpu" ? 300 : 396) << 20) << name;
    }
  }
}

TEST(ChainPlanTest, WhatDoesNotFitTogetherIsRefusedByName) {
  const Quantized odd = MatrixOf(kInt4Groups, 65, 128);
  const Quantized square = MatrixOf(kInt4Groups, 128, 128);
  const auto plan = [](const std::vector<LayerOptions>& layers, int top_k = 0) {
    return MakeChainCall(layers, Gaussian(kFloat16, {1, 128}), top_k).status();
  };
  EXPECT_TRUE(Refused(plan({}), {"layers has 0", "1 to 128"}));
  EXPECT_TRUE(Refused(plan({{{&square}}, {}}), {"layers[1]", "weights has 0"}));
  EXPECT_TRUE(Refused(plan({{decltype(LayerOptions::matrices)(17, &square)}}),
                      {"weights has 17", "1 to 16"}));
  EXPECT_TRUE(Refused(plan({{{&odd}}, {{&square}}}), {"layers[1]", "[1, 65]", "128"}));
  EXPECT_TRUE(Refused(plan({{{&odd}, {}, kGatedSilu}}), {"gated", "65 rows"}));
  EXPECT_TRUE(
      Refused(plan({{{&odd, &square}, {.bias = Gaussian(kFloat32, {65})}}}), {"bias", "193"}));
  EXPECT_TRUE(Refused(plan({{{&odd}}}, 1025), {"top_k is 1025", "1 to 1024"}));
  EXPECT_TRUE(Refused(plan({{{&odd}}}, -1), {"top_k is -1"}));
  EXPECT_TRUE(Refused(plan({{{&odd}, {}, kRelu}}, 1), {"top_k", "an activation"}));
}

}  // namespace
}  // namespace quantd::testing
