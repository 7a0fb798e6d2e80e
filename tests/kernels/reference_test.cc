// The checks themselves: that they fail a wrong kernel.

#include <sstream>

#include "devices/host/host_device.h"
#include "devices/self_test.h"
#include "formats/validate.h"
#include "tests/kernels/fixture.h"

namespace quantd::testing {
namespace {

using ::testing::HasSubstr;

TEST(RandomMatrixTest, EveryKindIsValid) {
  for (const MatrixKind& kind : EveryMatrixKind()) {
    for (const int64_t k : {1, 37, 650}) {
      EXPECT_EQ(Validate(MatrixOf(kind, 9, k)), absl::OkStatus()) << Describe(kind);
    }
  }
}

// Whether a product with `wrong` passes as one with `right`.
bool Passes(const Quantized& right, const Quantized& wrong, DType type,
            std::string_view kernel = {}) {
  const std::unique_ptr<Device> cpu = MakeCpuDevice();
  const Tensor x = Gaussian(type, {kernel.empty() ? 16 : 130, right.k});
  const GemmOptions options{.out_dtype = DType::kFloat32};
  return reference::CheckGemm(right, Ok(MakeGemmCall(right, x, options)),
                              Resident(*cpu, wrong).Times(x, options),
                              {.fp8_sum_inputs = Fp8SumInputs(kernel)})
      .ok();
}

TEST(CheckGemmTest, OneSwappedPairOfNibblesFails) {
  for (const MatrixKind& kind : EveryMatrixKind()) {
    Quantized right = MatrixOf(kind, 1, 2048);
    // The byte with the sign of a 16-bit code, and the largest scale of those that spread widely.
    right.codes.mutable_data<uint8_t>()[1] = 0x2D;
    if (right.tensor_scale) StoreFloat(right.float_type(), right.scales->mutable_data(), 0, 48);
    Quantized wrong = right;
    wrong.codes = Ok(right.codes.Clone());
    wrong.codes.mutable_data<uint8_t>()[1] = 0xD2;
    EXPECT_TRUE(Passes(right, right, kind.float_type)) << Describe(kind);
    EXPECT_FALSE(Passes(right, wrong, kind.float_type)) << Describe(kind);
  }
}

TEST(CheckGemmTest, Fp8BoundsFailOneSwappedPairOfNibblesAndOneDoubledScale) {
  Quantized right = MatrixOf({{Preset::kW4afp8, 128, false}}, 1, 2048);
  right.codes.mutable_data<uint8_t>()[1] = 0x2D;
  StoreFloat(right.float_type(), right.scales->mutable_data(), 0, 48);
  Quantized swapped = right;
  swapped.codes = Ok(right.codes.Clone());
  swapped.codes.mutable_data<uint8_t>()[1] = 0xD2;
  Quantized doubled = right;
  doubled.scales = Ok(right.scales->Clone());
  StoreFloat(right.float_type(), doubled.scales->mutable_data(), 0, 96);
  EXPECT_TRUE(Passes(right, right, DType::kFloat16, "sm90_w4afp8"));
  EXPECT_FALSE(Passes(right, swapped, DType::kFloat16, "sm90_w4afp8"));
  EXPECT_FALSE(Passes(right, doubled, DType::kFloat16, "sm90_w4afp8"));
}

TEST(CheckGemmTest, Fp8BoundForSquaresFailsOneWrongCodeAndOneScaleThatIsATenthOff) {
  Quantized right = MatrixOf({{Preset::kFp8, kFp8BlockSize}, DType::kFloat32}, 1, 2048);
  right.codes.mutable_data<uint8_t>()[1] = 0x65;
  Quantized swapped = right;
  swapped.codes = Ok(right.codes.Clone());
  swapped.codes.mutable_data<uint8_t>()[1] = 0x56;
  Quantized scaled = right;
  scaled.scales = Ok(right.scales->Clone());
  scaled.scales->mutable_data<float>()[5] *= 1.1F;
  EXPECT_TRUE(Passes(right, right, DType::kFloat16, "sm90_fp8_squares"));
  EXPECT_FALSE(Passes(right, swapped, DType::kFloat16, "sm90_fp8_squares"));
  EXPECT_FALSE(Passes(right, scaled, DType::kFloat16, "sm90_fp8_squares"));
}

TEST(CheckGemmTest, OneScaleThatIsOffByOneInItsLastPlaceFails) {
  const Quantized right = MatrixOf({{Preset::kW4a16, 128}}, 1, 512);
  Quantized wrong = right;
  wrong.scales = Ok(right.scales->Clone());
  ++wrong.scales->mutable_data<uint16_t>()[2];
  EXPECT_FALSE(Passes(right, wrong, DType::kFloat16));
}

// A CPU whose products with w4a8 are off by a hundredth with experts, or else by a thousandth.
class FaultyDevice : public Device {
 public:
  explicit FaultyDevice(bool only_with_experts = false) : only_with_experts_(only_with_experts) {}

  const DeviceInfo& info() const override { return info_; }
  int64_t memory_used_bytes() const override { return 0; }
  absl::StatusOr<std::vector<QuantizeResult>> Quantize(const QuantizeCall& plan,
                                                       Trace& trace) override {
    return cpu_->Quantize(plan, trace);
  }
  absl::StatusOr<Tensor> Dequantize(const Quantized& matrix, DType dtype, Trace& trace) override {
    return cpu_->Dequantize(matrix, dtype, trace);
  }
  absl::StatusOr<std::unique_ptr<ResidentWeight>> Load(const Quantized& matrix,
                                                       const std::optional<Tensor>& bias,
                                                       Trace& trace) override {
    faulty_ = matrix.scheme.preset == Preset::kW4a8 && (matrix.experts > 0 || !only_with_experts_);
    return cpu_->Load(matrix, bias, trace);
  }
  absl::StatusOr<ChainResult> Chain(std::span<const ResidentWeight* const> weights,
                                    const ChainCall& call, CheckWanted wanted,
                                    Trace& trace) override {
    ChainCall skewed = call;
    if (faulty_) skewed.params.layers[0].products[0].alpha *= call.expert_ids ? 1.01F : 1.001F;
    return cpu_->Chain(weights, skewed, wanted, trace);
  }

 private:
  std::unique_ptr<Device> cpu_ = MakeCpuDevice();
  DeviceInfo info_ = {.kernel_capability = 80};
  bool only_with_experts_;
  bool faulty_ = false;
};

TEST(SelfTestTest, StartUpCheckFailsTheFaultyKernelAlone) {
  for (const bool only_with_experts : {false, true}) {
    FaultyDevice device(only_with_experts);
    for (const Kernel& kernel : Kernels()) {
      EXPECT_EQ(CheckKernel(kernel, 80, {}, LoaderOf(device)).ok(), kernel.name != "sm80_w4a8")
          << kernel.name;
    }
  }
}

TEST(SelfTestTest, ReportSaysWhatFailedAndWhere) {
  FaultyDevice device;
  std::ostringstream report;
  EXPECT_FALSE(RunSelfTest(device, report));
  EXPECT_THAT(report.str(), HasSubstr("FAILED: w4a8 per channel with M=1, N=1, K=1: y[0, 0] is"));
  const size_t kinds = EveryMatrixKind().size();
  EXPECT_THAT(report.str(), HasSubstr(std::to_string(kinds - 3) + " of " + std::to_string(kinds)));
}

}  // namespace
}  // namespace quantd::testing
