// Experts on every device: one product against the reference, and whole layers against plain chains
// of single experts on the CPU.

#include "ops/routes.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "formats/experts.h"
#include "formats/stack.h"
#include "formats/status.h"
#include "tests/kernels/network.h"
#include "tests/support/devices.h"

namespace quantd::testing {
namespace {

using enum Nonlinearity;
using enum DType;

constexpr int64_t kExperts = 10;
const MatrixKind kExpertKind = {{Preset::kW4a16, 32}};

std::vector<MatrixKind> DenseKinds() {
  std::vector<MatrixKind> kinds = EveryMatrixKind();
  std::erase_if(kinds,
                [](const MatrixKind& kind) { return kind.scheme.sparsity != Sparsity::kDense; });
  return kinds;
}

Quantized ExpertsOf(const MatrixKind& kind, int64_t n, int64_t k, int64_t experts = kExperts) {
  return Ok(reference::RandomExperts(kind, experts, n, k, n + k));
}

// Half of the routes go to expert 7, some to none, and none to expert 2. Some tokens repeat an id.
Tensor SkewedIds(int64_t tokens, int64_t routes, int64_t salt = 0) {
  return IdsOf(tokens, routes, [=](int64_t token, int64_t route) {
    const int64_t mixed = ((token + salt) * 2654435761 + route * 40503 + 9) / 8 % 22;
    return mixed > kExperts || mixed == 3 ? 7 : mixed - 1;
  });
}

RowOptions RoutesOf(const Tensor& ids) {
  const auto weight = [](int64_t token, int64_t route) {
    return 0.2F + 0.1F * static_cast<float>((3 * token + 5 * route) % 7);
  };
  return {ids, Filled(kFloat32, ids.dim(0), ids.dim(1), weight)};
}

struct MoeShape {
  int64_t hidden = 256;
  int64_t inner = 128;
  int64_t n = 136;
  int64_t experts = kExperts;
};

// A layer of experts on a device.
class MoeLayer {
 public:
  MoeLayer(Device& device, const MatrixKind& kind, Nonlinearity activation, const MoeShape& shape,
           bool has_biases, std::optional<DType> out_dtype = std::nullopt)
      : activation_(activation),
        out_dtype_(out_dtype),
        up_(ExpertsOf(kind, (IsGated(activation) ? 2 : 1) * shape.inner, shape.hidden,
                      shape.experts)),
        down_(ExpertsOf(kind, shape.n, shape.inner, shape.experts)),
        network_(device) {
    if (has_biases) {
      up_bias_ = Gaussian(kFloat32, {shape.experts, up_.n}, 4);
      down_bias_ = Gaussian(kFloat32, {shape.experts, down_.n}, 4);
    }
    network_.Layer(activation).Weight(up_, up_bias_);
    network_.Layer(kNone, {.out_dtype = out_dtype}).Weight(down_, down_bias_);
  }

  Tensor Tokens(DType dtype, int64_t count) const { return Gaussian(dtype, {count, up_.k}, 0.25F); }
  Tensor Run(const Tensor& x, const RowOptions& routes) { return network_.Run(x, 0, routes).y; }

  // A wrong route, weight or scale is off by about as much as the result is large. Roundings that
  // fall the other way are far less, but grow with the steps of quantized activations.
  ::testing::AssertionResult IsRight(const Tensor& x, const RowOptions& routes) {
    const Tensor y = Run(x, routes);
    if (y.dtype() != out_dtype_.value_or(x.dtype()) || y.shape() != Shape{x.dim(0), down_.n}) {
      return ::testing::AssertionFailure() << "y is " << y.Describe();
    }
    std::vector<double> sums(y.size());
    std::vector<double> norms(x.dim(0));
    for (int64_t expert = 0; expert < up_.experts; ++expert)
      AddExpert(expert, x, routes, sums, norms);
    const ActivationType type = ActivationTypeOf(up_.scheme.preset);
    const bool is_coarse = x.dtype() == kBFloat16 || y.dtype() == kBFloat16;
    const double most = type == ActivationType::kNvfp4   ? 0.15
                        : type != ActivationType::kFloat ? 0.06
                        : is_coarse                      ? 0.015
                                                         : 0.002;
    for (int64_t token = 0; token < x.dim(0); ++token) {
      double squares = 0;
      for (int64_t i = token * down_.n; i < (token + 1) * down_.n; ++i) {
        squares += (y.FloatAt(i) - sums[i]) * (y.FloatAt(i) - sums[i]);
      }
      if (std::sqrt(squares) <= most * norms[token]) continue;
      return ::testing::AssertionFailure()
             << network_.kernel() << ", x " << x.Describe() << ", I = " << down_.k << ": token "
             << token << " is off by " << std::sqrt(squares) << " of " << norms[token];
    }
    return ::testing::AssertionSuccess();
  }

