// The codecs against what the original tools wrote.

#include <map>
#include <string>

#include "formats/layouts/layout.h"
#include "formats/sparsity.h"
#include "tests/formats/samples.h"
#include "tests/formats/vectors.h"

namespace quantd::testing {
namespace {

struct Golden {
  std::string file;
  std::string layout;
  std::string scheme;
  std::vector<std::string> tensors;
  std::string prefix;  // Of their names in the file.
};

void PrintTo(const Golden& golden, std::ostream* out) { *out << golden.file; }

std::vector<Golden> Goldens() {
  const std::vector<std::string> awq = {"qweight", "qzeros", "scales"};
  const std::vector<std::string> gptq = {"qweight", "qzeros", "scales", "g_idx"};
  const std::vector<std::string> ct = {"weight_packed", "weight_scale", "weight_shape"};
  const std::vector<std::string> modelopt = {"weight", "weight_scale", "weight_scale_2",
                                             "input_scale"};
  return {
      {"awq_g32", "awq", "w4a16 g32 asymmetric", awq},
      {"awq_g128", "awq", "w4a16 g128 asymmetric", awq},
      {"awq_channel", "awq", "w4a16 per channel asymmetric", awq},
      {"awq_raw_f32", "awq", "w4a16 g64 asymmetric", awq},
      {"awq_g128", "awq_marlin", "w4a16 g128 asymmetric", awq, "marlin_"},
      {"awq_channel", "awq_marlin", "w4a16 per channel asymmetric", awq, "marlin_"},
      {"gptq4_sym_g128", "gptq", "w4a16 g128", gptq},
      {"gptq4_sym_actorder", "gptq", "w4a16 g64", gptq},
      {"gptq4_asym_v1", "gptq", "w4a16 g32 asymmetric", gptq},
      {"gptq4_asym_v2", "gptq_v2", "w4a16 g32 asymmetric", gptq},
      {"gptq4_sym_g128", "gptq_marlin", "w4a16 g128", {"qweight", "scales"}, "marlin_"},
      {"marlin_g128", "marlin", "w4a16 g128", {"B", "s"}},
      {"marlin_channel", "marlin", "w4a16 per channel", {"B", "s"}},
      {"ct_int4_sym_g128", "compressed_tensors", "w4a16 g128", ct},
      {"ct_int4_asym_actorder",
       "compressed_tensors",
       "w4a16 g32 asymmetric",
       {"weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"}},
      {"ct_int8_w8a8", "compressed_tensors", "w8a8", {"weight", "weight_scale"}},
      {"qqq_channel", "qqq", "w4a8 per channel", {"B", "s_channel"}},
      {"qqq_g128", "qqq", "w4a8 g128", {"B", "s_channel", "s_group"}},
      {"f8i4_channel", "fastdeploy", "w4afp8 per channel", {"qweight", "scale", "out_scale"}},
      {"f8i4_g128",
       "fastdeploy",
       "w4afp8 g128 asymmetric",
       {"qweight", "scale", "zero_points", "out_scale"}},
      {"nvfp4_modelopt_f16", "modelopt", "nvfp4", modelopt},
      {"nvfp4_modelopt_bf16", "modelopt", "nvfp4", modelopt},
      {"nvfp4_trtllm", "trtllm", "nvfp4", {"weight", "weight_scale_swizzled", "global_scale"}},
      {"nvfp4_ct",
       "compressed_tensors",
       "nvfp4",
       {"weight_packed", "weight_scale", "weight_global_scale"}},
      {"sparse24_f16", "cutlass_24", "w16a16 2:4", {"values", "meta"}},
      {"sparse24_int8", "cutlass_24", "w8a8 2:4", {"values", "meta", "scale"}},
      {"marlin24_g128", "marlin_24", "w4a16 g128 2:4", {"B_24", "B_meta", "s"}},
      {"marlin24_channel", "marlin_24", "w4a16 per channel 2:4", {"B_24", "B_meta", "s"}},
      {"bsr_f16", "bsr", "w16a16 block 64", {"values", "crow_indices", "col_indices"}},
      {"bsr_int8", "bsr", "w8a8 block 64", {"values", "crow_indices", "col_indices", "scale"}},
      {"gptq8_sym_channel", "gptq", "w8a16 per channel", gptq},
      {"gptq8_sym_channel", "gptq_marlin", "w8a16 per channel", {"qweight", "scales"}, "marlin_"},
      {"gptq8_asym_v2", "gptq_v2", "w8a16 g64 asymmetric", gptq},
      {"ct_int8_packed_channel", "compressed_tensors", "w8a16 per channel", ct},
      {"marlin24_8bit_g128", "marlin_24", "w8a16 g128 2:4", {"B_24", "B_meta", "s"}},
      {"ct_fp8_channel", "compressed_tensors", "fp8 per channel", {"weight", "weight_scale"}},
      {"ct_fp8_tensor", "compressed_tensors", "fp8 per tensor", {"weight", "weight_scale"}},
      {"ct_fp8_block", "compressed_tensors", "fp8 128x128", {"weight", "weight_scale"}},
      {"fp8_block", "fp8", "fp8 128x128", {"weight", "weight_scale_inv"}},
      {"mxfp4_floor", "mxfp4", "mxfp4", {"blocks", "scales"}},
      {"mxfp4_ct", "compressed_tensors", "mxfp4", {"weight_packed", "weight_scale"}},
  };
}

TensorMap Select(const Vector& vector, const std::vector<std::string>& names,
                 const std::string& prefix = "") {
  TensorMap tensors;
  for (const std::string& name : names) tensors[name] = vector[prefix + name];
  return tensors;
}

Quantized Read(const Vector& vector, std::string_view layout) {
  return Ok(Unpack(vector.tensors, layout, {}, {})).matrix;
}

class GoldenTest : public ::testing::TestWithParam<Golden> {
 protected:
  void SetUp() override {
    vector_ = LoadVector(GetParam().file);
    tensors_ = Select(vector_, GetParam().tensors, GetParam().prefix);
    const Shape shape = GetParam().layout == "bsr" ? vector_["w"].shape() : Shape{};
    const Unpacked unpacked = Ok(Unpack(tensors_, GetParam().layout, shape, {}));
    EXPECT_THAT(unpacked.notes, ::testing::IsEmpty());
    matrix_ = unpacked.matrix;
  }

