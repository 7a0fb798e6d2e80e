// What only a GPU has: plans, the Blackwell path around its GEMM, and running out of memory.

#include <cmath>
#include <cstring>
#include <numeric>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "devices/cuda/discovery.h"
#include "devices/cuda/gemm_job.h"
#include "devices/cuda/gpu_device.h"
#include "devices/cuda/gpu_weight.h"
#include "devices/cuda/quantize.h"
#include "formats/layouts/nvfp4_swizzle.h"
#include "formats/presets.h"
#include "tests/kernels/lifelike.h"
#include "tests/support/devices.h"

namespace quantd::testing {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (Ok(CountGpus()) == 0) GTEST_SKIP() << "no GPU";
  }

  // The GPU posing as sm100, with `kernel` in the place of CUTLASS.
  static std::unique_ptr<Device> AsBlackwell(const Fp4Kernel& kernel,
                                             std::vector<std::string>& notes) {
    Gpu gpu = Ok(Gpu::Open(0, 0));
    gpu.caps.kernel_capability = 100;
    gpu.caps.fp4_kernel = &kernel;
    return Ok(MakeGpuDevice(std::move(gpu), "cuda:0", notes));
  }
};

// The cost model picks one plan, and a different GPU may pick any of the others.
void ExpectEveryCandidatePlanIsRight(int force_capability) {
  Gpu gpu = Ok(Gpu::Open(0, 0));
  if (force_capability != 0) gpu.caps.kernel_capability = force_capability;
  gpu.caps.limits.multiprocessors = 7;  // So that blocks run on from tile to tile.
  for (const MatrixKind& kind : EveryMatrixKind()) {
    const Quantized matrix = MatrixOf(kind, 328, 1400);
    const auto weight = Ok(GpuWeight::Load(gpu, matrix, std::nullopt));
    std::set<std::tuple<bool, int, bool, Pairing, bool, bool, bool, bool>> tried;
    for (const int64_t m : {1, 5, 16, 27, 70, 100, 140, 215, 270, 510}) {
      const Kernel& kernel = *weight->kernel;
      if (!kernel.is_tiled()) continue;
      const GemmCall call = Ok(MakeGemmCall(matrix, Gaussian(kind.float_type, {m, matrix.k}),
                                            {.bias = Gaussian(DType::kFloat32, {matrix.n})}));
      const reference::GemmSample sample(matrix, call, {512, kernel.fp8_sum_inputs});
      GemmJob job = Ok(GemmJob::Create(gpu, *weight, call));
      // Plans do not depend on the decoder, so only the first kind tries them all.
      const bool tries_all = kind.scheme == EveryMatrixKind().front().scheme && !kind.act_order;
      for (const TilePlan& plan :
           CandidatePlans(kernel, weight->slabs, job.kernel_rows(), gpu.caps.limits)) {
        const std::tuple sort(m < 16, plan.tile_tokens, plan.workers > 2, plan.pairing,
                              plan.stream_k, plan.stages_y, plan.exchanges(), plan.shares_weights);
        if (!tried.insert(sort).second && !tries_all) continue;
        FailUnlessOk(job.Replan(plan));
        cudaMemsetAsync(job.y(), 0xFF, 2 * m * matrix.n, gpu.context->stream());
        FailUnlessOk(job.Run(*weight));
        const Tensor y = Ok(job.Result());
        ASSERT_EQ(sample.Check([&](size_t i) { return y.FloatAt(sample.indices()[i]); }),
                  absl::OkStatus())
            << Describe(kind) << ", M = " << m << ": " << Describe(plan);
      }
    }
  }
}

TEST_F(GpuTest, EveryCandidatePlanOfItsOwnKernelsIsRight) { ExpectEveryCandidatePlanIsRight(0); }
TEST_F(GpuTest, EveryCandidatePlanOfTheWarpMainloopIsRight) { ExpectEveryCandidatePlanIsRight(80); }