 private:
  void AddExpert(int64_t expert, const Tensor& x, const RowOptions& routes,
                 std::vector<double>& sums, std::vector<double>& norms) const {
    const int64_t top = routes.expert_ids->dim(1);
    std::vector<int64_t> own;
    std::vector<Tensor> rows;
    for (int64_t route = 0; route < routes.expert_ids->size(); ++route) {
      if (ExpertIdAt(*routes.expert_ids, route) != expert) continue;
      own.push_back(route);
      rows.push_back(x.Rows(route / top, 1));
    }
    if (own.empty()) return;
    GemmOptions options;
    if (up_.scheme.preset == Preset::kNvfp4) options.input_scaling = InputScaling::kPerToken;
    const auto bias = [expert](const std::optional<Tensor>& all) {
      return all ? std::optional(EntryOf(*all, expert)) : std::nullopt;
    };
    Network plain(*TestDevice("cpu"));
    plain.Layer(activation_, options).Weight(ExpertOf(up_, expert), bias(up_bias_));
    options.out_dtype = out_dtype_;
    plain.Layer(kNone, options).Weight(ExpertOf(down_, expert), bias(down_bias_));
    const Tensor y = plain.Run(Ok(Concatenate(rows))).y;
    for (int64_t row = 0; const int64_t route : own) {
      double squares = 0;
      for (int64_t i = 0; i < down_.n; ++i) {
        const double value = routes.expert_weights->FloatAt(route) * y.FloatAt(row * down_.n + i);
        sums[route / top * down_.n + i] += value;
        squares += value * value;
      }
      norms[route / top] += std::sqrt(squares);
      ++row;
    }
  }

  Nonlinearity activation_;
  std::optional<DType> out_dtype_;
  Quantized up_;
  Quantized down_;
  std::optional<Tensor> up_bias_;
  std::optional<Tensor> down_bias_;
  Network network_;
};

class RoutesTest : public DeviceTest {
 protected:
  static std::vector<int64_t> TokenCounts() {
    if (GetParam() == "reference") return {3};
    return {1, 3, 33, 300, 1500};
  }

