// Activations of another type than the weight's, which a GPU splits into limbs.

#include <cmath>
#include <limits>

#include "absl/strings/str_cat.h"
#include "tests/kernels/fixture.h"
#include "tests/support/devices.h"

namespace quantd::testing {
namespace {

using enum DType;

class MixedTypesTest : public DeviceTest {
 protected:
  // Runs `body` on each kind of matrix that takes floats, with each type that may need limbs.
  template <typename Body>
  static void ForEveryMix(int64_t n, int64_t k, const Body& body) {
    for (const MatrixKind& kind : EveryMatrixKind()) {
      if (ActivationTypeOf(kind.scheme.preset) != ActivationType::kFloat) continue;
      Resident weight(device(), MatrixOf(kind, n, k));
      for (const DType type : {kFloat16, kBFloat16, kFloat32}) {
        if (type == kind.float_type && type != kFloat32) continue;
        SCOPED_TRACE(absl::StrCat(Describe(kind), ", x in ", Name(type)));
        body(weight, type, weight.matrix().k);
      }
    }
  }
};

TEST_P(MixedTypesTest, AnyNumberOfRowsIsRightAndStaysOnTheWeightsKernel) {
  ForEveryMix(130, 650, [](Resident& weight, DType type, int64_t k) {
    weight.Times(Gaussian(kFloat16, {1, k}));
    const std::string kernel = weight.kernel();
    const Tensor bias = Gaussian(kFloat32, {weight.matrix().n});
    for (const int64_t m : {1, 11, 17, 31, 100}) {
      EXPECT_TRUE(weight.IsRight(Gaussian(type, {m, k}), {.bias = bias, .out_dtype = kFloat32}))
          << m;
      EXPECT_EQ(weight.kernel(), kernel);
    }
  });
}

// With one product in each sum, the bound is some 50 roundoffs. A missing limb costs 256 or more.
TEST_P(MixedTypesTest, NoBitsOfXAreDropped) {
  ForEveryMix(24, 64, [](Resident& weight, DType type, int64_t k) {
    const Tensor noise = Gaussian(type, {k});
    const Tensor x =
        Filled(type, k, k, [&](int64_t m, int64_t i) { return m == i ? noise.FloatAt(i) : 0; });
    EXPECT_TRUE(weight.IsRight(x, {.out_dtype = kFloat32}, k * weight.matrix().n));
  });
}

// Where the weight under a row's one large number is zero, the sum is that of the small ones alone.
TEST_P(MixedTypesTest, NumbersFarBelowTheLargestOfTheirRowStillCount) {
  ForEveryMix(136, 128, [](Resident& weight, DType type, int64_t k) {
    if (type == kFloat16) return;
    constexpr std::pair<int, int> kExponents[] = {{0, -20},  {0, -33},  {0, -45},
                                                  {90, -70}, {100, 60}, {-80, -100}};
    const Tensor noise = Gaussian(type, {k});
    const Tensor x = Filled(type, std::ssize(kExponents), k, [&](int64_t m, int64_t i) {
      return std::ldexp(noise.FloatAt(i), i == 5 ? kExponents[m].first : kExponents[m].second);
    });
    EXPECT_TRUE(weight.IsRight(x, {.out_dtype = kFloat32}, x.dim(0) * weight.matrix().n));
  });
}

TEST_P(MixedTypesTest, Float32ScalesAndXAtOppositeEndsOfTheRangeAreRight) {
  for (const int exponent : {-120, 115}) {
    Quantized matrix = MatrixOf({{Preset::kW4a16, 32}, kFloat32}, 16, 128);
    matrix.scales =
        Filled(kFloat32, 16, 4, [&](int64_t, int64_t) { return std::ldexp(1.3F, exponent); });
    const Tensor noise = Gaussian(kFloat32, {128});
    const Tensor x = Filled(kFloat32, 1, 128, [&](int64_t, int64_t i) {
      return std::ldexp(noise.FloatAt(i), -exponent);
    });
    EXPECT_TRUE(Resident(device(), matrix).IsRight(x)) << exponent;
  }
}

TEST_P(MixedTypesTest, InfinityAndNanStayInTheirRows) {
  ForEveryMix(40, 200, [](Resident& weight, DType type, int64_t k) {
    const float odd[] = {1, QuietNan(), -std::numeric_limits<float>::infinity(), 1};
    const Tensor noise = Gaussian(type, {4, k});
    EXPECT_TRUE(weight.IsRight(Filled(type, 4, k, [&](int64_t m, int64_t i) {
      return i == 77 ? odd[m] : noise.FloatAt(m * k + i);
    })));
  });
}

TEST_P(MixedTypesTest, UpTo32RowsARowsBitsDependOnNoOtherRow) {
  ForEveryMix(72, 2048, [](Resident& weight, DType type, int64_t k) {
    const GemmOptions options{.out_dtype = kFloat32};
    const Tensor x = Gaussian(type, {32, k});
    const Tensor all = weight.Times(x, options);
    for (const auto& [first, count] : {std::pair(31, 1), {5, 9}, {11, 17}}) {
      EXPECT_TRUE(SameTensor(weight.Times(Rows(x, first, count), options), Rows(all, first, count)))
          << count;
    }
  });
}

TEST_P(MixedTypesTest, SumsTooManyForOnePassAreRight) {
  if (device().info().compute_capability == 0) GTEST_SKIP() << "only a GPU has passes";
  Resident weight(device(), MatrixOf({{Preset::kW4a16}, kBFloat16}, 300'000, 32));
  EXPECT_TRUE(weight.IsRight(Gaussian(kFloat32, {101, 32}), {.out_dtype = kBFloat16}));
}

QUANTD_TEST_ON_DEVICES(MixedTypesTest, (std::vector<std::string>{"cpu", "gpu", "gpu_as_sm89"}));

}  // namespace
}  // namespace quantd::testing