TEST_F(GpuTest, Fp8SumsOfOneSignAreWithinTwoThousandthsUnderEveryPlan) {
  Gpu gpu = Ok(Gpu::Open(0, 0));
  const GemmOptions options{.out_dtype = DType::kFloat32};
  double worst = 0;
  for (const int64_t k : {128, 4096, 32768}) {
    const Lifelike data = OfOneSign(256, k);
    const Tensor x = Repeated(data.x, 4096);
    for (const SchemeSpec& scheme : {SchemeSpec{"w4afp8"},
                                     {"w4afp8", 128, false},
                                     {"mxfp4afp8"},
                                     {"fp8", kPerChannel},
                                     {"fp8", kFp8BlockSize}}) {
      Trace trace;
      const QuantizeCall rounding = Ok(MakeQuantizeCall({data.w}, {.scheme = scheme}));
      const Quantized matrix = Ok(cuda::Quantize(*gpu.context, rounding, trace)).front().matrix;
      const auto weight = Ok(GpuWeight::Load(gpu, matrix, std::nullopt));
      const Tensor exact = ExactProduct(matrix, data.x, options);
      for (const int64_t m : {1, 32, 64, 100, 256, 1000, 4096}) {
        GemmJob job =
            Ok(GemmJob::Create(gpu, *weight, Ok(MakeGemmCall(matrix, x.Rows(0, m), options))));
        for (const TilePlan& plan :
             CandidatePlans(job.kernel(), weight->slabs, m, gpu.caps.limits)) {
          FailUnlessOk(job.Replan(plan));
          cudaMemsetAsync(job.y(), 0xFF, 4 * m * matrix.n, gpu.context->stream());
          FailUnlessOk(job.Multiply(*weight));
          const double error = WorstRowError(Ok(job.Result()), exact);
          worst = std::max(worst, error);
          ASSERT_LT(error, 2e-3) << job.kernel().name << ", M = " << m << ", K = " << k << ": "
                                 << Describe(plan);
        }
      }
    }
  }
  RecordProperty("worst_error", absl::StrCat(worst));
}

TEST_F(GpuTest, CommonCasesTakeTheFastKernelsOfQuantizeAndDequantize) {
  const Gpu gpu = Ok(Gpu::Open(0, 0));
  for (const DType type : {DType::kFloat16, DType::kBFloat16}) {
    for (const SchemeSpec& scheme : {SchemeSpec{"w4a16"},
                                     {"w4a16", 32, false},
                                     {"w4a8"},
                                     {"w4a8", kPerChannel},
                                     {"w4afp8"},
                                     {"nvfp4"},
                                     {"nvfp4a16"},
                                     {"mxfp4"},
                                     {"w8a16"},
                                     {"fp8"},
                                     {"fp8", kFp8BlockSize},
                                     {"w8a8"}}) {
      for (const std::string method : {"rtn", "mse"}) {
        Trace trace;
        const QuantizeCall plan = Ok(MakeQuantizeCall({Gaussian(type, {64, 4096}, 0.02F)},
                                                      {.scheme = scheme, .method = method}));
        const Quantized matrix = Ok(cuda::Quantize(*gpu.context, plan, trace)).front().matrix;
        EXPECT_TRUE(trace.took_fast_path) << Describe(matrix.scheme);
        Ok(cuda::Dequantize(*gpu.context, matrix, type, trace));
        EXPECT_TRUE(trace.took_fast_path) << Describe(matrix.scheme);
      }
    }
  }
}

TEST_F(GpuTest, SmallCallOfEveryKindIsReplayedFromItsFourthRun) {
  for (const char* name : {"gpu", "gpu_without_pools"}) {
    for (const MatrixKind& kind : EveryMatrixKind()) {
      Resident weight(*TestDevice(name), MatrixOf(kind, 256, 512));
      for (int run = 1; run <= 5; ++run) {
        EXPECT_TRUE(weight.IsRight(Gaussian(kind.float_type, {4, 512})));
        EXPECT_EQ(weight.trace().took_fast_path, run >= 4) << name << ", " << Describe(kind);
      }
    }
  }
}

std::vector<uint8_t> Fetch(const void* data, int64_t size, cudaStream_t stream) {
  std::vector<uint8_t> bytes(size);
  cudaMemcpyAsync(bytes.data(), data, size, cudaMemcpyDeviceToHost, stream);
  cudaStreamSynchronize(stream);
  return bytes;
}

