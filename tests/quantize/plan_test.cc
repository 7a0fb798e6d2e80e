// The defaults of a request, and what is refused.

#include <cfloat>
#include <cmath>

#include "tests/quantize/fixture.h"

namespace quantd::testing {
namespace {

using enum DType;
using enum Sparsity;
using ::testing::ElementsAre;

absl::Status PlanOf(const QuantizeOptions& options,
                    const Tensor& source = ConstantMatrix(kFloat16, 64, 64, 1)) {
  return MakeQuantizeCall({source}, options).status();
}

Quantized OnReference(const Tensor& source, const QuantizeOptions& options) {
  return QuantizeOn(*TestDevice("reference"), source, options).matrix;
}

TEST(PlanQuantizeTest, EveryPresetDefaultsToOurOwnRule) {
  for (const PresetInfo& info : Presets()) EXPECT_EQ(RulesOf(info.preset).at(0), "quantd");
  EXPECT_THAT(RulesOf(Preset::kNvfp4),
              ElementsAre("quantd", "modelopt", "trtllm", "compressed_tensors"));
}

TEST(PlanQuantizeTest, RuleSettlesSymmetryAndScaleType) {
  const Tensor source = GaussianMatrix(kBFloat16, 2, 64);
  EXPECT_FALSE(OnReference(source, {{"w4a16"}, "autoawq"}).scheme.symmetric);
  EXPECT_TRUE(OnReference(source, {{"w4a16"}, "compressed_tensors"}).scheme.symmetric);
  EXPECT_EQ(OnReference(source, {{"w4a16"}}).float_type(), kBFloat16);
  EXPECT_EQ(OnReference(source, {{"w4a16"}, "autogptq"}).float_type(), kFloat16);
}

TEST(PlanQuantizeTest, NanAndInfinityAreRefusedWithTheirPosition) {
  for (const DType dtype : {kFloat16, kBFloat16, kFloat32}) {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      const Tensor source = MatrixOf(dtype, 8, 128, [&](int64_t n, int64_t k) {
        return (n == 5 && k == 77) || n == 7 ? bad : 1;
      });
      EXPECT_TRUE(
          Refused(MakeQuantizeCall({GaussianMatrix(dtype, 1, 8), source}, {{"w8a8"}}).status(),
                  {"sources[1][5, 77]", "finite"}));
    }
  }
}

TEST(PlanQuantizeTest, SourcesMustBeFloatMatricesThatFitTheScheme) {
  EXPECT_TRUE(Refused(MakeQuantizeCall({}, {{"w4a16"}}).status(), {"sources is empty"}));
  EXPECT_TRUE(Refused(PlanOf({{"w4a16"}}, ConstantMatrix(kInt8, 2, 2, 1)), {"sources[0]", "int8"}));
  EXPECT_TRUE(Refused(PlanOf({{"w4a16"}}, RowOf({}, 8).Reshaped({8})), {"sources[0]", "[8]"}));
  EXPECT_TRUE(Refused(PlanOf({{"w4a16"}}, RowOf({}, 0)), {"sources[0].shape", "[1, 0]"}));
  EXPECT_TRUE(Refused(PlanOf({{"nvfp4"}}, RowOf({}, 24)), {"sources[0].shape", "24", "16"}));
}

TEST(PlanQuantizeTest, CombinationsThatARuleDoesNotDefineAreRefused) {
  EXPECT_TRUE(Refused(PlanOf({{"w4a8"}, "autoawq"}), {"rule", "\"autoawq\"", "quantd, qqq"}));
  EXPECT_TRUE(Refused(PlanOf({{"w4a16"}, "", "awq"}), {"method", "\"awq\"", "rtn, mse or gptq"}));
  EXPECT_TRUE(Refused(PlanOf({{"w4a16"}, "marlin", "mse"}), {"method is mse", "marlin"}));
  EXPECT_TRUE(Refused(PlanOf({{"w4a16", 0, true}, "autoawq"}), {"scheme.symmetric", "autoawq"}));
  EXPECT_TRUE(Refused(PlanOf({{"w4afp8", 0, false}, "fastdeploy"}), {"symmetric", "fastdeploy"}));
  EXPECT_TRUE(Refused(PlanOf({{"w4a16", 0, {}, kTwoOfFour}, "autoawq"}), {"sparsity", "autoawq"}));
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w4a16"}, .rule = "autoawq", .scale_dtype = kBFloat16}),
                      {"scale_dtype is bfloat16", "use float16"}));
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w16a16"}, .scale_dtype = kFloat32}), {"scale_dtype"}));
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w4a16"}, .scale_dtype = kInt8}), {"scale_dtype"}));
}

