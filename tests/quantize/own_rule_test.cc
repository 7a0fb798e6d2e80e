// What our own rule promises, and what sparsity and the loss figures mean.

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "tests/quantize/fixture.h"

namespace quantd::testing {
namespace {

using enum DType;
using enum Sparsity;

constexpr DType kWideFloats[] = {kFloat16, kBFloat16, kFloat32};

double RelativeError(const Tensor& actual, const Tensor& expected) {
  double error = 0;
  double norm = 0;
  for (int64_t i = 0; i < expected.size(); ++i) {
    error += std::pow(double{actual.FloatAt(i)} - expected.FloatAt(i), 2);
    norm += std::pow(expected.FloatAt(i), 2);
  }
  return std::sqrt(error / norm);
}

std::string Label(const SchemeSpec& scheme) {
  return absl::StrCat(scheme.name, " g", scheme.group_size,
                      scheme.symmetric == false ? " asym" : "");
}

TEST_P(QuantizeTest, NoWeightIsMoreThanHalfAStepFromItsLevel) {
  const Tensor noise = GaussianMatrix(kFloat32, 25, 96);
  // Two-sided, positive, negative, lopsided, and so small that float16 steps are subnormal.
  const Tensor source = MatrixOf(kFloat32, 25, 96, [&](int64_t n, int64_t k) {
    const float x = noise.FloatAt(n * 96 + k);
    return std::array{x, 10 + x, -10 + x, 1.5F + x, 3e-7F * x}[n % 5];
  });
  for (const SchemeSpec& scheme : {SchemeSpec{"w4a16", 32},
                                   {"w4a16", 32, false},
                                   {"w8a8"},
                                   {"w8a16", 32},
                                   {"w8a16", 32, false}}) {
    for (const DType scale_type : kWideFloats) {
      SCOPED_TRACE(Label(scheme) + Name(scale_type));
      const Quantized matrix =
          QuantizeOn(device(), source, {.scheme = scheme, .scale_dtype = scale_type}).matrix;
      const QuantizedView w = matrix.View();
      for (int64_t i = 0; i < source.size(); ++i) {
        const GroupParams params = ParamsOf(w, i / w.k, GroupOf(w, i % w.k));
        const uint32_t code = CodeAt(w, i / w.k, i % w.k);
        const double level = scheme.name == "w8a8" ? static_cast<int8_t>(code) : code - params.zero;
        // The rule's own divisions are in float32, on quotients of at most 255.5.
        ASSERT_NEAR(source.FloatAt(i) / double{params.scale}, level, 0.5 + 0x1p-15) << i;
        ASSERT_GT(params.scale, 0);
      }
    }
  }
}

TEST_P(QuantizeTest, ConstantIntegerGroupsAreExact) {
  for (const SchemeSpec& scheme :
       {SchemeSpec{"w4a16", 32}, {"w4a16", -1, false}, {"w8a8"}, {"w8a16"}, {"w4a8", -1}}) {
    for (const DType dtype : kWideFloats) {
      if (scheme.name == "w4a8" && dtype != kFloat16) continue;  // It decodes to float16.
      const Tensor source = MatrixOf(dtype, 5, 64, [](int64_t n, int64_t) {
        return std::array{1.0F, -0.3F, 0.01F, 65504.0F, -65504.0F}[n];
      });
      const QuantizeResult result = QuantizeOn(device(), source, {scheme});
      EXPECT_TRUE(SameTensor(DequantizeOn(device(), result.matrix, dtype), source))
          << Label(scheme);
    }
  }
}

TEST_P(QuantizeTest, OnesTimesOnesGivesK) {
  for (const SchemeSpec& scheme : DenseSchemes()) {
    const Quantized w = QuantizeOn(device(), ConstantMatrix(kFloat16, 64, 128, 1), {scheme}).matrix;
    const Tensor x = ConstantMatrix(kFloat32, 4, 128, 1);
    const double tolerance = scheme.name == "fp8" ? 128 * 0x1p-11 : 1e-4;  // Its float16 scale.
    EXPECT_NEAR(GemmOn(device(), w, Ok(MakeGemmCall(w, x, {}))).FloatAt(255), 128, tolerance)
        << Label(scheme);
  }
}

TEST_P(QuantizeTest, ZerosStayExactAloneAndAmongOtherWeights) {
  const Tensor noise = GaussianMatrix(kFloat32, 4, 256);
  // A zero row, a zero group, and single zeros in lopsided groups.
  const Tensor mixed = MatrixOf(kFloat16, 4, 256, [&](int64_t n, int64_t k) {
    return n == 0 || (n == 1 && k < 128) || k % 7 == 0 ? 0 : 1 + noise.FloatAt(n * 256 + k);
  });
  for (const SchemeSpec& scheme : DenseSchemes()) {
    for (const Tensor& source : {mixed, ConstantMatrix(kFloat16, 2, 256, 0)}) {
      const QuantizeResult result = QuantizeOn(device(), source, {scheme});
      const Tensor decoded = DequantizeOn(device(), result.matrix);
      for (int64_t i = 0; i < source.size(); ++i) {
        ASSERT_TRUE(source.FloatAt(i) != 0 || decoded.FloatAt(i) == 0) << Label(scheme) << " " << i;
      }
      EXPECT_LT(result.loss.relative_rms_error, 0.15) << Label(scheme);
    }
  }
}

TEST_P(QuantizeTest, OwnRuleIsNoWorseThanAnyOtherOnGaussianWeights) {
  for (const DType dtype : {kFloat16, kBFloat16}) {
    const Tensor source = GaussianMatrix(dtype, 128, 512, 0.02);
    for (SchemeSpec scheme : DenseSchemes()) {
      scheme.symmetric = scheme.symmetric.value_or(true);
      for (const std::string_view rule : RulesOf(Ok(ParsePreset(scheme.name)))) {
        const auto other = TryQuantize(device(), {source}, {scheme, std::string(rule)});
        if (Refused(other.status(), {"scheme.symmetric"})) continue;
        QuantizeOptions options{scheme};
        // 8-bit codes are so fine that the type which they decode to matters.
        if (scheme.name == "w8a16") options.scale_dtype = Ok(other)[0].matrix.float_type();
        const double own = QuantizeOn(device(), source, options).loss.relative_rms_error;
        // Rules that are equally good differ by about 1 / sqrt(128 * 512) in one sample.
        EXPECT_LE(own, 1.004 * Ok(other)[0].loss.relative_rms_error)
            << Label(scheme) << " " << rule;
      }
    }
  }
}

TEST_P(QuantizeTest, SymmetricInt4UsesAllSixteenCodes) {
  const Quantized matrix =
      QuantizeOn(device(), GaussianMatrix(kFloat16, 8, 256), {{"w4a16"}}).matrix;
  std::set<uint32_t> codes;
  for (int64_t i = 0; i < 8 * 256; ++i) codes.insert(CodeAt(matrix.View(), i / 256, i % 256));
  EXPECT_EQ(codes.size(), 16);
}

TEST_P(QuantizeTest, RelativeErrorOfAProductDoesNotDependOnTheWeightsMagnitude) {
  for (const SchemeSpec& scheme : DenseSchemes()) {
    const auto error_at = [&](float sigma) {
      const Tensor source = GaussianMatrix(kFloat32, 16, 256, sigma);
      const Quantized w = QuantizeOn(device(), source, {scheme}).matrix;
      const Tensor identity = MatrixOf(kFloat32, 256, 256, std::equal_to<>());
      const Tensor y = GemmOn(device(), w, Ok(MakeGemmCall(w, identity, {})));
      const auto transposed = [&](int64_t n, int64_t k) { return y.FloatAt(k * 16 + n); };
      return RelativeError(MatrixOf(kFloat32, 16, 256, transposed), source);
    };
    if (scheme.name == "w16a16") continue;  // Float16 is subnormal at the small end.
    const double usual = error_at(1);
    EXPECT_LT(usual, 0.13) << Label(scheme);
    const bool powers_of_two = scheme.name == "mxfp4";  // Its scales are nothing else.
    EXPECT_NEAR(error_at(powers_of_two ? 0x1p-12F : 2e-4F), usual, 1e-3 * usual) << Label(scheme);
    EXPECT_NEAR(error_at(powers_of_two ? 0x1p10F : 1e3F), usual, 1e-3 * usual) << Label(scheme);
  }
}

TEST_P(QuantizeTest, WeightsAtTheEndsOfFloat16DecodeToFiniteNumbersNearby) {
  const Tensor source = MatrixOf(kFloat16, 4, 256, [](int64_t n, int64_t k) {
    constexpr float kEnds[][2] = {{65504, 1}, {-65504, 62000}, {65504, -65504}, {-65504, -1}};
    return kEnds[n][k % 2];
  });
  for (const SchemeSpec& scheme : DenseSchemes()) {
    // Where the nearest level would overflow, the one before it is at most a step away.
    EXPECT_LE(QuantizeOn(device(), source, {scheme}).loss.max_abs_error, 65504 / 7.0)
        << Label(scheme);
  }
}

TEST_P(QuantizeTest, SubnormalFloat16WeightsAreExact) {
  const Tensor source =
      MatrixOf(kFloat16, 1, 64, [](int64_t, int64_t k) { return (k % 5 - 2) * 0x1p-24F; });
  for (const SchemeSpec& scheme : {SchemeSpec{"w4a16", 32}, {"w4a16", 32, false}, {"w8a8"}}) {
    EXPECT_EQ(QuantizeOn(device(), source, {scheme}).loss.max_abs_error, 0) << Label(scheme);
  }
}

TEST_P(QuantizeTest, BFloat16ScalesHoldWhatFloat16Cannot) {
  for (const float sigma : {1e-8F, 1e5F}) {
    const Tensor source = GaussianMatrix(kBFloat16, 8, 256, sigma);
    EXPECT_LT(QuantizeOn(device(), source, {{"w4a16"}}).loss.relative_rms_error, 0.12);
    EXPECT_TRUE(Refused(
        TryQuantize(device(), {source}, {.scheme = {"w4a16"}, .scale_dtype = kFloat16}).status(),
        {"sources[0]", "float16", "scale_dtype"}));
  }
}

TEST_P(QuantizeTest, W4a8GroupScalesKeepEveryCodeWithinInt8) {
  const Quantized matrix =
      QuantizeOn(device(), GaussianMatrix(kFloat16, 8, 512), {{"w4a8"}}).matrix;
  for (int64_t n = 0; n < 8; ++n) {
    float largest = 0;
    for (int64_t g = 0; g < 4; ++g) largest = std::max(largest, matrix.scales->FloatAt(4 * n + g));
    EXPECT_EQ(largest, 16);  // -8 * 16 is the least int8.
  }
}

TEST_P(QuantizeTest, Nvfp4BlockWithASubnormalScaleIsNotClipped) {
  const Tensor source =
      RowOf({8.4F / 512}, 16);  // The nearest scale, 1 / 512, reaches only 6 / 512.
  const Quantized matrix =
      QuantizeOn(device(), source, {.scheme = {"nvfp4"}, .tensor_scale = 1}).matrix;
  EXPECT_EQ(DequantizeOn(device(), matrix).FloatAt(0), 8.0F / 512);
}

TEST_P(QuantizeTest, SourcesShareTheTensorScaleOfTheLargest) {
  const std::vector sources = {ConstantMatrix(kFloat16, 2, 32, 0.5),
                               ConstantMatrix(kFloat32, 3, 16, 1),
                               ConstantMatrix(kBFloat16, 1, 32, 0.01)};
  for (const auto& [scheme, reach] : {std::pair{"nvfp4", 2688.0F}, {"w4afp8", 448.0F}}) {
    const std::vector<QuantizeResult> results = Ok(TryQuantize(device(), sources, {{scheme}}));
    ASSERT_EQ(results.size(), 3);
    for (size_t i = 0; i < 3; ++i) {
      EXPECT_EQ(results[i].matrix.tensor_scale, TensorScale{1 / reach});
      // Half the spacing of e4m3.
      EXPECT_LE(RelativeError(DequantizeOn(device(), results[i].matrix), sources[i]), 1.0 / 16);
    }
  }
}

TEST_P(QuantizeTest, Fp8ScalesCoverTheirBlockOrAllSources) {
  const Tensor blocks = MatrixOf(kFloat32, 130, 200, [](int64_t n, int64_t k) {
    return n % 128 == 1 && k % 128 == 5 ? std::ldexp(-448.0F, n / 128 * 2 + k / 128) : 1;
  });
  EXPECT_TRUE(SameTensor(*QuantizeOn(device(), blocks, {{"fp8", 128}}).matrix.scales,
                         RowOf({1, 2, 4, 8}, 4).Reshaped({2, 2})));
  for (const QuantizeResult& result :
       Ok(TryQuantize(device(), {RowOf({1}, 8), blocks}, {{"fp8", kPerTensor}}))) {
    EXPECT_TRUE(SameTensor(*result.matrix.scales, RowOf({8}, 1)));
  }
}

TEST_P(QuantizeTest, Fp8RowWithASubnormalScaleIsNotClipped) {
  // The nearest float16 scale, 2^-24, reaches only 448 times that.
  const Tensor source = ConstantMatrix(kFloat16, 1, 8, 640 * 0x1p-24F);
  EXPECT_EQ(QuantizeOn(device(), source, {{"fp8"}}).loss.max_abs_error, 0);
}

TEST_P(QuantizeTest, Mxfp4TakesTheLeastScaleThatDoesNotClipOrOverflow) {
  const Tensor source = MatrixOf(kFloat32, 5, 32, [](int64_t n, int64_t) {
    return std::array{7.0F, 7.01F, 0.0F, 1e-44F, 3.4e38F}[n];
  });
  const Tensor scales = *QuantizeOn(device(), source, {{"mxfp4"}}).matrix.scales;
  EXPECT_THAT(std::span(scales.data<uint8_t>(), 5), ::testing::ElementsAre(127, 128, 127, 0, 252));
}

TEST_P(QuantizeTest, ActOrderFitsEachGroupToItsOwnInputs) {
  std::vector<int32_t> g_idx(256);
  for (int k = 0; k < 256; ++k) g_idx[k] = k * 5 % 8;
  const Tensor source =
      MatrixOf(kFloat16, 2, 256, [&](int64_t, int64_t k) { return std::ldexp(3.0F, -g_idx[k]); });
  const Quantized matrix =
      QuantizeOn(device(), source, {.scheme = {"w4a16", 32}, .g_idx = Int32s(g_idx)}).matrix;
  EXPECT_TRUE(SameTensor(DequantizeOn(device(), matrix, kFloat16), source));
}

// What a GEMM multiplies by, as [n, k].
Tensor WeightsOfGemm(Device& device, const Quantized& w) {
  const Tensor identity =
      MatrixOf(kFloat32, w.k, w.k, [](int64_t i, int64_t j) { return i == j ? 1.0F : 0.0F; });
  const Tensor y = GemmOn(device, w, Ok(MakeGemmCall(w, identity, {.input_scale = 1})));
  return MatrixOf(kFloat32, w.n, w.k, [&](int64_t n, int64_t k) { return y.FloatAt(k * w.n + n); });
}

TEST_P(QuantizeTest, LossShowsWeightsThatAGemmRoundsAway) {
  const Tensor noise = GaussianMatrix(kFloat32, 64, 256, 0.01F);
  const Tensor source = MatrixOf(kFloat16, 64, 256, [&](int64_t n, int64_t k) {
    return n + k == 0 ? 1e4F : noise.FloatAt(n * 256 + k);
  });
  for (const SchemeSpec& scheme : {SchemeSpec{"w4afp8", 128, false}, {"w4afp8"}, {"w4a8", 128}}) {
    SCOPED_TRACE(Label(scheme));
    const QuantizeResult result = QuantizeOn(device(), source, {scheme});
    const double error = RelativeError(WeightsOfGemm(device(), result.matrix), source);
    EXPECT_NEAR(result.loss.relative_rms_error / error, 1, 1e-5);
    EXPECT_EQ(result.note.starts_with("63 of 64 rows"), scheme.name == "w4afp8") << result.note;
  }
  EXPECT_EQ(QuantizeOn(device(), noise, {{"w4afp8"}}).note, "");
}

TEST_P(QuantizeTest, LossIsMeasuredAgainstTheSourceBeforePruning) {
  const Tensor source = GaussianMatrix(kFloat32, 5, 288);
  std::vector<SchemeSpec> schemes = DenseSchemes();
  schemes.push_back({"w4a16", 32, {}, kTwoOfFour});
  for (const SchemeSpec& scheme : schemes) {
    SCOPED_TRACE(Label(scheme));
    const QuantizeResult result = QuantizeOn(device(), source, {scheme});
    const Tensor decoded = GemmRoundsWeights(result.matrix.scheme)
                               ? WeightsOfGemm(device(), result.matrix)
                               : DequantizeOn(device(), result.matrix);
    float largest = 0;
    for (int64_t i = 0; i < source.size(); ++i) {
      largest = std::max(largest, std::fabs(decoded.FloatAt(i) - source.FloatAt(i)));
    }
    EXPECT_EQ(result.loss.max_abs_error, largest);
    // Each of the two sums rounds a term at most 16 times in float32, and the root halves that.
    EXPECT_NEAR(result.loss.relative_rms_error / RelativeError(decoded, source), 1, 17 * 0x1p-24);
    EXPECT_EQ(result.loss.dropped_nonzeros, scheme.sparsity == kDense ? 0 : source.size() / 2);
  }
}

TEST_P(QuantizeTest, BlockSparsityDropsOnlyZeroBlocksUnlessAShareIsGiven) {
  const auto blocks_of = [](std::array<float, 6> values) {
    return MatrixOf(kFloat16, 32, 48,
                    [&](int64_t n, int64_t k) { return values[n / 16 * 3 + k / 16]; });
  };
  const Tensor source = blocks_of({2, 0, -1, 1e-6, -3, 1});
  const auto expect = [&](double share, int64_t stored, const Tensor& expected) {
    const QuantizeResult result = QuantizeOn(
        device(), source, {.scheme = {"w16a16", 0, {}, kBlock, 16}, .prune_share = share});
    EXPECT_EQ(result.matrix.codes.dim(0), stored);
    EXPECT_EQ(result.loss.dropped_nonzeros, (5 - stored) * 256);
    EXPECT_TRUE(SameTensor(DequantizeOn(device(), result.matrix, kFloat16), expected));
  };
  expect(0, 5, source);
  expect(0.5, 3, blocks_of({2, 0, 0, 0, -3, 1}));  // Of -1 and 1, the earlier goes.
  expect(1, 0, blocks_of({}));
}

TEST_P(QuantizeTest, W16a16NarrowsFloat32ToFloat16UnlessAskedOtherwise) {
  const Tensor source = GaussianMatrix(kFloat32, 3, 5);
  EXPECT_TRUE(SameTensor(QuantizeOn(device(), source, {{"w16a16"}}).matrix.codes,
                         Ok(source.Cast(kFloat16))));
  const QuantizeOptions options = {.scheme = {"w16a16"}, .scale_dtype = kBFloat16};
  EXPECT_TRUE(
      SameTensor(QuantizeOn(device(), source, options).matrix.codes, Ok(source.Cast(kBFloat16))));
}

}  // namespace
}  // namespace quantd::testing