// [rows, k] of code times block scale. Blackwell reads the padding of the scales too.
std::vector<float> DecodeFp4(const void* codes, const void* scales, int rows, int k,
                             cudaStream_t stream) {
  const int blocks = k / kNvfp4GroupSize;
  const std::vector<uint8_t> nibbles = Fetch(codes, int64_t{rows} * k / 2, stream);
  std::vector<uint8_t> swizzled = Fetch(scales, SwizzledScaleBytes(rows, blocks), stream);
  std::vector<float> values(int64_t{rows} * k);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    uint8_t& scale = swizzled[SwizzledScaleIndex(i / k, i % k / kNvfp4GroupSize, blocks)];
    values[i] = DecodeE2m1(LoadNibble(nibbles.data(), i)) * DecodeE4m3(scale);
    if (i % kNvfp4GroupSize == kNvfp4GroupSize - 1) scale = 0;
  }
  EXPECT_EQ(std::ranges::count(swizzled, 0), std::ssize(swizzled)) << "the padding is not zero";
  return values;
}

std::vector<float> FetchFloats(const float* values, int count, float absent, cudaStream_t stream) {
  std::vector<float> floats(count, absent);
  if (values == nullptr) return floats;
  const std::vector<uint8_t> bytes = Fetch(values, count * int64_t{sizeof(float)}, stream);
  std::memcpy(floats.data(), bytes.data(), bytes.size());
  return floats;
}

// Like CUTLASS, it stores elements of one size, in aligned rows.
template <int kElementBytes>
cudaError_t MultiplyOnHost(const Fp4Problem& p, cudaStream_t stream) {
  const Epilogue& e = p.epilogue;
  if (SizeOf(e.dtype) != kElementBytes || e.n * kElementBytes % 16 != 0 ||
      reinterpret_cast<uintptr_t>(e.y) % 16 != 0) {
    return cudaErrorInvalidValue;
  }
  const std::vector<float> x = DecodeFp4(p.x_codes, p.x_scales, e.m, p.k, stream);
  const std::vector<float> w = DecodeFp4(p.w_codes, p.w_scales, e.n, p.k, stream);
  const std::vector<float> channel_scales = FetchFloats(e.channel_scales, e.n, 1, stream);
  const std::vector<float> token_scales = FetchFloats(e.token_scales, e.m, 1, stream);
  const std::vector<float> bias = FetchFloats(e.bias, e.n, 0, stream);
  const Tensor y = Filled(e.dtype, e.m, e.n, [&](int64_t m, int64_t n) {
    const float* row = &x[m * p.k];
    const float sum = std::inner_product(row, row + p.k, &w[n * p.k], 0.0F);
    const float value = sum * channel_scales[n] * token_scales[m] * e.alpha + bias[n];
    return e.rectifies && value < 0 ? 0 : value;
  });
  return cudaMemcpyAsync(e.y, y.bytes().data(), y.bytes().size(), cudaMemcpyHostToDevice, stream);
}

TEST_F(GpuTest, BlackwellPathIsRightAroundItsGemm) {
  std::vector<std::string> notes;
  const Fp4Kernel stand_in{{MultiplyOnHost<2>}, {MultiplyOnHost<2>}, {MultiplyOnHost<4>}};
  const std::unique_ptr<Device> device = AsBlackwell(stand_in, notes);
  EXPECT_THAT(notes, ElementsAre());
  // An N of 12 takes the second pass in 16 bits, but not in float32.
  for (const auto& [m, n, k] :
       {std::tuple(3, 136, 96), {1, 1, 16}, {130, 7, 272}, {5, 12, 64}, {260, 24, 64}}) {
    Resident weight(*device, MatrixOf({{Preset::kNvfp4, 16}}, n, k));
    Tensor x = Gaussian(DType::kBFloat16, {m, k});
    EXPECT_TRUE(weight.IsRight(x, {.bias = Gaussian(DType::kFloat16, {n})}));
    StoreFloat(x.dtype(), x.mutable_data(), 5, QuietNan());
    EXPECT_TRUE(weight.IsRight(x, {.out_dtype = DType::kFloat32, .input_scale = 0.001F}));
    EXPECT_EQ(weight.kernel(), "sm100_nvfp4");
  }
}