TEST(PlanQuantizeTest, OptionsOutOfRangeOrOutOfPlaceAreRefused) {
  for (const float scale : {0.0F, -1.0F, 1e-40F, NAN, INFINITY}) {
    EXPECT_TRUE(Refused(PlanOf({.scheme = {"nvfp4"}, .tensor_scale = scale}), {"tensor_scale"}));
  }
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w4a16"}, .tensor_scale = 1}), {"tensor_scale", "w4a16"}));
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w4afp8"}, .tensor_scale = 0.002F}),
                      {"tensor_scale", "at least 0.00223"}));
  for (const double share : {-0.1, 1.1, double{NAN}}) {
    EXPECT_TRUE(Refused(PlanOf({.scheme = {"w8a8", 0, {}, kBlock}, .prune_share = share}),
                        {"prune_share", "0 to 1"}));
  }
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w8a8"}, .prune_share = 0.5}), {"prune_share", "block"}));
}

TEST(PlanQuantizeTest, OptionsOfGptqAreRefusedWithoutItOrOutOfPlace) {
  const Tensor identity = MatrixOf(kFloat32, 64, 64, std::equal_to<>());
  EXPECT_TRUE(Refused(PlanOf({{"w4a16"}, "", "gptq"}), {"hessian is missing", "mse"}));
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w4a16"}, .hessian = identity}), {"hessian", "gptq"}));
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w4a16"}, .act_order = true}), {"act_order", "gptq"}));
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w4a16"}, .damping = 0.1}), {"damping", "gptq"}));
  QuantizeOptions options{.scheme = {"nvfp4"}, .method = "gptq", .hessian = identity};
  EXPECT_TRUE(Refused(MakeQuantizeCall({RowOf({}, 64), RowOf({}, 32)}, options).status(),
                      {"sources[1]", "K = 64"}));
  options.act_order = true;
  EXPECT_TRUE(Refused(PlanOf(options), {"act_order", "nvfp4"}));
  options.scheme = {"w4a16", 32};
  options.g_idx = Int32s(std::vector<int32_t>(64));
  EXPECT_TRUE(Refused(PlanOf(options), {"act_order", "g_idx"}));
  for (const double damping : {-0.1, 1.1, double{NAN}}) {
    options.damping = damping;
    EXPECT_TRUE(Refused(PlanOf(options), {"damping is"}));
  }
}

TEST(PlanQuantizeTest, WhatCannotBeAHessianIsRefusedWithThePosition) {
  const auto plan = [](const Tensor& hessian) {
    return PlanOf({.scheme = {"w4a16"}, .method = "gptq", .hessian = hessian});
  };
  const auto with = [](int64_t row, int64_t column, float value) {
    return MatrixOf(kFloat32, 64, 64,
                    [=](int64_t i, int64_t j) { return i == row && j == column ? value : i == j; });
  };
  EXPECT_TRUE(Refused(plan(RowOf({}, 64)), {"hessian is float32 [1, 64]", "[64, 64]"}));
  EXPECT_TRUE(Refused(plan(with(5, 7, INFINITY)), {"hessian[5, 7] is inf", "finite"}));
  EXPECT_TRUE(Refused(plan(with(9, 9, -1)), {"hessian[9, 9] is -1"}));
  EXPECT_TRUE(Refused(plan(with(3, 50, 0.5)), {"hessian[3, 50] is 0.5", "symmetric"}));
  EXPECT_EQ(plan(with(3, 50, 1e-4)), absl::OkStatus());
}

TEST(PlanQuantizeTest, LargestInputBecomesTheInputScaleThatReachesIt) {
  const auto scale_of = [](const char* scheme, float largest) {
    return OnReference(RowOf({1}, 16), {.scheme = {scheme}, .input_absmax = largest}).input_scale;
  };
  EXPECT_EQ(scale_of("w8a8", 254), TensorScale{2});
  EXPECT_EQ(scale_of("fp8", 896), TensorScale{2});
  EXPECT_EQ(scale_of("nvfp4", 5376), TensorScale{2});
  EXPECT_EQ(scale_of("nvfp4", 0), TensorScale{1});
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"fp8"}, .input_absmax = NAN}), {"input_absmax is nan"}));
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w4a16"}, .input_absmax = 1}), {"input_absmax", "w4a16"}));
}

