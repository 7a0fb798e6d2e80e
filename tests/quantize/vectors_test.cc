// Other tools' rules, against those tools' own results and against cases worked out from their
// formulas.

#include "tests/formats/vectors.h"

#include "formats/layouts/layout.h"
#include "kernels/reference/gemm.h"
#include "tests/quantize/fixture.h"

namespace quantd::testing {
namespace {

using enum DType;
using enum Sparsity;
using ::testing::ElementsAre;

struct Golden {
  const char* vector;
  SchemeSpec scheme;
  const char* rule;
  const char* layout;
};

std::vector<Golden> Goldens() {
  return {
      {"awq_channel", {"w4a16", -1}, "autoawq", "awq"},
      {"awq_g128", {"w4a16", 128}, "autoawq", "awq"},
      {"awq_g32", {"w4a16", 32}, "autoawq", "awq"},
      {"gptq4_sym_g128", {"w4a16", 128}, "autogptq", "gptq"},
      {"gptq4_sym_actorder", {"w4a16", 64}, "autogptq", "gptq"},
      {"gptq4_asym_v1", {"w4a16", 32, false}, "autogptq", "gptq"},
      {"gptq4_asym_v2", {"w4a16", 32, false}, "autogptq", "gptq_v2"},
      {"marlin_channel", {"w4a16", -1}, "marlin", "marlin"},
      {"marlin_g128", {"w4a16", 128}, "marlin", "marlin"},
      {"ct_int4_sym_g128", {"w4a16", 128}, "compressed_tensors", "compressed_tensors"},
      {"ct_int4_asym_actorder", {"w4a16", 32, false}, "compressed_tensors", "compressed_tensors"},
      {"ct_int8_w8a8", {"w8a8"}, "compressed_tensors", "compressed_tensors"},
      {"qqq_channel", {"w4a8", -1}, "qqq", "qqq"},
      {"qqq_g128", {"w4a8", 128}, "qqq", "qqq"},
      {"f8i4_channel", {"w4afp8", -1}, "fastdeploy", "fastdeploy"},
      {"f8i4_g128", {"w4afp8", 128}, "fastdeploy", "fastdeploy"},
      {"nvfp4_modelopt_f16", {"nvfp4"}, "modelopt", "modelopt"},
      {"nvfp4_modelopt_bf16", {"nvfp4a16"}, "modelopt", "modelopt"},
      {"nvfp4_trtllm", {"nvfp4"}, "trtllm", "trtllm"},
      {"nvfp4_ct", {"nvfp4"}, "compressed_tensors", "compressed_tensors"},
      {"sparse24_f16", {"w16a16", 0, {}, kTwoOfFour}, "torchao", "cutlass_24"},
      {"sparse24_int8", {"w8a8", 0, {}, kTwoOfFour}, "torchao", "cutlass_24"},
      {"marlin24_channel", {"w4a16", -1, {}, kTwoOfFour}, "torchao", "marlin_24"},
      {"marlin24_g128", {"w4a16", 128, {}, kTwoOfFour}, "torchao", "marlin_24"},
      {"bsr_f16", {"w16a16", 0, {}, kBlock, 64}, "torchao", "bsr"},
      {"bsr_int8", {"w8a8", 0, {}, kBlock, 64}, "torchao", "bsr"},
      {"gptq8_sym_channel", {"w8a16", -1}, "autogptq", "gptq"},
      {"gptq8_asym_v2", {"w8a16", 64, false}, "autogptq", "gptq_v2"},
      {"ct_int8_packed_channel", {"w8a16", -1}, "compressed_tensors", "compressed_tensors"},
      {"marlin24_8bit_g128", {"w8a16", 128, {}, kTwoOfFour}, "torchao", "marlin_24"},
      {"ct_fp8_channel", {"fp8"}, "compressed_tensors", "compressed_tensors"},
      {"ct_fp8_tensor", {"fp8", kPerTensor}, "compressed_tensors", "compressed_tensors"},
      {"ct_fp8_block", {"fp8", 128}, "compressed_tensors", "compressed_tensors"},
      {"fp8_block", {"fp8", 128}, "vllm", "fp8"},
      {"mxfp4_floor", {"mxfp4"}, "torchao", "mxfp4"},
      {"mxfp4_ct", {"mxfp4"}, "compressed_tensors", "compressed_tensors"},
  };
}

Quantized QuantizeGolden(Device& device, const Golden& golden, const Vector& vector) {
  QuantizeOptions options{.scheme = golden.scheme, .rule = golden.rule};
  for (const char* name : {"g_idx", "weight_g_idx"}) {
    if (vector.Has(name)) options.g_idx = vector[name];
  }
  Quantized matrix = QuantizeOn(device, vector["w"], options).matrix;
  if (vector.Has("zero_points")) {  // An input of the vector: FastDeploy's rule makes none.
    const Tensor& points = vector["zero_points"];
    matrix.scheme.symmetric = false;
    matrix.offsets = MatrixOf(kFloat16, matrix.n, points.dim(0), [&](int64_t n, int64_t group) {
      return points.FloatAt(group * matrix.n + n);
    });
  }
  return matrix;
}

std::vector<uint32_t> FirstCodes(const Quantized& matrix, int count) {
  std::vector<uint32_t> codes(count);
  for (int k = 0; k < count; ++k) codes[k] = CodeAt(matrix.View(), 0, k);
  return codes;
}

TEST_P(QuantizeTest, ForeignRulesGiveTheirToolsPackedTensors) {
  for (const Golden& golden : Goldens()) {
    SCOPED_TRACE(golden.vector);
    const Vector vector = LoadVector(golden.vector);
    const Packed packed = Ok(Pack(QuantizeGolden(device(), golden, vector), golden.layout));
    EXPECT_GE(packed.tensors.size(), 2);
    for (const auto& [name, tensor] : packed.tensors) {
      // The vectors have no empty tensors, and their out_scale is an input of their GEMM.
      if (tensor.size() == 0 || name == "out_scale") continue;
      EXPECT_TRUE(SameTensor(tensor, vector[name])) << name;
    }
  }
}

TEST_P(QuantizeTest, DequantizeGivesTheOtherToolsWeights) {
  for (const Golden& golden : Goldens()) {
    SCOPED_TRACE(golden.vector);
    const Vector vector = LoadVector(golden.vector);
    const Quantized matrix = QuantizeGolden(reference(), golden, vector);
    const bool has_dense = vector.Has("dense");
    Tensor expected = vector[vector.Has("dequant") ? "dequant" : has_dense ? "dense" : "w"];
    if (expected.dtype() == kInt8) {
      expected = MatrixOf(vector["scale"].dtype(), matrix.n, matrix.k, [&](int64_t n, int64_t k) {
        return vector["dense"].FloatAt(n * matrix.k + k) * vector["scale"].FloatAt(n);
      });
    }
    EXPECT_TRUE(SameTensor(DequantizeOn(device(), matrix, expected.dtype()), expected));
  }
}

TEST_P(QuantizeTest, PruningToTwoOfFourIsTorchAosAndCountsWhatItDrops) {
  const Vector vector = LoadVector("prune24");
  const QuantizeOptions options{.scheme = {"w16a16", 0, {}, kTwoOfFour}};
  const QuantizeResult result = QuantizeOn(device(), vector["w"], options);
  EXPECT_TRUE(SameTensor(DequantizeOn(device(), result.matrix, kFloat16), vector["w_pruned"]));
  int64_t dropped = 0;
  for (int64_t i = 0; i < vector["w"].size(); ++i) {
    dropped += vector["w"].FloatAt(i) != vector["w_pruned"].FloatAt(i) ? 1 : 0;
  }
  EXPECT_EQ(result.loss.dropped_nonzeros, dropped);

  const QuantizeResult again = QuantizeOn(device(), vector["w_pruned"], options);
  EXPECT_TRUE(SameMatrix(again.matrix, result.matrix));
  EXPECT_EQ(again.loss.dropped_nonzeros, 0);
  EXPECT_EQ(again.loss.max_abs_error, 0);
}

TEST(ActivationsTest, Int8OperandsAndScalesAreTorchAos) {
  for (const char* name : {"qqq_channel", "qqq_g128", "sparse24_int8", "bsr_int8"}) {
    SCOPED_TRACE(name);
    const Vector vector = LoadVector(name);
    const Tensor& x = vector["x"];
    const reference::Activations actual = reference::QuantizeActivations(
        {{.activations = {.type = ActivationType::kInt8, .source = x.dtype()}}, x});
    for (int64_t i = 0; i < x.size(); ++i) {
      ASSERT_EQ(actual.operands[i], vector["x_q"].FloatAt(i)) << i;
      ASSERT_EQ(actual.scales[i / x.dim(1)], vector["x_scale"].FloatAt(i / x.dim(1))) << i;
    }
  }
}

TEST(ActivationsTest, OperandsAndScalesOfCompressedTensorsAreItsOwn) {
  for (const auto& [name, type] : {std::pair("ct_int8_w8a8", ActivationType::kInt8),
                                   {"ct_fp8_channel", ActivationType::kE4m3}}) {
    SCOPED_TRACE(name);
    const Vector vector = LoadVector(name);
    const Tensor& x = vector["x"];
    const reference::Activations actual = reference::QuantizeActivations(
        {{.activations = {type, x.dtype(), InputScaling::kCompressedTensors}}, x});
    for (int64_t i = 0; i < x.size(); ++i) {
      ASSERT_EQ(actual.operands[i], vector["x_q"].FloatAt(i)) << i;
      ASSERT_EQ(actual.scales[i / x.dim(1)], vector["x_scale"].FloatAt(i / x.dim(1))) << i;
    }
  }
}

TEST(ActivationsTest, BlocksOfE4m3AreVllms) {
  const Vector vector = LoadVector("fp8_block");
  const Tensor& x = vector["x"];
  const reference::Activations actual = reference::QuantizeActivations(
      {{.activations = {ActivationType::kE4m3, x.dtype(), InputScaling::kPerBlock}}, x});
  for (int64_t i = 0; i < x.size(); ++i) {
    ASSERT_EQ(actual.operands[i], vector["x_q"].FloatAt(i) * vector["x_scale"].FloatAt(i / 128))
        << i;
  }
}

TEST(ActivationsTest, Nvfp4CodesAndScalesAreModelOpts) {
  for (const char* name : {"nvfp4_modelopt_f16", "nvfp4_modelopt_bf16"}) {
    SCOPED_TRACE(name);
    const Vector vector = LoadVector(name);
    const Tensor& x = vector["x"];
    const ActivationRule rule = {ActivationType::kNvfp4, x.dtype(), InputScaling::kStatic,
                                 vector["input_scale"].FloatAt(0)};
    const reference::Activations actual =
        reference::QuantizeActivations({{.activations = rule}, x});
    for (int64_t i = 0; i < x.size(); ++i) {
      const float code = DecodeE2m1(LoadNibble(vector["x_q"].data<uint8_t>(), i));
      ASSERT_EQ(actual.operands[i], code * vector["x_scale"].FloatAt(i / kNvfp4GroupSize)) << i;
    }
  }
}

TEST_P(QuantizeTest, AutoAwqClipsAOneSidedGroupAndCollapsesAConstantOne) {
  const QuantizeOptions options{.scheme = {"w4a16"}, .rule = "autoawq"};
  const Quantized one_sided = QuantizeOn(device(), RowOf({10, 25}, 2), options).matrix;
  EXPECT_TRUE(SameTensor(DequantizeOn(device(), one_sided), RowOf({10, 15}, 2)));
  const Quantized ones = QuantizeOn(device(), ConstantMatrix(kFloat16, 1, 8, 1), options).matrix;
  EXPECT_EQ(DequantizeOn(device(), ones).FloatAt(0), 15 * 11 * 0x1p-24F);
}

TEST_P(QuantizeTest, SymmetricAutoGptqHalvesTheScaleOfAGroupWithNoNegativeWeight) {
  const Quantized matrix =
      QuantizeOn(device(), RowOf({3, 15}, 2), {.scheme = {"w4a16"}, .rule = "autogptq"}).matrix;
  EXPECT_TRUE(SameTensor(DequantizeOn(device(), matrix), RowOf({3, 7}, 2)));
}

TEST_P(QuantizeTest, OnlyFastDeployRoundsTiesAwayFromZero) {
  const Tensor ties = RowOf({7, 0.5, -0.5, 2.5, -2.5, 1.5, 0.49999997}, 8);
  const auto codes = [&](const char* scheme, const char* rule) {
    return FirstCodes(QuantizeOn(device(), ties, {.scheme = {scheme}, .rule = rule}).matrix, 7);
  };
  EXPECT_THAT(codes("w4afp8", "fastdeploy"), ElementsAre(15, 9, 7, 11, 5, 10, 8));
  EXPECT_THAT(codes("w4a8", "qqq"), ElementsAre(15, 8, 8, 10, 6, 10, 8));
}

TEST_P(QuantizeTest, Nvfp4RulesDifferOnZeroAndTinyBlocks) {
  const Tensor source = MatrixOf(
      kFloat32, 3, 16, [](int64_t n, int64_t) { return std::array{2688.0F, 0.0F, 1e-6F}[n]; });
  const auto scale_bytes = [&](const char* rule) {
    const Quantized matrix =
        QuantizeOn(device(), source, {.scheme = {"nvfp4"}, .rule = rule}).matrix;
    return std::vector(matrix.scales->data<uint8_t>(), matrix.scales->data<uint8_t>() + 3);
  };
  EXPECT_THAT(scale_bytes("modelopt"), ElementsAre(0x7E, 0x38, 0x01));
  EXPECT_THAT(scale_bytes("trtllm"), ElementsAre(0x7E, 0x00, 0x00));
  EXPECT_THAT(scale_bytes("compressed_tensors"), ElementsAre(0x7E, 0x20, 0x20));
}

TEST_P(QuantizeTest, CompressedTensorsGlobalScaleIsOneWhereItOverflowsFloat16) {
  const QuantizeResult result = QuantizeOn(device(), ConstantMatrix(kFloat16, 1, 16, 0.04),
                                           {.scheme = {"nvfp4"}, .rule = "compressed_tensors"});
  EXPECT_EQ(result.matrix.tensor_scale, (TensorScale{1, true}));
}

TEST_P(QuantizeTest, GivenTensorScaleIsInTheRulesConventionAndSaturates) {
  for (const std::string rule : {"quantd", "modelopt", "trtllm", "compressed_tensors"}) {
    SCOPED_TRACE(rule);
    const bool divides = rule == "trtllm" || rule == "compressed_tensors";
    const float given = divides ? 4 : 0.25;
    const Quantized matrix = QuantizeOn(device(), RowOf({1e6, -336}, 16),
                                        {.scheme = {"nvfp4"}, .rule = rule, .tensor_scale = given})
                                 .matrix;
    EXPECT_EQ(matrix.tensor_scale, (TensorScale{given, divides}));
    EXPECT_TRUE(SameTensor(DequantizeOn(device(), matrix), RowOf({672, -336}, 16)));
  }
}

}  // namespace
}  // namespace quantd::testing
