// What the methods mse and gptq gain over rounding to nearest, and how gptq copes with poor data.

#include <cfloat>
#include <cmath>
#include <functional>
#include <vector>

#include "tests/quantize/fixture.h"

namespace quantd::testing {
namespace {

using enum DType;
using enum Sparsity;
using ::testing::HasSubstr;

// The RMS of inputs * transpose(matrix - source), over that of inputs * transpose(source).
double OutputError(const Tensor& inputs, const Tensor& source, const Quantized& matrix) {
  const Tensor decoded = DequantizeOn(*TestDevice("cpu"), matrix);
  const Tensor wide = Ok(source.Cast(kFloat32));
  double error_squares = 0;
  double squares = 0;
  for (int64_t i = 0; i < inputs.dim(0) * matrix.n; ++i) {
    const float* x = inputs.data<float>() + i / matrix.n * matrix.k;
    const int64_t row = i % matrix.n * matrix.k;
    double actual = 0;
    double exact = 0;
    for (int64_t k = 0; k < matrix.k; ++k) {
      actual += double{x[k]} * decoded.data<float>()[row + k];
      exact += double{x[k]} * wide.data<float>()[row + k];
    }
    error_squares += (actual - exact) * (actual - exact);
    squares += exact * exact;
  }
  return std::sqrt(error_squares / squares);
}

QuantizeOptions Gptq(const SchemeSpec& scheme, const Tensor& hessian) {
  return {.scheme = scheme, .method = "gptq", .hessian = hessian};
}

TEST_P(QuantizeTest, MseLosesLessThanRoundingToNearest) {
  const Tensor source = GaussianMatrix(kFloat32, 16, 1024, 0.02);
  for (const SchemeSpec& scheme : DenseSchemes()) {
    const QuantizeResult nearest = QuantizeOn(device(), source, {scheme});
    const QuantizeResult searched = QuantizeOn(device(), source, {scheme, "", "mse"});
    SCOPED_TRACE(Describe(nearest.matrix.scheme));
    const double share = searched.loss.relative_rms_error / nearest.loss.relative_rms_error;
    if (scheme.name == "fp8" || scheme.name == "w16a16") {
      EXPECT_TRUE(SameMatrix(searched.matrix, nearest.matrix));
    } else {
      EXPECT_LT(share, scheme.name.starts_with("w4") || scheme.name.starts_with("nv") ? 0.99 : 1);
    }
  }
}

TEST_P(QuantizeTest, ASearchMakesNoScaleNegativeIfAskedNotTo) {
  const Tensor source = GaussianMatrix(kFloat32, 16, 256);
  const auto least_scale = [&](QuantizeOptions options, bool positive_scales) {
    options.positive_scales = positive_scales;
    const Tensor scales = QuantizeOn(device(), source, options).matrix.scales.value_or(Tensor());
    return std::ranges::min(std::span(scales.data<float>(), scales.size()));
  };
  for (const QuantizeOptions& options :
       {QuantizeOptions{{"w4a16", 32}, "", "mse"},
        Gptq({"w4a16", 32}, HessianOf(CorrelatedInputs(300, 256)))}) {
    EXPECT_LT(least_scale(options, false), 0);
    EXPECT_GT(least_scale(options, true), 0);
  }
}

// Max (1960) gives 0.1074 as the least error of 16 evenly spaced levels on a Gaussian. With zero
// among them it is 0.1084. Not to shrink the weights costs a little more.
TEST_P(QuantizeTest, MseNearlyReachesTheBestUniformQuantizerOfAGaussian) {
  const QuantizeResult result =
      QuantizeOn(device(), GaussianMatrix(kFloat32, 8, 8192), {{"w4a16", -1}, "", "mse"});
  EXPECT_NEAR(result.loss.relative_rms_error, 0.1084, 0.005);
}

TEST_P(QuantizeTest, MseMakesNoGroupWorseByItsOwnMeasure) {
  const Tensor noise = GaussianMatrix(kFloat32, 64, 64);
  const Tensor source = MatrixOf(kFloat32, 64, 64, [&](int64_t n, int64_t k) {
    const float x = noise.FloatAt(n * 64 + k);
    return std::array{
        x, x * x * x, 5 + x, 0.25F, 0.0F, 1e-42F * x, 1e37F * x, x > 0 ? x : 0}[n % 8];
  });
  for (const SchemeSpec& scheme : {SchemeSpec{"w4a16", 32}, {"w4a16", 32, false}, {"mxfp4"}}) {
    const auto squares = [&](const char* method) {
      const Tensor decoded =
          DequantizeOn(device(), QuantizeOn(device(), source, {scheme, "", method}).matrix);
      const double penalty = scheme.name == "mxfp4" ? 0 : 16;
      std::vector<double> sums;
      for (int64_t first = 0; first < source.size(); first += 32) {
        double errors = 0;
        double products = 0;
        double weights = DBL_MIN;
        for (int64_t i = first; i < first + 32; ++i) {
          const double weight = source.FloatAt(i);
          const double error = decoded.FloatAt(i) - weight;
          errors += error * error;
          products += error * weight;
          weights += weight * weight;
        }
        sums.push_back(errors + penalty * products * products / weights);
      }
      return sums;
    };
    const std::vector<double> nearest = squares("rtn");
    const std::vector<double> searched = squares("mse");
    // The search ranks float32 sums, whose terms are off by up to 2^-20 of a step.
    for (size_t i = 0; i < nearest.size(); ++i) ASSERT_LE(searched[i], 1.0001 * nearest[i]) << i;
  }
}

TEST_P(QuantizeTest, MseFindsTheNvfp4ScaleThatPutsTheLargestWeightAtFour) {
  const QuantizeOptions options{.scheme = {"nvfp4"}, .method = "mse", .tensor_scale = 1};
  const Tensor source = RowOf({6, 4.5, -4.5, 0.75}, 16);
  EXPECT_EQ(QuantizeOn(device(), source, options).loss.max_abs_error, 0);
}

// The published algorithm in float64, on the scales of `fitted`: it rounds an input, moves the
// others by a row of the inverse Hessian, and takes that input out of the inverse.
Tensor TextbookGptq(const Tensor& source, const Tensor& hessian, const Quantized& fitted) {
  const int64_t k = fitted.k;
  std::vector<std::vector<double>> inverse(k, std::vector<double>(k));
  std::vector<int64_t> order(k);
  double mean = 0;
  for (int64_t i = 0; i < k; ++i) mean += hessian.FloatAt(i * k + i) / static_cast<double>(k);
  for (int64_t i = 0; i < k; ++i) {
    for (int64_t j = 0; j < k; ++j) inverse[i][j] = hessian.FloatAt(i * k + j);
    inverse[i][i] += 0.01 * mean;
    order[i] = i;
  }
  std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return inverse[i][i]; });
  for (int64_t p = 0; p < k; ++p) {  // Gauss and Jordan's inversion in place.
    const double pivot = std::exchange(inverse[p][p], 1);
    for (double& value : inverse[p]) value /= pivot;
    for (int64_t i = 0; i < k; ++i) {
      const double factor = i == p ? 0 : std::exchange(inverse[i][p], 0);
      for (int64_t j = 0; j < k; ++j) inverse[i][j] -= factor * inverse[p][j];
    }
  }
  const QuantizedView w = fitted.View();
  std::vector<double> weights(source.data<float>(), source.data<float>() + source.size());
  for (const int64_t p : order) {
    const std::vector<double> row = inverse[p];
    for (int64_t n = 0; n < w.n; ++n) {
      const double scale = ParamsOf(w, n, GroupOf(w, p)).scale;
      const double level = std::clamp(std::rint(weights[n * k + p] / scale), -8.0, 7.0) * scale;
      const double error = (weights[n * k + p] - level) / row[p];
      for (int64_t j = 0; j < k; ++j) weights[n * k + j] -= error * row[j];
    }
    for (int64_t i = 0; i < k; ++i) {
      for (int64_t j = 0; j < k; ++j) inverse[i][j] -= row[i] * row[j] / row[p];
    }
  }
  return MatrixOf(kFloat32, w.n, k, [&](int64_t n, int64_t j) { return weights[n * k + j]; });
}