TEST(PlanQuantizeTest, GIdxMustNameAGroupForEachInput) {
  std::vector<int32_t> g_idx(64);
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w8a8"}, .g_idx = Int32s(g_idx)}), {"g_idx", "w8a8"}));
  EXPECT_TRUE(Refused(PlanOf({.scheme = {"w4a16"}, .g_idx = Int32s({0})}), {"g_idx", "[64]"}));
  for (const int32_t group : {-1, 2}) {
    g_idx[9] = group;
    EXPECT_TRUE(
        Refused(PlanOf({.scheme = {"w4a16", 32}, .g_idx = Int32s(g_idx)}), {"g_idx[9]", "0 to 1"}));
  }
}

TEST(PlanQuantizeTest, WeightsOutsideTheRangeThatTheyDecodeToAreRefused) {
  for (const char* scheme : {"w16a16", "w4a8"}) {
    EXPECT_TRUE(
        Refused(PlanOf({{scheme}}, RowOf({1, -7e4}, 4)), {"sources[0][0, 1]", "overflows"}));
    EXPECT_TRUE(Refused(PlanOf({{scheme}}, RowOf({1e-8}, 4)), {"sources[0]", "underflows"}));
  }
  EXPECT_TRUE(
      Refused(PlanOf({{"nvfp4"}, "trtllm"}, RowOf({1e-37}, 16)), {"tensor scale", "trtllm"}));
}

TEST_P(QuantizeTest, OverflowUnderAForeignRuleIsRefusedAndTheNextCallSucceeds) {
  const Tensor source = MatrixOf(kFloat32, 3, 256, [](int64_t n, int64_t k) {
    return n < 2 ? 1 : (k % 2 == 0 ? FLT_MAX : -FLT_MAX);
  });
  for (const QuantizeOptions& options : std::vector<QuantizeOptions>{
           {{"w4a16"}, "autoawq"},
           {{"w4a16"}, "autogptq"},
           {{"w4a16"}, "marlin"},
           {{"w4a16", 0, false}, "compressed_tensors"},
           {{"w4a8", 128}, "qqq"},
           {{"w4a8", -1}, "qqq"},
           {{"w4afp8"}, "fastdeploy"},
       }) {
    EXPECT_TRUE(Refused(TryQuantize(device(), {source}, options).status(),
                        {"sources[0]", "row 2", options.rule, "overflows"}));
    EXPECT_EQ(QuantizeOn(device(), RowOf({}, 8), options).loss.max_abs_error, 0);
  }
}

TEST(PlanDequantizeTest, DefaultIsTheTypeThatTheSchemeComputesIn) {
  const auto default_of = [](const char* scheme) {
    return Ok(ChooseDequantizedType(OnReference(GaussianMatrix(kBFloat16, 1, 32), {{scheme}}), {}));
  };
  EXPECT_EQ(default_of("w4a16"), kBFloat16);
  EXPECT_EQ(default_of("w16a16"), kBFloat16);
  EXPECT_EQ(default_of("w4a8"), kFloat16);
  EXPECT_EQ(default_of("nvfp4"), kFloat32);
  EXPECT_EQ(default_of("mxfp4"), kBFloat16);
}

TEST(PlanDequantizeTest, TypeIsRefusedExactlyIfAWeightOverflowsIt) {
  const auto with_weight = [](const char* scheme, float weight) {
    const auto value = [&](int64_t n, int64_t) { return n == 1 ? weight : 1; };
    return OnReference(MatrixOf(kBFloat16, 2, 16, value), {{scheme}});
  };
  for (const char* scheme : {"w4a16", "w4afp8", "nvfp4", "w8a8", "w16a16", "w8a16", "fp8"}) {
    EXPECT_TRUE(Refused(ChooseDequantizedType(with_weight(scheme, -7e4), kFloat16).status(),
                        {"dtype is float16", "[1, 0]", "float32"}));
    // Here some codes that are not in use would overflow.
    EXPECT_EQ(Ok(ChooseDequantizedType(with_weight(scheme, 6e4), kFloat16)), kFloat16);
    EXPECT_TRUE(Refused(ChooseDequantizedType(with_weight(scheme, 1), kE4m3).status(), {"dtype"}));
  }
}

}  // namespace
}  // namespace quantd::testing
