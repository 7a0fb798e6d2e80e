// The devices against the reference, on shapes and numbers that are awkward for their loops.

#include <atomic>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "hwy/targets.h"
#include "kernels/cpu/simd.h"
#include "kernels/reference/gemm.h"
#include "kernels/reference/random.h"
#include "tests/quantize/fixture.h"

namespace quantd::testing {
namespace {

using enum DType;
using enum Sparsity;
using ::testing::HasSubstr;

std::vector<SchemeSpec> AllSchemes() {
  std::vector<SchemeSpec> schemes = DenseSchemes();
  schemes.insert(schemes.end(), {{"w4a16", 64, {}, kTwoOfFour},
                                 {"w8a8", 0, {}, kTwoOfFour},
                                 {"w8a16", 0, {}, kTwoOfFour},
                                 {"w16a16", 0, {}, kTwoOfFour},
                                 {"w8a8", 0, {}, kBlock, 16},
                                 {"w16a16", 0, {}, kBlock, 16}});
  return schemes;
}

// Rows of every kind that a rule treats apart, in a shape just past `n` by `k` that suits `scheme`.
Tensor AwkwardSource(const SchemeSpec& scheme, DType dtype, int64_t n, int64_t k) {
  if (scheme.sparsity == kBlock) n = RoundUp(n, 16);
  if (scheme.sparsity == kBlock || scheme.name.starts_with("nvfp4")) k = RoundUp(k, 16);
  if (scheme.name == "mxfp4") k = RoundUp(k, 32);
  if (scheme.sparsity == kTwoOfFour) k = RoundUp(k, 4);
  const Tensor noise = GaussianMatrix(kFloat32, n, k);
  return MatrixOf(dtype, n, k, [&](int64_t row, int64_t column) {
    const float x = noise.FloatAt(row * k + column);
    const float signed_zero = std::copysign(0.0F, x);
    const std::array kinds = {x,     column < 200 ? signed_zero : x, 3 + x / 8, -std::fabs(x),
                              0.37F, std::round(4 * x) / 2,          1e-6F * x, 300 * x};
    return kinds[row % kinds.size()];
  });
}

// Each group but the second, which stays empty, gets an uneven share of scattered inputs.
Tensor UnevenGroups(int64_t k, int groups) {
  std::vector<int32_t> g_idx(k);
  for (int64_t i = 0; i < k; ++i) g_idx[i] = i * i % groups == 1 ? 0 : i * i % groups;
  return Int32s(g_idx);
}

void ExpectSameBits(const Tensor& actual, const Tensor& expected) {
  ASSERT_TRUE(SameTensor(actual, expected));
  EXPECT_EQ(std::memcmp(actual.data(), expected.data(), actual.size_bytes()), 0) << "signs of zero";
}

void ExpectReferenceBits(Device& device, const Tensor& source, const QuantizeOptions& options) {
  Device& reference = *TestDevice("reference");
  const QuantizeResult expected = QuantizeOn(reference, source, options);
  SCOPED_TRACE(absl::StrCat(Describe(expected.matrix.scheme), " by ", options.rule, options.method,
                            " from ", source.Describe()));
  const QuantizeResult actual = QuantizeOn(device, source, options);
  EXPECT_TRUE(SameMatrix(actual.matrix, expected.matrix));
  EXPECT_EQ(actual.loss.relative_rms_error, expected.loss.relative_rms_error);
  EXPECT_EQ(actual.loss.max_abs_error, expected.loss.max_abs_error);
  EXPECT_EQ(actual.loss.dropped_nonzeros, expected.loss.dropped_nonzeros);
  ExpectSameBits(DequantizeOn(device, expected.matrix, source.dtype()),
                 DequantizeOn(reference, expected.matrix, source.dtype()));
}

void ExpectReferenceBitsForEveryRule(Device& device, int64_t n, int64_t k) {
  for (const SchemeSpec& scheme : AllSchemes()) {
    for (const DType dtype : {kFloat16, kBFloat16, kFloat32}) {
      const Tensor source = AwkwardSource(scheme, dtype, n, k);
      ExpectReferenceBits(
          device, source,
          {.scheme = scheme, .method = "mse", .prune_share = scheme.sparsity == kBlock ? 0.3 : 0});
      for (const std::string_view rule : RulesOf(Ok(ParsePreset(scheme.name)))) {
        const bool symmetric_only = rule == "marlin" || rule == "torchao" || rule == "fastdeploy";
        if (symmetric_only && scheme.symmetric == false) continue;
        if (rule == "autoawq" && scheme.sparsity != kDense) continue;
        ExpectReferenceBits(device, source,
                            {.scheme = scheme,
                             .rule = std::string(rule),
                             .prune_share = scheme.sparsity == kBlock ? 0.3 : 0});
      }
    }
  }
}

// Runs `test` with each instruction set that the CPU device could choose on this machine.
void OnEveryInstructionSet(const std::function<void()>& test) {
  const absl::Cleanup restore = [] { hwy::SetSupportedTargetsForTest(0); };
  const int64_t supported = hwy::SupportedTargets();
  for (const int64_t target : {HWY_AVX3_DL, HWY_AVX3, HWY_AVX2, HWY_SSE2, HWY_NEON_WITHOUT_AES}) {
    if ((supported & target) == 0) continue;
    SCOPED_TRACE(hwy::TargetName(target));
    // Lesser sets have higher bits, and serve the loops that are not built for this one.
    hwy::SetSupportedTargetsForTest(supported & -target);
    test();
  }
}

// Every device but the reference.
class AgreementTest : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(On, AgreementTest, ::testing::Values("cpu", "gpu"),
                         [](const auto& device) { return device.param; });

TEST_P(AgreementTest, EveryRuleAndSourceTypeGivesTheReferencesBits) {
  ExpectReferenceBitsForEveryRule(device(), 1, 1);
  ExpectReferenceBitsForEveryRule(device(), 9, 131);
  ExpectReferenceBitsForEveryRule(device(), 8, 1027);
}

TEST_P(AgreementTest, ActOrderWithUnevenAndEmptyGroupsGivesTheReferencesBits) {
  const Tensor source = AwkwardSource({}, kFloat16, 9, 1031);
  for (const std::string_view rule : RulesOf(Preset::kW4a16)) {
    ExpectReferenceBits(
        device(), source,
        {.scheme = {"w4a16", 32}, .rule = std::string(rule), .g_idx = UnevenGroups(1031, 33)});
  }
  for (const char* scheme : {"w4a16", "w8a16"}) {
    ExpectReferenceBits(
        device(), source,
        {.scheme = {scheme, 32, false}, .method = "mse", .g_idx = UnevenGroups(1031, 33)});
  }
}

TEST_P(AgreementTest, MoreRowsThanThreadsAndLongRowsGiveTheReferencesBits) {
  ExpectReferenceBits(device(), AwkwardSource({}, kFloat16, 9001, 33), {.scheme = {"w4a16", 32}});
  const Tensor long_rows = GaussianMatrix(kBFloat16, 16, 7392);
  ExpectReferenceBits(device(), long_rows, {.scheme = {"w4a16", 128, false}});
  ExpectReferenceBits(device(), long_rows, {.scheme = {"w4a8", 128}});
  ExpectReferenceBits(device(), AwkwardSource({}, kBFloat16, 300, 260), {.scheme = {"fp8", 128}});
}

// These lengths fill whole pieces, which is what the fastest kernels take.
TEST_P(AgreementTest, OwnRuleGivesTheReferencesBitsOnWholePiecesAtEveryMagnitude) {
  for (const SchemeSpec& scheme : DenseSchemes()) {
    if (scheme.name == "w16a16") continue;
    for (const DType dtype : {kFloat16, kBFloat16}) {
      for (const int64_t k : {48, 8272}) {
        ExpectReferenceBits(device(), AwkwardSource(scheme, dtype, 8, k), {.scheme = scheme});
      }
      // From 1 down to the least subnormal, in groups of a magnitude each.
      const Tensor noise = GaussianMatrix(kFloat32, 140, 160);
      const Tensor falling = MatrixOf(dtype, 140, 160, [&](int64_t row, int64_t column) {
        return std::ldexp(noise.FloatAt(row * 160 + column), -static_cast<int>(row));
      });
      ExpectReferenceBits(device(), falling, {.scheme = scheme});
      ExpectReferenceBits(device(), falling, {.scheme = scheme, .method = "mse"});
    }
  }
}

TEST_P(AgreementTest, LossDoesNotDependOnAPowerOfTwoThatWouldOverflowItsSquares) {
  const auto loss = [](float sigma) {
    return QuantizeOn(device(), GaussianMatrix(kFloat32, 4, 256, sigma), {{"w4a16"}}).loss;
  };
  for (const float sigma : {0x1p-100F, 0x1p100F}) {
    EXPECT_EQ(loss(sigma).relative_rms_error, loss(1).relative_rms_error) << sigma;
    EXPECT_EQ(loss(sigma).source_norm, sigma * loss(1).source_norm) << sigma;
  }
}

// A GPU takes these in two bands.
TEST(GpuTest, BandsOfRowsGiveTheCpusBits) {
  Device* gpu = TestDevice("gpu");
  if (gpu == nullptr) GTEST_SKIP() << "no GPU";
  Device& cpu = *TestDevice("cpu");
  const Tensor source = Ok(reference::RandomTensor(kFloat32, {2304, 4096}, /*seed=*/1));
  for (const SchemeSpec& scheme : AllSchemes()) {
    const QuantizeOptions options{.scheme = scheme,
                                  .prune_share = scheme.sparsity == kBlock ? 0.3 : 0};
    const Quantized expected = QuantizeOn(cpu, source, options).matrix;
    SCOPED_TRACE(Describe(expected.scheme));
    EXPECT_TRUE(SameMatrix(QuantizeOn(gpu->bulk(), source, options).matrix, expected));
    EXPECT_EQ(std::memcmp(DequantizeOn(*gpu, expected).data(), DequantizeOn(cpu, expected).data(),
                          source.size_bytes()),
              0);
  }
}

// Dense and positive definite, with a diagonal in no order. It takes no sum to make.
Tensor FadingHessian(DType dtype, int64_t k) {
  return MatrixOf(dtype, k, k, [](int64_t i, int64_t j) {
    return static_cast<float>((8 + i * 7 % 13) * (8 + j * 7 % 13)) /
           static_cast<float>(1 + std::abs(i - j));
  });
}

// The CPU and the reference share their gptq, so only a GPU has one to compare.
class GpuGptqTest : public DeviceTest {
 protected:
  // Returns the note.
  static std::string ExpectCpusBits(const std::vector<Tensor>& sources, QuantizeOptions options) {
    options.method = "gptq";
    const QuantizeCall plan = Ok(MakeQuantizeCall(sources, options));
    Trace trace;
    const std::vector<QuantizeResult> expected = Ok(TestDevice("cpu")->Quantize(plan, trace));
    const std::vector<QuantizeResult> actual = Ok(device().bulk().Quantize(plan, trace));
    EXPECT_EQ(trace.kernel, "cuda_quantize");
    for (size_t i = 0; i < sources.size(); ++i) {
      SCOPED_TRACE(
          absl::StrCat(Describe(expected[i].matrix.scheme), " from ", sources[i].Describe()));
      EXPECT_TRUE(SameMatrix(actual.at(i).matrix, expected[i].matrix));
      EXPECT_EQ(actual[i].loss.relative_rms_error, expected[i].loss.relative_rms_error);
      EXPECT_EQ(actual[i].loss.max_abs_error, expected[i].loss.max_abs_error);
      EXPECT_EQ(actual[i].loss.dropped_nonzeros, expected[i].loss.dropped_nonzeros);
      EXPECT_EQ(actual[i].note, expected[i].note);
    }
    return actual.front().note;
  }
};
INSTANTIATE_TEST_SUITE_P(On, GpuGptqTest, ::testing::Values("gpu"),
                         [](const auto& device) { return device.param; });

// Less than a square of 48, whole squares, and parts of them.
TEST_P(GpuGptqTest, EverySchemeAndTypeGivesTheCpusBits) {
  for (const SchemeSpec& scheme : AllSchemes()) {
    for (const auto& [dtype, n, k] : {std::tuple{kFloat32, 1, 1},
                                      {kFloat16, 9, 47},
                                      {kBFloat16, 48, 96},
                                      {kFloat32, 49, 163}}) {
      const Tensor source = AwkwardSource(scheme, dtype, n, k);
      EXPECT_THAT(ExpectCpusBits({source}, {.scheme = scheme,
                                            .prune_share = scheme.sparsity == kBlock ? 0.3 : 0,
                                            .hessian = FadingHessian(dtype, source.dim(1))}),
                  ::testing::Not(::testing::HasSubstr("hessian")));
    }
  }
}

TEST_P(GpuGptqTest, SourcesThatShareAnOrderOfGroupsGiveTheCpusBits) {
  const std::vector sources = {AwkwardSource({}, kFloat16, 9, 259),
                               GaussianMatrix(kFloat32, 50, 259)};
  const Tensor hessian = HessianOf(CorrelatedInputs(40, 259));
  for (const SchemeSpec& scheme : {SchemeSpec{"w4a16", 32}, {"w8a16", 32, false}}) {
    ExpectCpusBits(sources, {.scheme = scheme, .hessian = hessian, .act_order = true});
    ExpectCpusBits(sources, {.scheme = scheme, .g_idx = UnevenGroups(259, 9), .hessian = hessian});
  }
}

TEST_P(GpuGptqTest, PoorHessiansGetTheCpusDampingOrFallBack) {
  const auto note = [](float diagonal, float between) {
    // The pair that spoils it lies in the first square of places and in the last.
    const Tensor hessian = MatrixOf(kFloat32, 100, 100, [&](int64_t i, int64_t j) {
      return i == j ? diagonal : std::abs(i - j) == 99 ? between : 0;
    });
    return ExpectCpusBits({GaussianMatrix(kFloat16, 5, 100)},
                          {.scheme = {"w4a16", 32}, .hessian = hessian});
  };
  EXPECT_EQ(note(1, 0.99), "");
  EXPECT_THAT(note(1, 1.05), HasSubstr("so 0.1 was used"));
  EXPECT_THAT(note(1, 3), HasSubstr("even with a damping of 1"));
  EXPECT_THAT(note(1e-30, FLT_MAX), HasSubstr("even with a damping of 1"));
  EXPECT_THAT(note(0, 0), HasSubstr("all zero"));
}

TEST_P(GpuGptqTest, TwoBandsGiveTheCpusBitsWithinTheMemoryThatWasReserved) {
  const Tensor source = Ok(reference::RandomTensor(kFloat16, {10300, 3200}, /*seed=*/1));
  const QuantizeOptions options{
      .scheme = {"nvfp4"}, .method = "gptq", .hessian = FadingHessian(kFloat32, 3200)};
  const int64_t before = device().memory_used_bytes();
  std::atomic<int64_t> peak = before;
  {
    const std::jthread watcher([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) peak = std::max<int64_t>(peak, device().memory_used_bytes());
    });
    ExpectCpusBits({source}, options);
  }
  EXPECT_LE(peak - before, device().QuantizeBytes(Ok(MakeQuantizeCall({source}, options))));
  EXPECT_EQ(device().memory_used_bytes(), before);
}

TEST(CpuTest, EveryInstructionSetQuantizesToTheReferencesBits) {
  OnEveryInstructionSet([] { ExpectReferenceBitsForEveryRule(*TestDevice("cpu"), 8, 167); });
}

TEST(CpuTest, EveryInstructionSetGivesGptqTheSameBits) {
  const QuantizeOptions options{
      .scheme = {"w4a16", 32}, .method = "gptq", .hessian = HessianOf(CorrelatedInputs(300, 160))};
  const Tensor source = GaussianMatrix(kFloat16, 50, 160);
  const Quantized expected = QuantizeOn(*TestDevice("cpu"), source, options).matrix;
  OnEveryInstructionSet([&] {
    EXPECT_TRUE(SameMatrix(QuantizeOn(*TestDevice("cpu"), source, options).matrix, expected));
  });
}

TEST(CpuTest, EveryInstructionSetMultipliesRightly) {
  std::vector<QuantizeOptions> requests = {
      {.scheme = {"w4a16", 32}, .g_idx = UnevenGroups(2051, 65)},
      {.scheme = {"w8a16", 32, false}, .g_idx = UnevenGroups(2051, 65)}};
  for (const SchemeSpec& scheme : AllSchemes()) {
    requests.push_back({.scheme = scheme, .prune_share = scheme.sparsity == kBlock ? 0.3 : 0});
  }
  Device& cpu = *TestDevice("cpu");
  for (const QuantizeOptions& options : requests) {
    const Quantized w =
        QuantizeOn(cpu, AwkwardSource(options.scheme, kFloat16, 11, 2051), options).matrix;
    SCOPED_TRACE(Describe(w.scheme));
    const Tensor bias = GaussianMatrix(kFloat32, 1, w.n).Reshaped({w.n});
    const GemmCall call = Ok(MakeGemmCall(w, GaussianMatrix(kBFloat16, 8, w.k),
                                          {.bias = bias, .out_dtype = kFloat32, .out_scale = 0.3}));
    // A few rows decode the weights inside their loop, and must sum as many do.
    GemmCall few = call;
    few.x = call.x.Rows(0, 5);
    few.y_shape[0] = 5;
    OnEveryInstructionSet([&] {
      const Tensor y = GemmOn(cpu, w, call);
      EXPECT_EQ(reference::CheckGemm(w, call, y), absl::OkStatus());
      if (call.activations.scaling != InputScaling::kPerTensor) {
        ExpectSameBits(GemmOn(cpu, w, few), y.Rows(0, 5));
      }
    });
  }
}

TEST(CpuTest, MultipliesBytesWhereTheProcessorCan) {
  OnEveryInstructionSet([] {
    EXPECT_EQ(cpu::FindByteLoops() != nullptr, (hwy::SupportedTargets() & HWY_AVX3_DL) != 0);
  });
}

// The shapes leave part of a vector, a panel, a strip, a tile and a band.
TEST(CpuTest, EveryInstructionSetGivesInt8ProductsTheSameBits) {
  for (const SchemeSpec& scheme : AllSchemes()) {
    if (scheme.name != "w4a8" && scheme.name != "w8a8") continue;
    for (const auto& [m, k] : {std::pair(4, 1), {5, 80}, {74, 2048}, {151, 4403}}) {
      const QuantizeOptions options{.scheme = scheme,
                                    .prune_share = scheme.sparsity == kBlock ? 0.3 : 0};
      Device& cpu = *TestDevice("cpu");
      const Quantized w = QuantizeOn(cpu, AwkwardSource(scheme, kFloat16, 19, k), options).matrix;
      SCOPED_TRACE(Describe(w.scheme) + " at K = " + std::to_string(k));
      // This scaling reaches -128.
      const GemmCall call = Ok(
          MakeGemmCall(w, GaussianMatrix(kFloat32, m, w.k),
                       {.out_dtype = kFloat32, .input_scaling = InputScaling::kCompressedTensors}));
      const Tensor expected = GemmOn(cpu, w, call);
      EXPECT_EQ(reference::CheckGemm(w, call, expected), absl::OkStatus());
      OnEveryInstructionSet([&] { ExpectSameBits(GemmOn(cpu, w, call), expected); });
    }
  }
}

TEST(CpuTest, RowIsBitIdenticalAloneAndInSeveralBatches) {
  constexpr int64_t kRows = 131;  // Three batches, at this K.
  constexpr int64_t kInputs = 32768;
  Device& cpu = *TestDevice("cpu");
  const Quantized w = QuantizeOn(cpu, GaussianMatrix(kFloat16, 9, kInputs), {{"w4a16"}}).matrix;
  const Tensor row = GaussianMatrix(kFloat32, 1, kInputs);
  Tensor x = Ok(Tensor::Zeros(kFloat32, {kRows, kInputs}));
  for (int64_t m = 0; m < kRows; ++m) {
    std::memcpy(x.mutable_data<float>() + m * kInputs, row.data(), row.size_bytes());
  }
  const Tensor alone = GemmOn(cpu, w, Ok(MakeGemmCall(w, row, {})));
  ExpectSameBits(
      GemmOn(cpu, w, Ok(MakeGemmCall(w, x, {}))),
      MatrixOf(kFloat32, kRows, w.n, [&](int64_t, int64_t n) { return alone.FloatAt(n); }));
}

TEST(CpuTest, Int8SumsAreExactWhereFloat32WouldRound) {
  // The products climb to 2^30 and then cancel, but for the last.
  constexpr int64_t kHalf = 65535;
  Device& cpu = *TestDevice("cpu");
  const Quantized w = {.scheme = {Preset::kW8a8},
                       .n = 1,
                       .k = 2 * kHalf + 1,
                       .codes = MatrixOf(kInt8, 1, 2 * kHalf + 1,
                                         [](int64_t, int64_t k) { return k < kHalf ? 127 : -127; }),
                       .scales = ConstantMatrix(kFloat32, 1, 1, 1)};
  const GemmCall call = Ok(MakeGemmCall(w, ConstantMatrix(kFloat32, 1, w.k, 127), {}));
  EXPECT_EQ(GemmOn(cpu, w, call).FloatAt(0), -127 * 127);
}

}  // namespace
}  // namespace quantd::testing