TEST_F(GpuTest, KernelThatFailsItsCheckIsSwitchedOffAndThePortableOneTakesOver) {
  std::vector<std::string> notes;
  const Fp4Variant all_zeros{.launch = [](const Fp4Problem& p, cudaStream_t stream) {
    const Epilogue& e = p.epilogue;
    return cudaMemsetAsync(e.y, 0, int64_t{e.m} * e.n * SizeOf(e.dtype), stream);
  }};
  const Fp4Kernel wrong_for_many{{MultiplyOnHost<2>}, all_zeros, {MultiplyOnHost<4>}};
  const std::unique_ptr<Device> device = AsBlackwell(wrong_for_many, notes);
  EXPECT_THAT(device->info().disabled_kernels, ElementsAre("sm100_nvfp4"));
  EXPECT_THAT(notes,
              ElementsAre(HasSubstr(
                  "sm100_nvfp4 failed its check and is switched off; sm80_nvfp4 takes over")));
  Resident weight(*device, MatrixOf({{Preset::kNvfp4, 16}}, 40, 64));
  EXPECT_TRUE(weight.IsRight(Gaussian(DType::kFloat16, {3, 64})));
  EXPECT_EQ(weight.kernel(), "sm80_nvfp4");
}

TEST(LaunchPlanTest, KernelsQuantizeOneTokenThemselvesInTheCommonCases) {
  GpuCaps caps;
  caps.kernel_capability = 90;
  caps.limits = {132, 232448};
  const auto launch = [&](const Scheme& scheme, DType type, int64_t m, int64_t k) {
    const Quantized matrix = MatrixOf({scheme}, 128, k);
    const WeightLayout layout = Ok(PlanWeight(caps, matrix, false)).layout;
    const PackedWeight weight{.kernel = &Kernels()[layout.kernel],
                              .slabs = layout.slabs,
                              .decoding = layout.decoding,
                              .columns = layout.columns};
    const GemmCall call = Ok(MakeGemmCall(matrix, Gaussian(type, {m, k}), {}));
    const TilePlan plan = PlanTiles(*weight.kernel, weight.slabs, m, caps.limits);
    return PlanLaunch(caps, weight, call, m, {.plan = plan});
  };
  const Scheme w4a8{Preset::kW4a8, 128};
  const absl::StatusOr<GemmLaunch> usual = launch(w4a8, DType::kFloat16, 1, 4096);
  if (absl::IsUnimplemented(usual.status())) GTEST_SKIP() << usual.status().message();
  EXPECT_TRUE(Ok(usual).quantizes_x);
  EXPECT_TRUE(Ok(launch({Preset::kW4afp8, 128}, DType::kBFloat16, 1, 8192)).quantizes_x);
  EXPECT_TRUE(Ok(launch({Preset::kFp8, kFp8BlockSize}, DType::kBFloat16, 1, 14336)).quantizes_x);
  EXPECT_FALSE(Ok(launch(w4a8, DType::kFloat16, 1, 14336)).quantizes_x);
  EXPECT_FALSE(Ok(launch(w4a8, DType::kFloat16, 2, 4096)).quantizes_x);
  EXPECT_FALSE(Ok(launch(w4a8, DType::kFloat32, 1, 4096)).quantizes_x);
  caps.kernel_capability = 80;
  EXPECT_TRUE(Ok(launch(w4a8, DType::kFloat16, 1, 4096)).quantizes_x);
  EXPECT_FALSE(Ok(launch(w4a8, DType::kFloat16, 2, 4096)).quantizes_x);
}

TEST(CudaStatusTest, OnlyErrorsThatStickAreUnavailable) {
  for (const cudaError_t error :
       {cudaErrorIllegalAddress, cudaErrorLaunchFailure, cudaErrorECCUncorrectable}) {
    EXPECT_TRUE(
        Fails(cuda::ToStatus(error, "testing"), absl::StatusCode::kUnavailable, {"testing"}));
  }
  EXPECT_TRUE(
      Fails(cuda::ToStatus(cudaErrorLaunchOutOfResources, "testing"), absl::StatusCode::kInternal));
}

TEST_F(GpuTest, RunningOutOfMemoryIsAnErrorAndLeavesTheGpuUsable) {
  const Gpu gpu = Ok(Gpu::Open(0, 0));
  const int64_t before = gpu.context->used_bytes();
  EXPECT_TRUE(Fails(gpu.context->Allocate(int64_t{1} << 46).status(),
                    absl::StatusCode::kResourceExhausted, {"out of memory"}));
  const Tensor x = Gaussian(DType::kFloat32, {100});
  EXPECT_TRUE(SameTensor(
      Ok(gpu.context->Download(Ok(gpu.context->Upload(x.bytes())).get(), x.dtype(), x.shape())),
      x));
  EXPECT_EQ(gpu.context->used_bytes(), before);
}

}  // namespace
}  // namespace quantd::testing