  static absl::Status CheckProduct(Network& network, const Quantized& w, const Tensor& x,
                                   const Tensor& ids, const std::optional<Tensor>& kept_bias) {
    const RowOptions rows{ids.Reshaped({ids.size()})};
    const Tensor y = network.Run(x, 0, rows).y;
    ChainCall call = Ok(network.Plan(x, 0, rows));
    if (kept_bias) call.products.front().bias = kept_bias;
    return Prefixed(
        absl::StrCat(network.kernel(), ", x ", x.Describe(), ": "),
        reference::CheckRoutedGemm(
            w, call, y, {GetParam() == "reference" ? 4 : 32, Fp8SumInputs(network.kernel())}));
  }
};
QUANTD_TEST_ON_DEVICES(RoutesTest, TestDeviceNames());

TEST_P(RoutesTest, EachRowMeetsItsOwnExpertInEveryKindOfMatrix) {
  for (const MatrixKind& kind : DenseKinds()) {
    SCOPED_TRACE(Describe(kind));
    const Quantized w = ExpertsOf(kind, 136, 288);
    const Tensor bias = Gaussian(kFloat32, {kExperts, w.n});
    Network network(device());
    network.Layer().Weight(w, bias);
    for (const int64_t m : TokenCounts()) {
      const Tensor x = Gaussian(kind.float_type, {m, w.k});
      EXPECT_EQ(CheckProduct(network, w, x, SkewedIds(m, 1), bias), absl::OkStatus());
    }
  }
}

TEST_P(RoutesTest, EveryTypeOfXGoesWithEveryKindAndWithTheBiasAndScaleOfTheCall) {
  for (const MatrixKind& kind : DenseKinds()) {
    SCOPED_TRACE(Describe(kind));
    const Quantized w = ExpertsOf(kind, 70, 288);
    Network network(device());
    const Tensor bias = Gaussian(kBFloat16, {kExperts, w.n});
    network.Layer(kNone, {.bias = bias, .out_dtype = kFloat32, .out_scale = 3}).Weight(w);
    for (const DType type : {kFloat16, kBFloat16, kFloat32}) {
      for (const int64_t m : {5, GetParam() == "reference" ? 1 : 90}) {
        EXPECT_EQ(CheckProduct(network, w, Gaussian(type, {m, w.k}), SkewedIds(m, 1), {}),
                  absl::OkStatus());
      }
    }
  }
}

TEST_P(RoutesTest, ALongKAndEveryScalingOfActivationsAreRight) {
  using enum InputScaling;
  const std::pair<Scheme, GemmOptions> cases[] = {
      {{Preset::kW4a16, 128}, {}},
      {{Preset::kFp8, kFp8BlockSize}, {}},
      {{Preset::kFp8, kPerChannel}, {.input_scale = 0.01}},
      {{Preset::kW4a8, 128}, {.input_scaling = kCompressedTensors}},
      {{Preset::kW8a8}, {.input_scaling = kTorchao}},
      {{Preset::kNvfp4, kNvfp4GroupSize}, {.input_scale = 0.002}}};
  for (const auto& [scheme, options] : cases) {
    SCOPED_TRACE(Describe(scheme));
    const Quantized w = ExpertsOf({scheme}, 72, 4224);
    Network network(device());
    network.Layer(kNone, options).Weight(w);
    for (const int64_t m : {2, 40}) {
      EXPECT_EQ(CheckProduct(network, w, Gaussian(kFloat16, {m, w.k}), SkewedIds(m, 1), {}),
                absl::OkStatus());
    }
  }
}

TEST_P(RoutesTest, ALayerIsTheWeightedSumOfItsExpertsInEveryKindOfMatrix) {
  for (const MatrixKind& kind : DenseKinds()) {
    SCOPED_TRACE(Describe(kind));
    for (const int64_t inner : {128, 160}) {
      MoeLayer layer(device(), kind, kGatedSilu, {.inner = inner}, /*has_biases=*/inner == 160);
      for (const int64_t m : TokenCounts()) {
        EXPECT_TRUE(layer.IsRight(layer.Tokens(kind.float_type, m),
                                  RoutesOf(SkewedIds(m, m < 1000 ? 3 : 1))));
      }
    }
  }
}

TEST_P(RoutesTest, EveryActivationIsRightInEveryType) {
  for (const Nonlinearity activation : {kRelu, kGelu, kSilu, kGatedSilu, kGatedGelu, kGatedGeluTanh,
                                        kSquaredRelu, kClampedSwiglu}) {
    SCOPED_TRACE(static_cast<int>(activation));
    for (const auto& [scheme, shape] : {std::pair(kExpertKind.scheme, MoeShape{64, 64, 40}),
                                        {kExpertKind.scheme, {64, 36, 40}},
                                        {{Preset::kMxfp4afp8, kMxfp4GroupSize}, {64, 96, 40}}}) {
      MoeLayer layer(device(), {scheme}, activation, shape, /*has_biases=*/true);
      for (const DType type : {kFloat16, kBFloat16, kFloat32}) {
        for (const int64_t m : {2, 70}) {
          EXPECT_TRUE(layer.IsRight(layer.Tokens(type, m), RoutesOf(SkewedIds(m, 2))));
        }
      }
    }
  }
  MoeLayer widening(device(), kExpertKind, kGatedSilu, {}, /*has_biases=*/false, kFloat32);
  EXPECT_TRUE(widening.IsRight(widening.Tokens(kFloat16, 9), RoutesOf(SkewedIds(9, 2))));
}

TEST_P(RoutesTest, RoutesMayAllGoToOneExpertOrToNoneOrBeVeryMany) {
  for (const int64_t experts : {1, 600}) {
    MoeLayer layer(device(), kExpertKind, kGatedSilu, {64, 32, 24, experts}, /*has_biases=*/true);
    for (const int64_t m : {0, 1, 70}) {
      const Tensor x = layer.Tokens(kFloat16, m);
      for (const int64_t id : {experts - 1, int64_t{-1}}) {
        EXPECT_TRUE(layer.IsRight(x, RoutesOf(IdsOf(m, 4, [id](int64_t, int64_t) { return id; }))));
      }
      const auto spread = [=](int64_t token, int64_t route) {
        return (token * 131 + route * 7) % experts;
      };
      EXPECT_TRUE(layer.IsRight(x, RoutesOf(IdsOf(m, kMaxRoutes, spread))));
    }
  }
}

TEST_P(RoutesTest, AmongFewTokensTheBitsOfOneDependNeitherOnOthersNorOnTheirRoutes) {
  if (GetParam() == "reference") GTEST_SKIP() << "too slow, and its schedule is the CPU's";
  constexpr int64_t kTop = 4;
  for (const MatrixKind& kind : DenseKinds()) {
    SCOPED_TRACE(Describe(kind));
    MoeLayer layer(device(), kind, kGatedSilu, {1024, 64, 72, 8}, /*has_biases=*/false);
    const Tensor x = layer.Tokens(kind.float_type, kMostInvariantTokens);
    const auto run = [&](int64_t tokens, int64_t others_experts) {
      const auto id = [=](int64_t token, int64_t route) {
        return token == 0 ? route : (token + route) % others_experts;
      };
      return layer.Run(x.Rows(0, tokens), RoutesOf(IdsOf(tokens, kTop, id)));
    };
    const Tensor alone = run(1, 1);
    EXPECT_TRUE(SameTensor(run(7, 8).Rows(0, 1), alone));
    EXPECT_TRUE(SameTensor(run(kMostInvariantTokens, 1).Rows(0, 1), alone));
    const Tensor all = run(kMostInvariantTokens, 8);
    EXPECT_TRUE(SameTensor(all.Rows(0, 1), alone));
    EXPECT_TRUE(SameTensor(all.Rows(0, 19), run(19, 8)));
  }
}

TEST_P(RoutesTest, ATokenThatIsNoNumberSpoilsOnlyItsOwnRow) {
  for (const Scheme& scheme : {kExpertKind.scheme,
                               {Preset::kW4a8, 128},
                               {Preset::kFp8, 128},
                               {Preset::kNvfp4, kNvfp4GroupSize}}) {
    SCOPED_TRACE(Describe(scheme));
    MoeLayer layer(device(), {scheme}, kGatedSilu, {}, /*has_biases=*/false);
    const auto id = [](int64_t token, int64_t route) { return token == 4 ? -1 : route; };
    const RowOptions routes = RoutesOf(IdsOf(6, 2, id));
    const Tensor x = layer.Tokens(kFloat16, 6);
    Tensor spoilt = Ok(x.Clone());
    for (const int64_t token : {1, 4}) {
      StoreFloat(kFloat16, spoilt.mutable_data(), token * x.dim(1) + 5, QuietNan());
    }
    const Tensor clean = layer.Run(x, routes);
    const auto expected = [&](int64_t token, int64_t i) {
      return token == 1 ? QuietNan() : clean.FloatAt(token * clean.dim(1) + i);
    };
    EXPECT_TRUE(SameTensor(layer.Run(spoilt, routes), Filled(kFloat16, 6, clean.dim(1), expected)));
  }
}

TEST_P(RoutesTest, ACallThatIsRepeatedFollowsItsNewRoutes) {
  MoeLayer layer(device(), kExpertKind, kGatedSilu, {}, /*has_biases=*/false);
  const Tensor x = layer.Tokens(kFloat16, 2);
  for (int64_t round = 0; round < 8; ++round) {
    RowOptions routes = RoutesOf(SkewedIds(2, 3, 2 * round));
    routes.expert_weights = Gaussian(kBFloat16, {2, 3}, static_cast<float>(1 + round));
    EXPECT_TRUE(layer.IsRight(x, routes));
  }
}

TEST(NonlinearityTest, EachHasTheValuesOfItsDefinition) {
  EXPECT_NEAR(Apply(kGatedGelu, 1, 3), 3 * 0.8413447, 1e-6);
  EXPECT_NEAR(Apply(kGatedGeluTanh, 1, 3), 3 * 0.8411920, 1e-6);
  EXPECT_EQ(Apply(kSquaredRelu, 3, 0), 9);
  EXPECT_EQ(Apply(kSquaredRelu, -3, 0), 0);
  EXPECT_NEAR(Apply(kClampedSwiglu, 1, 2), 3 / (1 + std::exp(-1.702)), 1e-6);
  EXPECT_NEAR(Apply(kClampedSwiglu, 9, -9), -6 * 7 / (1 + std::exp(-1.702 * 7)), 1e-5);
}

TEST(RoutesPlanTest, WhatDoesNotFitTogetherIsRefusedByName) {
  const Quantized up = ExpertsOf(kExpertKind, 64, 64);
  const Quantized down = ExpertsOf(kExpertKind, 8, 32);
  const Quantized fewer = ExpertsOf(kExpertKind, 8, 32, 3);
  const Quantized plain = MatrixOf(kExpertKind, 64, 64);
  const Quantized bytes = ExpertsOf({{Preset::kW8a8}}, 8, 64);
  const auto plan = [](const std::vector<LayerOptions>& layers, const RowOptions& rows,
                       int top_k = 0) {
    return MakeChainCall(layers, Gaussian(kFloat16, {2, 64}), top_k, rows).status();
  };
  const RowOptions one{SkewedIds(2, 1).Reshaped({2})};
  EXPECT_TRUE(Refused(plan({{{&up}}}, {}), {"expert_ids is not set", "[10, 64, 64]"}));
  EXPECT_TRUE(Refused(plan({{{&plain}}}, one), {"expert_ids is set", "[64, 64]"}));
  EXPECT_TRUE(Refused(plan({{{&up}}}, one, 3), {"top_k is 3", "expert_ids"}));
  EXPECT_TRUE(Refused(plan({{{&up, &up}}}, one), {"weights has 2"}));
  EXPECT_TRUE(Refused(plan({{{&up}}}, {SkewedIds(2, 1)}), {"expert_ids is int32 [2, 1]", "[2]"}));
  EXPECT_TRUE(Refused(plan({{{&up}, {.bias = Gaussian(kFloat32, {64})}}}, one), {"[10, 64]"}));
  EXPECT_TRUE(Refused(plan({{{&bytes}, {.input_scaling = InputScaling::kPerTensor}}}, one),
                      {"per_tensor", "per_token"}));

  const LayerOptions gated{{&up}, {}, kGatedSilu};
  const RowOptions routes = RoutesOf(SkewedIds(2, 3));
  EXPECT_EQ(plan({gated, {{&down}}}, routes), absl::OkStatus());
  EXPECT_TRUE(Refused(plan({gated, {{&fewer}}}, routes), {"down: ", "3 experts", "10"}));
  EXPECT_TRUE(Refused(plan({{{&up}, {}, kRelu}, {{&down}}}, routes), {"up is", "one row"}));
  EXPECT_TRUE(Refused(plan({gated, {{&down}}}, RoutesOf(SkewedIds(2, 65))), {"1 to 64 routes"}));
  EXPECT_TRUE(Refused(plan({gated, {{&down}}}, {routes.expert_ids, Gaussian(kFloat32, {2, 2})}),
                      {"expert_weights is float32 [2, 2]", "[2, 3]"}));
  for (const int64_t id : {int64_t{-2}, kExperts, int64_t{1} << 32}) {
    Tensor ids = Ok(Tensor::Zeros(kInt64, {2, 3}));
    ids.mutable_data<int64_t>()[4] = id;
    EXPECT_TRUE(Refused(plan({gated, {{&down}}}, {ids, routes.expert_weights}),
                        {absl::StrCat("expert_ids[1, 1] is ", id), "0 to 9"}));
  }
}

}  // namespace
}  // namespace quantd::testing
