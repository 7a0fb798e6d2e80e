// The GEMM of every device against the reference, for every kind of matrix.

#include <cmath>
#include <limits>

#include "formats/presets.h"
#include "formats/validate.h"
#include "kernels/cuda/layout/mxfp4.h"
#include "kernels/cuda/plan/kernel_table.h"
#include "tests/kernels/fixture.h"
#include "tests/support/devices.h"

namespace quantd::testing {
namespace {

using enum DType;

class GemmTest : public DeviceTest {
 protected:
  // Runs `body` on a random matrix of each kind.
  template <typename Body>
  static void ForEveryKind(int64_t n, int64_t k, const Body& body) {
    for (const MatrixKind& kind : EveryMatrixKind()) {
      SCOPED_TRACE(Describe(kind));
      Resident weight(device(), MatrixOf(kind, n, k));
      body(weight, kind.float_type, weight.matrix().n, weight.matrix().k);
    }
  }
};

bool QuantizesActivations(const Quantized& matrix) {
  return ActivationTypeOf(matrix.scheme.preset) != ActivationType::kFloat;
}

TEST_P(GemmTest, AnyShapeIsRight) {
  for (const auto& [n, k] : {std::pair(1, 1), {3, 37}, {72, 256}, {136, 96}, {257, 650}}) {
    ForEveryKind(n, k, [](Resident& weight, DType type, int64_t rows, int64_t columns) {
      for (const int64_t m : {1, 9, 17, 65}) {
        EXPECT_TRUE(weight.IsRight(Gaussian(type, {m, columns}), {.bias = Gaussian(type, {rows})}));
      }
    });
  }
}

TEST_P(GemmTest, LongRowsAndManyRowsAreRight) {
  for (const auto& [n, k] : {std::pair(64, 7392), {1152, 256}}) {
    ForEveryKind(n, k, [](Resident& weight, DType type, int64_t, int64_t columns) {
      for (const int64_t m : {2, 32, 130}) {
        EXPECT_TRUE(weight.IsRight(Gaussian(type, {m, columns}), {.out_dtype = kFloat32}));
      }
    });
  }
}

TEST_P(GemmTest, WeightThatWasAcceptedWorksForEveryM) {
  Resident weight(device(), MatrixOf({{Preset::kW4a16, 32}}, 2880, 2880));
  for (const int64_t m : {1, 17, 65, 1025})
    EXPECT_TRUE(weight.IsRight(Gaussian(kFloat16, {m, 2880})));
}

// One product in each sum leaves no room for a tolerance: any wrong code, scale or place shows.
TEST_P(GemmTest, IdentityReturnsEveryWeightExactly) {
  ForEveryKind(136, 272, [](Resident& weight, DType type, int64_t n, int64_t k) {
    const Tensor identity = Filled(type, k, k, [](int64_t i, int64_t j) { return i == j ? 1 : 0; });
    GemmOptions options{.out_dtype = kFloat32};
    // Under this scale the ones are codes as they stand; in NVFP4, 6 times a block scale of 1/8.
    const bool nvfp4 = weight.matrix().scheme.preset == Preset::kNvfp4;
    if (QuantizesActivations(weight.matrix())) options.input_scale = nvfp4 ? 4.0F / 3 : 1;
    const QuantizedView w = weight.matrix().View();
    const Tensor expected = Filled(kFloat32, k, n, [&](int64_t input, int64_t row) {
      const float sum = (nvfp4 ? 0.75F : 1) * GemmOperandAt(w, row, input);
      return sum * ChannelScale(w, row) * options.input_scale.value_or(1) * w.tensor_scale.Apply(1);
    });
    EXPECT_TRUE(SameTensor(weight.Times(identity, options), expected));
    for (int64_t first = 0; first < k; first += 16) {  // Few rows may take another kernel.
      EXPECT_TRUE(
          SameTensor(weight.Times(Rows(identity, first, 16), options), Rows(expected, first, 16)));
    }
  });
}

TEST_P(GemmTest, EveryTypeOfInputAndOutputIsRight) {
  ForEveryKind(40, 300, [](Resident& weight, DType, int64_t n, int64_t k) {
    for (const DType in : {kFloat16, kBFloat16, kFloat32}) {
      for (const DType out : {kFloat16, kBFloat16, kFloat32}) {
        EXPECT_TRUE(
            weight.IsRight(Gaussian(in, {out == in ? 35 : 3, k}),
                           {.bias = Gaussian(in, {n}), .out_dtype = out, .out_scale = -0.3F}));
      }
    }
  });
}

TEST_P(GemmTest, EveryWayToScaleActivationsIsRight) {
  ForEveryKind(40, 300, [](Resident& weight, DType type, int64_t, int64_t k) {
    if (!QuantizesActivations(weight.matrix())) return;
    const Tensor noise = Gaussian(type, {5, k});
    const Tensor x = Filled(type, 5, k, [&](int64_t m, int64_t i) {
      return std::ldexp(noise.FloatAt(m * k + i), -2 * m);
    });
    EXPECT_TRUE(weight.IsRight(x, {.input_scaling = InputScaling::kPerToken}));
    EXPECT_TRUE(weight.IsRight(x, {.input_scaling = InputScaling::kPerTensor}));
    EXPECT_TRUE(weight.IsRight(x, {.input_scale = 0.02F}));
    EXPECT_TRUE(weight.IsRight(x, {.input_scale = 0.0004F}));  // The first row saturates.
    const ActivationType operands = ActivationTypeOf(weight.matrix().scheme.preset);
    if (operands == ActivationType::kNvfp4) return;
    EXPECT_TRUE(weight.IsRight(x, {.input_scaling = InputScaling::kCompressedTensors}));
    if (operands != ActivationType::kE4m3) return;
    EXPECT_TRUE(weight.IsRight(Gaussian(kE4m3, {5, k}, 50)));
    EXPECT_TRUE(weight.IsRight(Gaussian(kE4m3, {5, k}, 50), {.input_scale = 0.02F}));
  });
}

// A GPU divides by a shorter way where that is exact. These lie on both sides of its limits.
TEST_P(GemmTest, ActivationsAndScalesOfAnyMagnitudeAreRight) {
  const Tensor noise = Gaussian(kBFloat16, {3, 256});
  for (const Preset preset : {Preset::kW4afp8, Preset::kNvfp4}) {
    Resident weight(device(), MatrixOf({{preset, preset == Preset::kNvfp4 ? 16 : 128}}, 16, 256));
    for (const int exponent : {-70, -53, -45, 55, 62, 90}) {
      SCOPED_TRACE(exponent);
      const Tensor x = Filled(kBFloat16, 3, 256, [&](int64_t m, int64_t k) {
        return std::ldexp(noise.FloatAt(m * 256 + k), exponent);
      });
      EXPECT_TRUE(weight.IsRight(x, {.out_dtype = kFloat32}));
      EXPECT_TRUE(weight.IsRight(x, {.out_dtype = kFloat32, .input_scale = 0x1p-45F}));
    }
  }
}

// Through an identity matrix, y shows each quantized activation exactly.
TEST_P(GemmTest, EveryFloat16ActivationIsQuantizedAsDefined) {
  constexpr int kSide = 128;
  const Tensor x = Filled(kFloat16, 0x7C00 / kSide, kSide, [](int64_t m, int64_t k) {
    return DecodeFloat16(m * kSide + k * 37 % kSide) * (k % 3 == 0 ? -1.0F : 1.0F);
  });
  const Tensor identity =
      Filled(kFloat16, kSide, kSide, [](int64_t i, int64_t j) { return i == j ? 1 : 0; });
  for (const char* scheme : {"w8a8", "w4afp8", "nvfp4", "fp8"}) {
    Trace trace;
    const QuantizeCall plan = Ok(MakeQuantizeCall({identity}, {.scheme = {.name = scheme}}));
    Resident weight(device(), Ok(device().Quantize(plan, trace)).front().matrix);
    EXPECT_TRUE(weight.IsRight(x, {.out_dtype = kFloat32, .input_scaling = InputScaling::kPerToken},
                               x.size()));
    if (weight.matrix().scheme.preset != Preset::kNvfp4) {
      EXPECT_TRUE(weight.IsRight(
          x, {.out_dtype = kFloat32, .input_scaling = InputScaling::kCompressedTensors}, x.size()));
    }
    for (const float scale : {1e-30F, 3e-4F, 0.7F, 11.0F}) {
      EXPECT_TRUE(weight.IsRight(x, {.out_dtype = kFloat32, .input_scale = scale}, x.size()))
          << scale;
    }
  }
}

TEST_P(GemmTest, LeadingDimensionsAreKeptAlsoWithoutRows) {
  ForEveryKind(24, 64, [](Resident& weight, DType type, int64_t n, int64_t k) {
    EXPECT_EQ(weight.Times(Gaussian(type, {0, k})).shape(), (Shape{0, n}));
    EXPECT_EQ(weight.Times(Gaussian(type, {2, 0, k})).shape(), (Shape{2, 0, n}));
    EXPECT_EQ(weight.Times(Gaussian(type, {k})).shape(), Shape{n});
    EXPECT_TRUE(weight.IsRight(Gaussian(type, {2, 3, k})));
  });
}

TEST_P(GemmTest, NanMakesItsOwnRowNanAndTouchesNoOther) {
  ForEveryKind(136, 200, [](Resident& weight, DType type, int64_t n, int64_t k) {
    const Tensor noise = Gaussian(type, {4, k});
    const auto with = [&](float value) {
      return Filled(type, 4, k, [&](int64_t m, int64_t i) {
        return m == 2 && i == 77 ? value : noise.FloatAt(m * k + i);
      });
    };
    const Tensor clean = weight.Times(with(0));
    const Tensor expected = Filled(type, 4, n, [&](int64_t m, int64_t i) {
      return m == 2 ? QuietNan() : clean.FloatAt(m * n + i);
    });
    EXPECT_TRUE(SameTensor(weight.Times(with(QuietNan())), expected));
    EXPECT_TRUE(weight.IsRight(with(std::numeric_limits<float>::infinity())));
  });
}

TEST_P(GemmTest, ZeroRowsGiveExactZeros) {
  ForEveryKind(24, 160, [](Resident& weight, DType type, int64_t n, int64_t k) {
    EXPECT_TRUE(
        SameTensor(weight.Times(Ok(Tensor::Zeros(type, {3, k}))), Ok(Tensor::Zeros(type, {3, n}))));
    const Tensor y = weight.Times(Filled(type, 2, k, [](int64_t m, int64_t) { return m; }));
    EXPECT_TRUE(SameTensor(Rows(y, 0, 1), Ok(Tensor::Zeros(type, {1, n}))));
  });
}

TEST_P(GemmTest, CallsBiasTakesThePlaceOfTheWeights) {
  const Quantized matrix = MatrixOf({{Preset::kW4a16, 32}}, 20, 64);
  const Tensor own = Gaussian(kFloat32, {20});
  const Tensor other = Gaussian(kFloat32, {20}, 3);
  const Tensor x = Gaussian(kFloat16, {2, 64});
  Resident biased(device(), matrix, own);
  Resident bare(device(), matrix);
  EXPECT_TRUE(SameTensor(biased.Times(x), bare.Times(x, {.bias = own})));
  EXPECT_TRUE(SameTensor(biased.Times(x, {.bias = other}), bare.Times(x, {.bias = other})));
  EXPECT_FALSE(SameTensor(biased.Times(x), bare.Times(x)));
}

TEST_P(GemmTest, ActOrderGroupsMayBeUnevenOrEmpty) {
  Quantized matrix = MatrixOf({{Preset::kW4a16, 128, false}}, 70, 600);
  Tensor groups = Ok(Tensor::Zeros(kInt32, {600}));
  for (int k = 0; k < 600; ++k) groups.mutable_data<int32_t>()[k] = k * k % 7 % 5;  // Never 3.
  matrix.g_idx = groups;
  ASSERT_EQ(Validate(matrix), absl::OkStatus());
  Resident weight(device(), matrix);
  EXPECT_TRUE(weight.IsRight(Gaussian(kFloat16, {5, 600})));
  EXPECT_TRUE(weight.IsRight(Gaussian(kFloat32, {5, 600})));
}

TEST_P(GemmTest, ScalesAtTheEndsOfTheirTypeAreRight) {
  for (const auto& [type, scale] :
       {std::pair(kBFloat16, 1e-8F), {kBFloat16, 1e5F}, {kFloat16, 6e-8F}, {kFloat16, -8e3F}}) {
    Quantized matrix = MatrixOf({{Preset::kW4a16, 32}, type}, 16, 100);
    matrix.scales = Filled(type, 16, 4, [scale](int64_t, int64_t) { return scale; });
    Resident weight(device(), matrix);
    for (const DType in : {kFloat16, kBFloat16, kFloat32}) {
      EXPECT_TRUE(weight.IsRight(Gaussian(in, {2, 100}), {.out_dtype = kFloat32})) << scale;
    }
  }
}

// Row r has the codes 0 to 15 under the r-th of all scales, and x picks them one by one.
Quantized EveryCodeUnder(const MatrixKind& kind, const Tensor& scales, int64_t k) {
  Quantized matrix = MatrixOf(kind, scales.dim(0), k);
  for (int64_t i = 0; i < matrix.codes.size(); ++i) {
    matrix.codes.mutable_data<uint8_t>()[i] = 0x10 + 0x22 * (i % 8);
  }
  matrix.scales = scales;
  FailUnlessOk(Validate(matrix));
  return matrix;
}

TEST_P(GemmTest, EveryCodeTimesEveryNvfp4ScaleIsExact) {
  const Tensor scales =
      Filled(kE4m3, 0x7F, 1, [](int64_t bits, int64_t) { return DecodeE4m3(bits); });
  Quantized matrix = EveryCodeUnder({{Preset::kNvfp4a16, 16}}, scales, 16);
  matrix.tensor_scale.emplace();
  const Tensor expected = Filled(kFloat32, 16, 0x7F, [](int64_t code, int64_t bits) {
    return DecodeE2m1(code) * DecodeE4m3(bits);
  });
  Resident weight(device(), matrix);
  for (const DType type : {kFloat16, kBFloat16}) {
    const Tensor identity =
        Filled(type, 16, 16, [](int64_t i, int64_t j) { return i == j ? 1 : 0; });
    EXPECT_TRUE(SameTensor(weight.Times(identity, {.out_dtype = kFloat32}), expected));
  }
}

TEST_P(GemmTest, EveryCodeTimesEveryMxfp4ScaleIsExact) {
  constexpr int kScales = 253;  // Under the last two, large codes overflow.
  Tensor scales = Ok(Tensor::Zeros(kUInt8, {kScales, 1}));
  for (int e = 0; e < kScales; ++e) scales.mutable_data<uint8_t>()[e] = e;
  Resident weight(device(), EveryCodeUnder({{Preset::kMxfp4, 32}}, scales, 32));
  const Tensor picks =
      Filled(kBFloat16, 16, 32, [](int64_t i, int64_t j) { return i == j ? 1 : 0; });
  const Tensor expected = Filled(kFloat32, 16, kScales, [](int64_t code, int64_t e) {
    return std::ldexp(DecodeE2m1(code), e - 127);
  });
  EXPECT_TRUE(SameTensor(weight.Times(picks, {.out_dtype = kFloat32}), expected));
}

// A [70, 256] matrix of each MXFP4 scheme, with `count` stored exponents from `least` on.
std::vector<Quantized> Mxfp4WithExponents(int least, int count) {
  std::vector<Quantized> matrices;
  for (const Scheme& scheme :
       {Scheme{Preset::kMxfp4, 32}, Scheme{Preset::kMxfp4afp8, 32},
        Scheme{.preset = Preset::kMxfp4afp8, .group_size = 32, .input_group_size = 128}}) {
    Quantized& matrix = matrices.emplace_back(MatrixOf({scheme}, 70, 256));
    for (int64_t i = 0; i < matrix.scales->size(); ++i) {
      matrix.scales->mutable_data<uint8_t>()[i] = least + i * 37 % count;
    }
  }
  return matrices;
}

TEST_P(GemmTest, Mxfp4ScalesThatLieFarApartInARowAreRight) {
  for (const Quantized& matrix : Mxfp4WithExponents(30, 190)) {
    Resident weight(device(), matrix);
    for (const DType type : {kFloat16, kBFloat16, kFloat32}) {
      const Tensor x = Filled(type, 256, 256, [](int64_t i, int64_t j) { return i == j ? 1 : 0; });
      EXPECT_TRUE(weight.IsRight(x, {.out_dtype = kFloat32}, 256 * 70)) << Describe(matrix.scheme);
    }
  }
}

TEST_P(GemmTest, Mxfp4ScalesThatLieFarApartAndTheLargestXGiveFiniteSums) {
  for (const Quantized& matrix : Mxfp4WithExponents(40, 60)) {
    Resident weight(device(), matrix);
    for (const DType type : {kBFloat16, kFloat32}) {
      const Tensor x =
          Filled(type, 3, 256, [](int64_t, int64_t i) { return std::ldexp(64.0F + i % 64, 120); });
      EXPECT_TRUE(weight.IsRight(x, {.out_dtype = kFloat32}, 3 * 70)) << Describe(matrix.scheme);
    }
  }
}

// Blocks of x and of w that are many powers of two apart show a scale from the wrong one.
TEST_P(GemmTest, EachFp8BlockHasItsOwnScales) {
  Quantized matrix = MatrixOf({{Preset::kFp8, kFp8BlockSize}, kFloat32}, 300, 1100);
  matrix.scales = Filled(kFloat32, 3, 9,
                         [](int64_t n, int64_t k) { return std::ldexp(1.1F, -(n + 2 * k) % 7); });
  Resident weight(device(), matrix);
  for (const int64_t m : {3, 20, 300}) {
    const Tensor noise = Gaussian(kBFloat16, {m, matrix.k});
    const Tensor x = Filled(kBFloat16, m, matrix.k, [&](int64_t i, int64_t k) {
      return std::ldexp(noise.FloatAt(i * matrix.k + k), (i + k / kFp8BlockSize) % 5);
    });
    EXPECT_TRUE(weight.IsRight(x, {.out_dtype = kFloat32}));
  }
}

TEST_P(GemmTest, EveryCodeTimesEveryFloat16ScaleRoundsAsDefined) {
  constexpr int kScales = 0x7000;  // All below 8192, beyond which 8 times the scale overflows.
  for (const Scheme& scheme :
       {Scheme{Preset::kW4a16}, Scheme{Preset::kW4afp8}, Scheme{Preset::kW4a8, 128}}) {
    const int64_t k = scheme.preset == Preset::kW4a8 ? 144 : 16;
    // w4a8 has a decoder for scales that stay within int8, and one for those that may not.
    for (const int count : {kScales, int{EncodeFloat16(15.8F)}}) {
      const Tensor scales = Filled(kFloat16, count, GroupCount(scheme, k),
                                   [](int64_t bits, int64_t) { return DecodeFloat16(bits); });
      Resident weight(device(), EveryCodeUnder({scheme}, scales, k));
      GemmOptions options{.out_dtype = kFloat32};
      if (QuantizesActivations(weight.matrix())) options.input_scale = 1;
      const QuantizedView w = weight.matrix().View();
      const Tensor picks =
          Filled(kFloat16, 16, k, [](int64_t i, int64_t j) { return i == j ? 1 : 0; });
      const Tensor expected = Filled(kFloat32, 16, count, [&](int64_t code, int64_t n) {
        return GemmOperandAt(w, n, code) * ChannelScale(w, n) * w.tensor_scale.Apply(1);
      });
      EXPECT_TRUE(SameTensor(weight.Times(picks, options), expected)) << weight.kernel();
    }
  }
}

// Scales below a half have a decoder of their own. Tensor cores may flush subnormal weights.
TEST_P(GemmTest, EveryCodeTimesEveryBFloat16ScaleRoundsAsDefined) {
  const int least = EncodeBFloat16(0x1p-126F);
  for (const float limit : {0.5F, 0.51F, 0x1p124F}) {
    const int count = 2 * (EncodeBFloat16(limit) - least);
    const Tensor scales = Filled(kBFloat16, count, 1, [&](int64_t n, int64_t) {
      return DecodeBFloat16(least + n / 2) * (n % 2 == 0 ? 1.0F : -1.0F);
    });
    Resident weight(device(), EveryCodeUnder({{Preset::kW4a16}, kBFloat16}, scales, 16));
    const QuantizedView w = weight.matrix().View();
    const Tensor picks =
        Filled(kBFloat16, 16, 16, [](int64_t i, int64_t j) { return i == j ? 1 : 0; });
    const Tensor expected = Filled(kFloat32, 16, count, [&](int64_t code, int64_t n) {
      return GemmOperandAt(w, n, code) + 0.0F;
    });
    EXPECT_TRUE(SameTensor(weight.Times(picks, {.out_dtype = kFloat32}), expected)) << limit;
  }
}

TEST_P(GemmTest, LargestInt8SumDoesNotOverflow) {
  constexpr int64_t kLongest = 131072;
  Quantized matrix = MatrixOf({{Preset::kW8a8}}, 2, kLongest);
  matrix.codes = Filled(kInt8, 2, kLongest, [](int64_t n, int64_t) { return n == 0 ? -128 : 127; });
  const Tensor ones = Filled(kFloat16, 1, kLongest, [](int64_t, int64_t) { return 1; });
  EXPECT_TRUE(Resident(device(), matrix).IsRight(ones, {.out_dtype = kFloat32}));
  const Tensor signs = Filled(kFloat16, 4, kLongest, [](int64_t m, int64_t) { return m - 1.5F; });
  EXPECT_TRUE(Resident(device(), matrix).IsRight(signs, {.out_dtype = kFloat32}));
  // Its activations reach -128 too.
  EXPECT_TRUE(Refused(
      MakeGemmCall(matrix, ones, {.input_scaling = InputScaling::kCompressedTensors}).status(),
      {"input_scaling", "131071"}));
}

TEST_P(GemmTest, RepeatedCallGivesIdenticalBytes) {
  Resident weight(device(), MatrixOf({{Preset::kW4a16, 128}}, 256, 16384));
  const Tensor x = Gaussian(kFloat16, {1, 16384});
  const Tensor first = weight.Times(x, {.out_dtype = kFloat32});
  for (int i = 0; i < 200; ++i) {
    ASSERT_TRUE(SameTensor(weight.Times(x, {.out_dtype = kFloat32}), first));
  }
}

TEST_P(GemmTest, UpTo32RowsARowsBitsDependOnNoOtherRow) {
  ForEveryKind(200, 4096, [](Resident& weight, DType type, int64_t, int64_t k) {
    GemmOptions options{.out_dtype = kFloat32};
    if (QuantizesActivations(weight.matrix())) options.input_scaling = InputScaling::kPerToken;
    const Tensor x = Gaussian(type, {32, k});
    const Tensor all = weight.Times(x, options);
    for (const auto& [first, count] : {std::pair(31, 1), {3, 8}, {5, 9}, {11, 17}}) {
      EXPECT_TRUE(SameTensor(weight.Times(Rows(x, first, count), options), Rows(all, first, count)))
          << count;
    }
  });
}

TEST_P(GemmTest, ScratchThatHeldNanChangesNothing) {
  ForEveryKind(136, 96, [](Resident& weight, DType type, int64_t, int64_t k) {
    const Tensor x = Gaussian(type, {3, k});
    const Tensor before = weight.Times(x);
    Tensor garbage = Ok(Tensor::Zeros(type, {70, k}));
    std::fill_n(garbage.mutable_data<uint8_t>(), garbage.size_bytes(), 0x7F);
    weight.Times(garbage);
    EXPECT_TRUE(SameTensor(weight.Times(x), before));
  });
}

TEST_P(GemmTest, TraceNamesTheKernelThatTheTableChose) {
  const DeviceInfo& info = device().info();
  ForEveryKind(16, 128, [&](Resident& weight, DType type, int64_t, int64_t k) {
    for (const int64_t m : {1, 33}) {
      weight.Times(Gaussian(type, {m, k}));
      if (info.compute_capability == 0) {
        EXPECT_THAT(weight.kernel(), ::testing::StartsWith(info.name));
      } else {
        EXPECT_EQ(weight.kernel(),
                  ChooseKernel(weight.matrix().scheme, type, info.kernel_capability,
                               info.disabled_kernels, cuda::Mxfp4ScaleSpread(weight.matrix()))
                      .name);
      }
    }
  });
}

// The weights are as small as a model's, so y fits. A sum of their codes need not.
TEST(CpuGemmTest, LargestActivationsGiveEveryResultThatFits) {
  constexpr int64_t kInputs = 512;
  const Tensor noise = Gaussian(kFloat32, {5, kInputs});
  for (const PresetInfo& info : Presets()) {
    SCOPED_TRACE(info.name);
    Trace trace;
    const QuantizeCall plan = Ok(MakeQuantizeCall({Gaussian(kFloat16, {21, kInputs}, 0.02F)},
                                                  {.scheme = {.name = std::string(info.name)}}));
    Device& cpu = *TestDevice("cpu");
    Resident weight(cpu, Ok(cpu.Quantize(plan, trace)).front().matrix);
    for (const DType type : {kBFloat16, kFloat32}) {
      const Tensor x = Filled(type, 5, kInputs, [&](int64_t m, int64_t k) {
        return std::ldexp(noise.FloatAt(m * kInputs + k), 124 - 6 * m * m);
      });
      EXPECT_TRUE(weight.IsRight(x, {.bias = Gaussian(kFloat32, {21}, 1e30F)}, 5 * 21));
    }
    if (ActivationTypeOf(info.preset) != ActivationType::kE4m3) continue;
    EXPECT_TRUE(weight.IsRight(Gaussian(kE4m3, {5, kInputs}, 50),
                               {.out_dtype = kFloat32, .input_scale = 0x1p118F}, 5 * 21));
  }
}

TEST(CpuGemmTest, SumsThatCancelAreFiniteAndTinyInputsBesideThemKeepTheirBits) {
  constexpr int64_t kInputs = 128;
  constexpr float kTiny = 0x1.234568p-120F;
  Quantized matrix = MatrixOf({{Preset::kW16a16}}, 2, kInputs);
  matrix.codes = Filled(kFloat16, 2, kInputs, [](int64_t n, int64_t k) {
    if (n == 1) return k == 1 ? 1 : 0;
    return k % 16 != 0 ? 0 : k <= kInputs / 2 ? 1 : -1;
  });
  const Tensor x =
      Filled(kFloat32, 1, kInputs, [](int64_t, int64_t k) { return k == 1 ? kTiny : 0x1p126F; });
  const Tensor expected =
      Filled(kFloat32, 1, 2, [](int64_t, int64_t n) { return n == 1 ? kTiny : 0x1p127F; });
  EXPECT_TRUE(SameTensor(Resident(*TestDevice("cpu"), matrix).Times(x), expected));
}

// The reference is the yardstick here; vectors_test.cc checks it against other tools.
QUANTD_TEST_ON_DEVICES(GemmTest, FastDeviceNames());

}  // namespace
}  // namespace quantd::testing