  Vector vector_;
  TensorMap tensors_;
  Quantized matrix_;
};

TEST_P(GoldenTest, UnpacksToTheWeightsOfTheOriginalTool) {
  EXPECT_EQ(Describe(matrix_.scheme), GetParam().scheme);
  if (!vector_.Has("dequant")) {
    const Quantized dense = Densified(matrix_);
    EXPECT_TRUE(SameTensor(dense.codes, vector_[vector_.Has("dense") ? "dense" : "w"]));
    EXPECT_TRUE(SameTensor(Weights(matrix_), Weights(dense)));
    return;
  }
  // FastDeploy applies out_scale to the product and not to the weights.
  if (matrix_.scheme.preset == Preset::kW4afp8) matrix_.tensor_scale.reset();
  EXPECT_TRUE(SameTensor(Weights(matrix_, vector_["dequant"].dtype()), vector_["dequant"]));
}

TEST_P(GoldenTest, PacksToTheBytesOfTheOriginalTool) {
  // Sparse matrices go through the dense form, to check which positions and blocks are kept.
  const Quantized matrix =
      Ok(ToSparse(Densified(matrix_), matrix_.scheme.sparsity, matrix_.scheme.block_size));
  Packed packed = Ok(Pack(matrix, GetParam().layout));
  EXPECT_THAT(packed.notes, ::testing::IsEmpty());
  std::erase_if(packed.tensors, [](const auto& named) { return named.second.size() == 0; });
  EXPECT_EQ(packed.tensors.size(), tensors_.size());
  for (const auto& [name, expected] : tensors_) {
    EXPECT_TRUE(SameTensor(packed.tensors[name], expected)) << name;
  }
}

INSTANTIATE_TEST_SUITE_P(Vectors, GoldenTest, ::testing::ValuesIn(Goldens()), [](const auto& info) {
  return info.param.file + "_as_" + info.param.layout;
});

TEST(GoldenCodesTest, SignedCodesAreOursLessEight) {
  for (const auto& [file, layout] : std::map<std::string, std::string>{
           {"qqq_channel", "qqq"}, {"f8i4_channel", "fastdeploy"}, {"f8i4_g128", "fastdeploy"}}) {
    const Vector vector = LoadVector(file);
    const Quantized matrix = Read(vector, layout);
    const QuantizedView w = matrix.View();
    for (int64_t i = 0; i < w.n * w.k; ++i) {
      ASSERT_EQ(CodeAt(w, i / w.k, i % w.k), vector["q"].FloatAt(i) + 8) << file;
      if (!vector.Has("w_e4m3")) continue;
      ASSERT_EQ(GemmOperandAt(w, i / w.k, i % w.k), vector["w_e4m3"].FloatAt(i)) << file;
    }
  }
}

TEST(GoldenGptqTest, VersionOneZerosThatBorrowAreReadButNotWritten) {
  const Vector vector = LoadVector("gptq4_asym_v1_wrap");
  const Quantized matrix = Read(vector, "gptq");
  EXPECT_TRUE(SameTensor(Weights(matrix, DType::kFloat16), vector["dequant"]));
  EXPECT_TRUE(Refused(Pack(matrix, "gptq").status(), {"zeros[", "is 0", "gptq_v2"}));
}

TEST(GoldenGptqTest, MarlinTakesAnySortingPermutationAndWritesTheStableOne) {
  const Vector vector = LoadVector("gptq4_sym_actorder");
  const Quantized expected = Read(vector, "gptq");
  TensorMap tensors = Select(vector, {"qweight", "scales", "perm", "g_idx"}, "marlin_");
  EXPECT_TRUE(SameMatrix(Ok(Unpack(tensors, "gptq_marlin", {}, {})).matrix, expected));
  tensors.erase("g_idx");
  EXPECT_TRUE(SameMatrix(Ok(Unpack(tensors, "gptq_marlin", {}, {})).matrix, expected));

  std::vector<int32_t> stable;
  for (int32_t group = 0; group < 4; ++group) {
    for (int32_t k = 0; k < expected.k; ++k) {
      if (vector["g_idx"].data<int32_t>()[k] == group) stable.push_back(k);
    }
  }
  Packed packed = Ok(Pack(expected, "gptq_marlin"));
  EXPECT_EQ(packed.tensors.size(), 3);
  EXPECT_TRUE(SameTensor(packed.tensors["perm"], Filled(DType::kInt32, {expected.k}, stable)));
  EXPECT_TRUE(SameTensor(packed.tensors["scales"], vector["marlin_scales"]));
}

TEST(GoldenNvfp4Test, SwizzledScalesHaveZeroPadding) {
  for (const char* file : {"nvfp4_modelopt_f16", "nvfp4_modelopt_bf16"}) {
    const Vector vector = LoadVector(file);
    Packed packed = Ok(Pack(Read(vector, "modelopt"), "trtllm"));
    EXPECT_TRUE(
        SameTensor(packed.tensors["weight_scale_swizzled"], vector["weight_scale_swizzled"]));
  }
}

TEST(GoldenCastTest, EveryTieRoundsAsUpstreamRoundsIt) {
  const Vector vector = LoadVector("casts");
  for (const auto& [type, encode] :
       std::map<std::string, uint8_t (*)(float)>{{"e2m1", EncodeE2m1}, {"e4m3", EncodeE4m3}}) {
    const Tensor& in = vector[type + "_in"];
    for (int64_t i = 0; i < in.size(); ++i) {
      EXPECT_EQ(encode(in.FloatAt(i)), vector[type + "_code"].data<uint8_t>()[i])
          << type << " of " << in.FloatAt(i);
    }
  }
}

}  // namespace
}  // namespace quantd::testing