TEST_P(QuantizeTest, GptqGivesTheCodesOfThePublishedAlgorithm) {
  const Tensor source = GaussianMatrix(kFloat32, 101, 150);
  const Tensor hessian = HessianOf(CorrelatedInputs(400, 150));
  for (const bool act_order : {false, true}) {
    QuantizeOptions options = Gptq({"w4a16", 32}, hessian);
    options.act_order = act_order;
    const Quantized matrix = QuantizeOn(device(), source, options).matrix;
    ASSERT_EQ(matrix.g_idx.has_value(), act_order);
    const Tensor actual = DequantizeOn(device(), matrix);
    const Tensor expected = TextbookGptq(source, hessian, matrix);
    int rows_apart = 0;
    for (int64_t n = 0; n < matrix.n; ++n) {
      bool apart = false;
      for (int64_t i = n * matrix.k; i < (n + 1) * matrix.k; ++i) {
        apart = apart || std::fabs(actual.FloatAt(i) - expected.FloatAt(i)) > 1e-4;
      }
      rows_apart += apart ? 1 : 0;
    }
    // Float32 moves an aim by some 1e-5 of a step, which flips one code in 50,000, and with it the
    // rest of its row.
    EXPECT_LE(rows_apart, 2);
  }
}

TEST_P(QuantizeTest, ActOrderGroupsTheInputsByTheHessiansDiagonal) {
  QuantizeOptions options =
      Gptq({"w8a16", 32},
           MatrixOf(kFloat32, 64, 64, [](int64_t i, int64_t j) { return i == j ? 1 + i % 2 : 0; }));
  options.act_order = true;
  const Quantized matrix = QuantizeOn(device(), GaussianMatrix(kFloat16, 2, 64), options).matrix;
  for (int64_t k = 0; k < 64; ++k) EXPECT_EQ(GroupOf(matrix.View(), k), 1 - k % 2);
}

