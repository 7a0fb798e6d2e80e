// What the Blackwell kernels are given, against where CUTLASS will look for it. Needs no GPU.

#include "formats/layouts/nvfp4_swizzle.h"
#include "kernels/cuda/gemm/sm100/fp4_gemm.h"
#include "kernels/cuda/layout/fp4_operands.h"
#include "tests/kernels/fixture.h"

namespace quantd::testing {
namespace {

using cuda::Fp4Problem;

class CutlassTest : public ::testing::TestWithParam<const cuda::Fp4Kernel*> {};

Fp4Problem ProblemFor(int m, int64_t n, int64_t k) {
  return {m, static_cast<int>(cuda::Fp4PaddedN(n)), static_cast<int>(cuda::Fp4PaddedK(k))};
}

TEST_P(CutlassTest, FindsEveryCodeAndScaleWhereWePutIt) {
  const Quantized matrix = MatrixOf({{Preset::kNvfp4, 16}}, 259, 336);
  const QuantizedView w = matrix.View();
  const cuda::Fp4Operands operands = Ok(cuda::ArrangeFp4(matrix));
  const Fp4Problem problem = ProblemFor(131, w.n, w.k);
  for (int n = 0; n < problem.n; ++n) {
    const int m = n % problem.m;
    for (int k = 0; k < problem.k; ++k) {
      const cuda::Fp4Offsets at = GetParam()->offsets(problem, m, n, k);
      ASSERT_LT(at.w_scale, operands.scales.size());
      const float value = DecodeE2m1(LoadNibble(operands.codes.data<uint8_t>(), at.w_code)) *
                          operands.scales.FloatAt(at.w_scale);
      ASSERT_EQ(value, n < w.n && k < w.k ? GemmOperandAt(w, n, k) : 0) << n << ", " << k;
      ASSERT_EQ(at.x_code, m * problem.k + k);
      ASSERT_EQ(at.x_scale, SwizzledScaleIndex(m, k / 16, problem.k / 16));
      ASSERT_EQ(at.sum, m * problem.n + n);
    }
  }
}

TEST_P(CutlassTest, AcceptsEveryShapeOncePadded) {
  for (const int m : {1, 3, 128, 1023}) {
    for (const int n : {1, 7, 136, 28672}) {
      for (const int k : {16, 96, 2880, 8192}) {
        EXPECT_TRUE(GetParam()->accepts(ProblemFor(m, n, k))) << m << ", " << n << ", " << k;
      }
    }
  }
}

TEST_P(CutlassTest, RefusesRowsThatAreNotPadded) {
  EXPECT_FALSE(GetParam()->accepts({.m = 3, .n = 7, .k = 64}));
  EXPECT_FALSE(GetParam()->accepts({.m = 3, .n = 8, .k = 48}));
}

INSTANTIATE_TEST_SUITE_P(On, CutlassTest,
                         ::testing::Values(&cuda::Sm100Fp4Kernel(), &cuda::Sm120Fp4Kernel()),
                         [](const auto& kernel) { return kernel.index == 0 ? "sm100" : "sm120"; });

}  // namespace
}  // namespace quantd::testing
