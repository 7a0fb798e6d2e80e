// Every kernel on data like real activations, against bounds that depend on neither the data nor K.

#include <cmath>

#include "formats/presets.h"
#include "kernels/cuda/plan/kernel_table.h"
#include "tests/kernels/lifelike.h"
#include "tests/support/devices.h"

namespace quantd::testing {
namespace {

class AccuracyTest : public DeviceTest {};
QUANTD_TEST_ON_DEVICES(AccuracyTest, FastDeviceNames());

// One for each kernel of a GPU.
std::vector<SchemeSpec> SchemeOfEachKernel() {
  std::vector<SchemeSpec> schemes = {
      {"w4a8", kPerChannel}, {"w4afp8", 128, false}, {"fp8", kPerChannel}, {"fp8", kFp8BlockSize}};
  for (const PresetInfo& info : Presets()) {
    const std::string name(Name(info.preset));
    if (info.preset != Preset::kFp8) schemes.push_back({name});
    for (const Sparsity sparsity : info.sparsities) {
      schemes.push_back({.name = name, .sparsity = sparsity});
    }
  }
  return schemes;
}

Quantized Rounded(const Tensor& w, const SchemeSpec& scheme) {
  Trace trace;
  const QuantizeCall plan = Ok(MakeQuantizeCall({w}, {.scheme = scheme}));
  return Ok(TestDevice("cpu")->Quantize(plan, trace)).front().matrix;
}

GemmOptions RowByRow(const Quantized& matrix) {
  GemmOptions options{.out_dtype = DType::kFloat32};
  if (matrix.scheme.preset == Preset::kNvfp4) options.input_scaling = InputScaling::kPerToken;
  return options;
}

TEST_P(AccuracyTest, SumsThatDoNotCancelKeepAFixedRelativeBound) {
  for (const int64_t k : {1024, 32768}) {
    for (const Lifelike& data : EveryLifelike(64, k)) {
      const Tensor x = Repeated(data.x, GetParam() == "cpu" ? 7 : 300);
      for (const SchemeSpec& scheme : SchemeOfEachKernel()) {
        Resident weight(device(), Rounded(data.w, scheme));
        const GemmOptions options = RowByRow(weight.matrix());
        const Tensor exact = ExactProduct(weight.matrix(), data.x, options);
        for (const int64_t m : {int64_t{2}, x.dim(0)}) {
          const double error = WorstRowError(weight.Times(x.Rows(0, m), options), exact);
          EXPECT_LT(error, Fp8SumInputs(weight.kernel()) > 0 ? 2e-3 : 3e-4)
              << weight.kernel() << " on data " << data.name << ", M = " << m << ", K = " << k;
        }
      }
    }
  }
}

TEST_P(AccuracyTest, ActivationsOfEverySizeLoseTheSameShare) {
  const Tensor w = Gaussian(DType::kFloat16, {64, 256});
  const Tensor noise = Gaussian(DType::kFloat32, {4, 256});
  for (const SchemeSpec& scheme : SchemeOfEachKernel()) {
    Resident weight(device(), Rounded(w, scheme));
    if (ActivationTypeOf(weight.matrix().scheme.preset) == ActivationType::kFloat) continue;
    const QuantizedView view = weight.matrix().View();
    const auto error_at = [&](DType type, int exponent) {
      const Tensor x = Filled(type, 4, 256, [&](int64_t m, int64_t k) {
        return std::ldexp(noise.FloatAt(m * 256 + k), exponent);
      });
      const Tensor unrounded = Filled(DType::kFloat32, 4, 64, [&](int64_t m, int64_t n) {
        double sum = 0;
        for (int64_t k = 0; k < 256; ++k) {
          sum += double{x.FloatAt(m * 256 + k)} * DequantizedAt(view, n, k);
        }
        return static_cast<float>(sum);
      });
      return WorstRowError(weight.Times(x, {.out_dtype = DType::kFloat32}), unrounded);
    };
    const double usual = error_at(DType::kBFloat16, 0);
    for (const auto& [type, exponent] : {std::pair(DType::kFloat16, -14),
                                         {DType::kFloat16, -20},
                                         {DType::kBFloat16, -17},
                                         {DType::kBFloat16, -90},
                                         {DType::kFloat32, -20},
                                         {DType::kFloat32, -90}}) {
      EXPECT_LT(error_at(type, exponent), 1.5 * usual)
          << Describe(view.scheme) << ", " << Name(type) << " near 2^" << exponent;
    }
  }
}

TEST_P(AccuracyTest, TorchaosFloorUnderTheScaleAppliesWhereItIsAskedFor) {
  Resident weight(device(), MatrixOf({{Preset::kW8a8}}, 8, 64));
  const Tensor x = Filled(DType::kFloat32, 1, 64, [](int64_t, int64_t) { return 4e-6F; });
  const Tensor zeros = Ok(Tensor::Zeros(DType::kFloat32, {1, 8}));
  EXPECT_TRUE(SameTensor(weight.Times(x, {.input_scaling = InputScaling::kTorchao}), zeros));
  EXPECT_FALSE(SameTensor(weight.Times(x), zeros));
  const Tensor usual = Gaussian(DType::kFloat16, {3, 64});
  EXPECT_TRUE(SameTensor(weight.Times(usual, {.input_scaling = InputScaling::kTorchao}),
                         weight.Times(usual)));
}

}  // namespace
}  // namespace quantd::testing
