// What the Blackwell kernels are given, against where CUTLASS will look for it. Needs no GPU.

#include <set>
#include <utility>

#include "devices/host/host_device.h"
#include "devices/self_test.h"
#include "formats/layouts/nvfp4_swizzle.h"
#include "kernels/cuda/gemm/sm100/fp4_gemm.h"
#include "kernels/cuda/layout/fp4_operands.h"
#include "tests/kernels/fixture.h"

namespace quantd::testing {
namespace {

using cuda::Fp4Problem;
using cuda::Fp4Variant;

constexpr DType kOutTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32};
constexpr int kFew = cuda::Fp4Kernel::kMostFewTokens;

class CutlassTest : public ::testing::TestWithParam<const cuda::Fp4Kernel*> {
 protected:
  static const Fp4Variant& VariantFor(const Fp4Problem& problem) {
    return GetParam()->VariantFor(problem.epilogue.m, problem.epilogue.dtype);
  }
  static bool Accepts(const Fp4Problem& problem) { return VariantFor(problem).accepts(problem); }
};

Fp4Problem ProblemFor(int m, int64_t n, int64_t k, DType dtype) {
  return {{.dtype = dtype, .m = m, .n = static_cast<int>(n)}, static_cast<int>(k)};
}

TEST_P(CutlassTest, FindsEveryCodeAndScaleWhereWePutIt) {
  const Quantized matrix = MatrixOf({{Preset::kNvfp4, 16}}, 263, 336);
  const QuantizedView w = matrix.View();
  const cuda::Fp4Operands operands = Ok(cuda::ArrangeFp4(matrix));
  const int64_t rows = cuda::Fp4PaddedN(w.n);
  for (const auto& [tokens, dtype] :
       {std::pair(131, DType::kFloat16), {kFew + 3, DType::kBFloat16}, {131, DType::kFloat32}}) {
    const Fp4Problem problem = ProblemFor(tokens, rows, cuda::Fp4PaddedK(w.k), dtype);
    for (int n = 0; n < rows; ++n) {
      const int m = n % tokens;
      for (int k = 0; k < problem.k; ++k) {
        const cuda::Fp4Offsets at = VariantFor(problem).offsets(problem, m, n, k);
        ASSERT_LT(at.w_scale, operands.scales.size());
        const float value = DecodeE2m1(LoadNibble(operands.codes.data<uint8_t>(), at.w_code)) *
                            operands.scales.FloatAt(at.w_scale);
        ASSERT_EQ(value, n < w.n && k < w.k ? GemmOperandAt(w, n, k) : 0) << n << ", " << k;
        ASSERT_EQ(at.x_code, m * problem.k + k);
        ASSERT_EQ(at.x_scale, SwizzledScaleIndex(m, k / 16, problem.k / 16));
        ASSERT_EQ(at.y, (m * rows + n) * SizeOf(dtype));
      }
    }
  }
}

TEST_P(CutlassTest, StoresJustTheRowsThatWeExpectAndThePaddedSumsOfAny) {
  for (const int m : {1, 3, kFew, kFew + 1, 1023}) {
    for (const int n : {1, 7, 8, 12, 136, 28672}) {
      for (const int k : {16, 96, 2880, 8192}) {
        SCOPED_TRACE(::testing::Message() << m << ", " << n << ", " << k);
        const int64_t columns = cuda::Fp4PaddedK(k);
        for (const DType dtype : kOutTypes) {
          EXPECT_EQ(Accepts(ProblemFor(m, n, columns, dtype)), cuda::Fp4CanStore(n, dtype));
        }
        EXPECT_TRUE(Accepts(ProblemFor(m, cuda::Fp4PaddedN(n), columns, DType::kFloat32)));
      }
    }
  }
}

TEST_P(CutlassTest, RefusesCodesThatAreNotPaddedAndResultsOfAnotherWidth) {
  EXPECT_FALSE(Accepts(ProblemFor(3, 8, 48, DType::kFloat16)));
  EXPECT_FALSE(GetParam()->few_tokens.accepts(ProblemFor(3, 8, 64, DType::kFloat32)));
  EXPECT_FALSE(GetParam()->float32.accepts(ProblemFor(3, 8, 64, DType::kFloat16)));
}

TEST_P(CutlassTest, RowsThatMustKeepTheirBitsHaveOneTile) {
  for (const DType dtype : kOutTypes) {
    EXPECT_EQ(&GetParam()->VariantFor(1, dtype),
              &GetParam()->VariantFor(kMostInvariantTokens, dtype));
  }
}

TEST_P(CutlassTest, CheckAtStartUpMeetsEveryVariantInEveryTypeAndTheSecondPass) {
  using Route = std::pair<const Fp4Variant*, DType>;  // The second pass has no variant.
  std::set<Route> met;
  const std::unique_ptr<Device> oracle = MakeReferenceDevice();
  const MatrixLoader load = [&](const Quantized& matrix) -> absl::StatusOr<Multiplier> {
    return [&, n = matrix.n, multiply = Ok(LoaderOf(*oracle)(matrix))](const ChainCall& call,
                                                                       Trace& trace) {
      absl::StatusOr<Tensor> y = multiply(call, trace);
      if (call.params.routes > 0) return y;  // Another kernel takes experts.
      const Fp4Variant& variant = GetParam()->VariantFor(y->dim(0), y->dtype());
      met.emplace(cuda::Fp4CanStore(n, y->dtype()) ? &variant : nullptr, y->dtype());
      return y;
    };
  };
  const int capability = GetParam() == &cuda::Sm100Fp4Kernel() ? 100 : 120;
  const Scheme scheme{Preset::kNvfp4, 16};
  const Kernel& kernel = ChooseKernel(scheme, DType::kFloat16, capability);
  EXPECT_EQ(CheckKernel(kernel, capability, {}, load), absl::OkStatus());

  std::set<Route> all;
  for (const DType dtype : kOutTypes) {
    all.emplace(nullptr, dtype);
    for (int m = 1; m <= 1 << 16; m *= 2) all.emplace(&GetParam()->VariantFor(m, dtype), dtype);
  }
  EXPECT_EQ(met, all);
}

INSTANTIATE_TEST_SUITE_P(On, CutlassTest,
                         ::testing::Values(&cuda::Sm100Fp4Kernel(), &cuda::Sm120Fp4Kernel()),
                         [](const auto& kernel) { return kernel.index == 0 ? "sm100" : "sm120"; });

}  // namespace
}  // namespace quantd::testing