TEST_P(QuantizeTest, GptqLowersTheErrorOfUnseenOutputsInEveryScheme) {
  const Tensor source = GaussianMatrix(kFloat32, 16, 256, 0.02);
  const Tensor inputs = CorrelatedInputs(1100, 256);
  const Tensor hessian = HessianOf(inputs.Rows(0, 1000));
  const Tensor unseen = inputs.Rows(1000, 100);
  std::vector<SchemeSpec> schemes = DenseSchemes();
  schemes.insert(schemes.end(), {{"w4a16", 0, {}, kTwoOfFour}, {"w8a8", 0, {}, kBlock, 16}});
  for (const SchemeSpec& scheme : schemes) {
    QuantizeOptions options = {scheme, "", "mse"};
    options.prune_share = scheme.sparsity == kBlock ? 0.25 : 0;
    const Quantized searched = QuantizeOn(device(), source, options).matrix;
    SCOPED_TRACE(Describe(searched.scheme));
    options.method = "gptq";
    options.hessian = hessian;
    const QuantizeResult result = QuantizeOn(device(), source, options);
    EXPECT_EQ(result.note, "");
    EXPECT_LT(OutputError(unseen, source, result.matrix),
              (scheme.sparsity == kDense ? 0.7 : 1) * OutputError(unseen, source, searched));
    const QuantizeResult again = QuantizeOn(*TestDevice("cpu"), source, options);
    EXPECT_TRUE(SameMatrix(again.matrix, result.matrix));
    EXPECT_EQ(again.loss.relative_rms_error, result.loss.relative_rms_error);
  }
}

TEST_P(QuantizeTest, GptqDoesNotDependOnTheHessiansScale) {
  const Tensor source = GaussianMatrix(kFloat16, 4, 64);
  const Tensor hessian = HessianOf(CorrelatedInputs(100, 64));
  const auto under = [&](int exponent) {
    const Tensor scaled = MatrixOf(kFloat32, 64, 64, [&](int64_t i, int64_t j) {
      return std::ldexp(hessian.FloatAt(i * 64 + j), exponent);
    });
    return QuantizeOn(device(), source, Gptq({"w4a16"}, scaled)).matrix;
  };
  EXPECT_TRUE(SameMatrix(under(-100), under(0)));
  EXPECT_TRUE(SameMatrix(under(110), under(0)));
}

TEST_P(QuantizeTest, GptqWithoutCalibrationRowsFallsBackToMseAndSaysSo) {
  const Tensor source = GaussianMatrix(kFloat16, 8, 256);
  QuantizeOptions options = Gptq({"w4a16"}, HessianOf(CorrelatedInputs(0, 256)));
  options.act_order = true;
  const QuantizeResult result = QuantizeOn(device(), source, options);
  EXPECT_THAT(result.note, HasSubstr("mse was used"));
  EXPECT_TRUE(
      SameMatrix(result.matrix, QuantizeOn(device(), source, {{"w4a16"}, "", "mse"}).matrix));
}

TEST_P(QuantizeTest, GptqIsDampedThroughEightRowsAndAnAllZeroColumn) {
  const Tensor source = GaussianMatrix(kFloat32, 8, 256);
  const Tensor noise = CorrelatedInputs(8, 256);
  const Tensor inputs = MatrixOf(kFloat32, 8, 256, [&](int64_t m, int64_t k) {
    return k == 77 ? 0 : noise.FloatAt(m * 256 + k);
  });
  const QuantizeResult result = QuantizeOn(device(), source, Gptq({"w4a16"}, HessianOf(inputs)));
  EXPECT_EQ(result.note, "");
  EXPECT_LT(result.loss.relative_rms_error, 0.15);
  EXPECT_LT(OutputError(inputs, source, result.matrix), 0.02);
  // The input that was never seen is rounded to nearest, and not dropped.
  const QuantizedView w = result.matrix.View();
  for (int64_t n = 0; n < w.n; ++n) {
    EXPECT_NEAR(DequantizedAt(w, n, 77), source.FloatAt(n * w.k + 77),
                std::fabs(ParamsOf(w, n, 0).scale) / 2);
  }
}

TEST_P(QuantizeTest, GptqRaisesTheDampingOrGivesUpOnAnIndefiniteHessianAndSaysSo) {
  const Tensor source = GaussianMatrix(kFloat32, 4, 64);
  const auto with_pairs = [&](float value) {
    const auto entry = [=](int64_t i, int64_t j) {
      return i == j ? 1 : i / 2 == j / 2 ? value : 0;
    };
    return QuantizeOn(device(), source, Gptq({"w4a16"}, MatrixOf(kFloat32, 64, 64, entry)));
  };
  EXPECT_THAT(with_pairs(1.05).note, HasSubstr("damping of 0.01, so 0.1 was used"));
  for (const float value : {3.0F, FLT_MAX}) {
    const QuantizeResult result = with_pairs(value);
    EXPECT_THAT(result.note, HasSubstr("mse was used"));
    EXPECT_LT(result.loss.relative_rms_error, 0.11);
  }
}

}  // namespace
}  // namespace quantd::testing
