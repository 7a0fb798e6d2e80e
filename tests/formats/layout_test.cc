#include "formats/layouts/layout.h"

#include <random>
#include <set>

#include "absl/strings/str_split.h"
#include "formats/validate.h"
#include "tests/formats/samples.h"

namespace quantd::testing {
namespace {

using enum DType;
using enum Sparsity;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

TensorMap Tensors(const Quantized& matrix, std::string_view layout) {
  return Ok(Pack(matrix, layout)).tensors;
}

Quantized Read(const TensorMap& tensors, std::string_view layout, const SchemeSpec& hint = {}) {
  return Ok(Unpack(tensors, layout, {}, hint)).matrix;
}

absl::Status ReadStatus(const TensorMap& tensors, std::string_view layout,
                        const SchemeSpec& hint = {}) {
  return Unpack(tensors, layout, {}, hint).status();
}

// Matrices of every scheme, with shapes that suit some layouts and not others.
std::vector<Quantized> Assortment() {
  std::vector<Quantized> all;
  for (const int group_size : {32, 64, 128, kPerChannel}) {
    all.push_back(Sample({"w4a16", group_size}, 256, 256));
    all.push_back(Sample({"w4a16", group_size, false}, 192, 384, kBFloat16));
  }
  all.push_back(Sample({"w4a16", 32, false}, 24, 104, kFloat32));
  all.push_back(Sample({"w4a16", kPerChannel, false}, 13, 77));
  all.push_back(WithActOrder(Sample({"w4a16", 64}, 64, 256)));
  all.push_back(WithActOrder(Sample({"w4a16", 32, false}, 8, 72)));
  for (const int group_size : {128, kPerChannel}) {
    all.push_back(Sample({"w4a8", group_size}, 192, 256));
    all.push_back(Sample({"w4afp8", group_size}, 192, 256));
    all.push_back(Sample({"w4a16", group_size, true, kTwoOfFour}, 128, 384));
  }
  all.push_back(Sample({"w4a8"}, 128, 64));
  all.push_back(Sample({"w4afp8", 128, false}, 64, 384));
  all.push_back(Sample({"w4afp8", 128, false}, 64, 128));
  all.push_back(Sample({"nvfp4"}, 136, 96));
  all.push_back(Sample({"nvfp4a16"}, 1, 16));
  all.push_back(Sample({"w8a8"}, 5, 7, kBFloat16));
  all.push_back(Sample({"w8a16"}, 64, 256));
  all.push_back(Sample({"w8a16", kPerChannel, false}, 13, 77, kBFloat16));
  all.push_back(Sample({"w8a16"}, 3, 2));
  all.push_back(WithActOrder(Sample({"w8a16", 32, false}, 8, 96)));
  all.push_back(Sample({"w8a16", 128, true, kTwoOfFour}, 128, 256));
  for (const int group_size : {kPerChannel, kPerTensor, 128}) {
    all.push_back(Sample({"fp8", group_size}, 130, 200, kFloat32));
    all.push_back(Sample({"fp8", group_size}, 5, 7, kFloat32));
  }
  all.push_back(Sample({"mxfp4"}, 3, 96));
  for (const char* name : {"w8a8", "w16a16"}) {
    all.push_back(Sample({.name = name, .sparsity = kTwoOfFour}, 160, 192, kBFloat16));
    all.push_back(Sample({.name = name, .sparsity = kBlock, .block_size = 16}, 48, 80));
  }
  for (Quantized& matrix : all) {
    if (matrix.tensor_scale) matrix.tensor_scale->value = 0.25F;  // Inverts exactly.
  }
  return all;
}

std::set<std::string_view> AllLayouts() {
  std::set<std::string_view> names;
  for (const PresetInfo& info : Presets()) {
    for (const std::string_view name : LayoutsOf(info.preset)) names.insert(name);
  }
  return names;
}

TEST(LayoutTest, EachSchemeListsItsLayouts) {
  EXPECT_THAT(LayoutsOf(Preset::kW4a16),
              ElementsAre("awq", "gptq", "gptq_v2", "compressed_tensors", "marlin", "gptq_marlin",
                          "awq_marlin", "marlin_24"));
  EXPECT_THAT(LayoutsOf(Preset::kW4a8), ElementsAre("qqq"));
  EXPECT_THAT(LayoutsOf(Preset::kW4afp8), ElementsAre("fastdeploy"));
  EXPECT_THAT(LayoutsOf(Preset::kNvfp4a16),
              ElementsAre("compressed_tensors", "modelopt", "trtllm"));
  EXPECT_THAT(LayoutsOf(Preset::kW8a8), ElementsAre("compressed_tensors", "cutlass_24", "bsr"));
  EXPECT_THAT(LayoutsOf(Preset::kW16a16), ElementsAre("cutlass_24", "bsr"));
  EXPECT_THAT(LayoutsOf(Preset::kW8a16),
              ElementsAre("gptq", "gptq_v2", "compressed_tensors", "gptq_marlin", "marlin_24"));
  EXPECT_THAT(LayoutsOf(Preset::kFp8), ElementsAre("compressed_tensors", "modelopt", "fp8"));
  EXPECT_THAT(LayoutsOf(Preset::kMxfp4), ElementsAre("compressed_tensors", "mxfp4"));
}

TEST(LayoutTest, EveryPackRoundTripsOrNamesExactlyTheLayoutsThatDo) {
  std::set<std::string_view> exercised;
  for (const Quantized& matrix : Assortment()) {
    SCOPED_TRACE(Describe(matrix.scheme) + " " + ShapeText({{matrix.n, matrix.k}}));
    std::set<std::string> accepting;
    std::vector<std::string> refusals;
    for (const std::string_view layout : AllLayouts()) {
      const absl::StatusOr<Packed> packed = Pack(matrix, layout);
      if (!packed.ok()) {
        EXPECT_TRUE(Refused(packed.status(), {layout}));
        refusals.emplace_back(packed.status().message());
        continue;
      }
      accepting.emplace(layout);
      exercised.insert(layout);
      const Shape shape = layout == "bsr" ? Shape{matrix.n, matrix.k} : Shape{};
      const SchemeSpec hint = {.name = std::string(Name(matrix.scheme.preset))};
      Quantized back = Ok(Unpack(packed->tensors, layout, shape, hint)).matrix;
      if (back.tensor_scale) back.tensor_scale = TensorScale{back.tensor_scale->Apply(1)};
      EXPECT_TRUE(SameMatrix(back, matrix)) << layout;
    }
    for (const std::string& message : refusals) {
      const std::set<std::string> advised =
          absl::StrSplit(message.substr(message.rfind("; use ") + 6), " or ");
      EXPECT_EQ(advised, accepting) << message;
    }
  }
  EXPECT_EQ(exercised, AllLayouts());
}

TEST(PackTest, RefusalsNameTheirCause) {
  const auto pack = [](const Quantized& m, const char* layout) { return Pack(m, layout).status(); };
  const Quantized plain = Sample({"w4a16", 64}, 256, 128);
  EXPECT_TRUE(Refused(pack(plain, "gguf\n"), {"\"gguf\\n\"", "awq", "bsr"}));
  EXPECT_TRUE(Refused(pack(plain, "qqq"), {"is for w4a8"}));
  EXPECT_TRUE(Refused(pack(plain, "marlin_24"), {"dense", "only 2:4"}));
  EXPECT_TRUE(Refused(pack(plain, "marlin"), {"group size is 64", "gptq_marlin"}));
  EXPECT_TRUE(Refused(pack(WithActOrder(plain), "awq"), {"act-order", "gptq"}));
  EXPECT_TRUE(Refused(pack(Sample({"w4a16", 64, false}, 64, 128), "gptq_marlin"),
                      {"zero points", "awq_marlin"}));
  EXPECT_TRUE(Refused(pack(Sample({"w4a16"}, 12, 128), "awq"), {"N = 12", "multiple of 8"}));
  EXPECT_TRUE(Refused(pack(Sample({"w4a8"}, 64, 64), "qqq"), {"K of 128, or", "no layout"}));
  EXPECT_TRUE(Refused(pack(Sample({"w4afp8", kPerChannel, false}, 64, 256), "fastdeploy"),
                      {"offsets only for groups"}));
  EXPECT_TRUE(
      Refused(pack(Sample({.name = "w16a16", .sparsity = kTwoOfFour}, 72, 256), "cutlass_24"),
              {"N = 72", "no layout"}));
}

TEST(PackTest, ShortLastGroupIsHeldByGptqAloneAndRefusalsNameKAndG) {
  const Quantized matrix = Sample({"w4a16", 128}, 64, 7392);
  for (const char* layout : {"awq", "compressed_tensors", "marlin", "gptq_marlin", "awq_marlin"}) {
    EXPECT_TRUE(Refused(Pack(matrix, layout).status(), {"K = 7392", "G = 128", "use gptq"}));
  }
  TensorMap tensors = Tensors(matrix, "gptq");
  tensors.erase("g_idx");
  const Unpacked unpacked = Ok(Unpack(tensors, "gptq", {}, {}));
  EXPECT_TRUE(SameMatrix(unpacked.matrix, matrix));
  EXPECT_THAT(unpacked.notes, ElementsAre(HasSubstr("taken to be 128")));
}

TEST(PackTest, ScalesChangeTypeOnlyIfNoWeightChanges) {
  Quantized matrix = Sample({"w4a16"}, 256, 256, kBFloat16);
  // The last is exact in float16, but three times it rounds differently in the two types.
  for (const float scale : {1e-8F, 1e5F, 1.9921875F}) {
    matrix.scales = Floats(kBFloat16, {256, 2}, {0.5F, scale});
    EXPECT_TRUE(Refused(Pack(matrix, "marlin").status(), {"bfloat16", "scales[0, 1]", "awq"}));
    EXPECT_TRUE(SameMatrix(Read(Tensors(matrix, "gptq"), "gptq"), matrix));
  }
  matrix.scales = Floats(kBFloat16, {256, 2}, {0.5F, 0.375F});
  const Packed packed = Ok(Pack(matrix, "marlin"));
  EXPECT_THAT(packed.notes, ElementsAre(HasSubstr("converted to float16")));
  EXPECT_TRUE(SameTensor(Weights(Read(packed.tensors, "marlin")), Weights(matrix)));
}

TEST(PackTest, NeutralZerosAndGroupIndexFitLayoutsThatLackThem) {
  const Quantized plain = Sample({"w4a16"}, 256, 256);
  Quantized spelled = plain;
  spelled.scheme.symmetric = false;
  spelled.zeros = Filled<uint8_t>(kUInt8, {256, 2}, {8});
  EXPECT_TRUE(SameMatrix(Read(Tensors(spelled, "awq"), "awq", {.symmetric = false}), spelled));
  spelled.g_idx = Tensors(plain, "gptq")["g_idx"];
  for (const char* layout : {"marlin", "awq", "gptq_marlin", "compressed_tensors"}) {
    EXPECT_TRUE(SameMatrix(Read(Tensors(spelled, layout), layout), plain)) << layout;
  }
}

TEST(PackTest, GroupsOfUnequalSizeSurviveGptqMarlin) {
  Quantized matrix = Sample({"w4a16", 32}, 64, 128);
  matrix.g_idx = Filled<int32_t>(kInt32, {128}, {3, 0, 0, 1, 0});
  EXPECT_TRUE(SameMatrix(Read(Tensors(matrix, "gptq_marlin"), "gptq_marlin"), matrix));
}

TEST(PackTest, OnlyNvfp4MayRoundATensorScaleAndSaysSo) {
  Quantized nvfp4 = Sample({"nvfp4"}, 4, 32);
  nvfp4.input_scale = TensorScale{0.5F};
  Packed packed = Ok(Pack(nvfp4, "compressed_tensors"));
  EXPECT_EQ(packed.tensors["weight_global_scale"].FloatAt(0), 1 / 0.3F);
  EXPECT_EQ(Read(packed.tensors, "compressed_tensors").input_scale, (TensorScale{2, true}));
  EXPECT_THAT(packed.notes, ElementsAre(AllOf(HasSubstr("inverted"), HasSubstr("rounding")),
                                        HasSubstr("input_scale was inverted")));
  EXPECT_THAT(Ok(Pack(nvfp4, "modelopt")).notes, IsEmpty());
  EXPECT_THAT(Ok(Pack(nvfp4, "trtllm")).notes.front(), HasSubstr("input_scale was left out"));
  nvfp4.tensor_scale = TensorScale{1e-44F};
  EXPECT_TRUE(Refused(Pack(nvfp4, "trtllm").status(), {"inverse", "use modelopt"}));

  Quantized fp8 = Sample({"w4afp8"}, 64, 128);
  EXPECT_EQ(Tensors(fp8, "fastdeploy")["out_scale"].FloatAt(0), 1);
  fp8.tensor_scale = TensorScale{4, true};
  EXPECT_EQ(Tensors(fp8, "fastdeploy")["out_scale"].FloatAt(0), 0.25F);
  fp8.tensor_scale = TensorScale{3, true};
  EXPECT_TRUE(Refused(Pack(fp8, "fastdeploy").status(), {"inverse of 3"}));
}

TEST(UnpackTest, FastDeploysScalesMayBeBFloat16OrOnlyLabelledSo) {
  TensorMap halves = Tensors(Sample({"w4afp8", 128, false}, 64, 256), "fastdeploy");
  halves["scale"] = Filled<uint16_t>(DType::kFloat16, {2, 64}, {0x5400, 0x4E00, 0x3800});
  halves["zero_points"] = Filled<uint16_t>(DType::kFloat16, {2, 64}, {0xC200, 0x3C00});
  TensorMap relabelled = halves;
  TensorMap rounded = halves;
  for (const char* name : {"scale", "zero_points"}) {
    const Tensor& half = halves.at(name);
    relabelled[name] = Ok(Tensor::Wrap(DType::kBFloat16, half.shape(), half.bytes(), nullptr));
    rounded[name] = Ok(half.Cast(DType::kBFloat16));
  }
  EXPECT_TRUE(SameMatrix(Read(relabelled, "fastdeploy"), Read(halves, "fastdeploy")));
  EXPECT_TRUE(SameMatrix(Read(rounded, "fastdeploy"), Read(halves, "fastdeploy")));
}

TEST(UnpackTest, GptqVersionsSpellTheZeroPointEightDifferently) {
  for (const auto& [layout, word] : {std::pair{"gptq", 0x77777777U}, {"gptq_v2", 0x88888888U}}) {
    const Quantized matrix = Read({{"qweight", Filled<uint32_t>(kInt32, {4, 8}, {0x88888888})},
                                   {"qzeros", Filled<uint32_t>(kInt32, {1, 1}, {word})},
                                   {"scales", Floats(kFloat16, {1, 8}, {3})}},
                                  layout);
    EXPECT_TRUE(matrix.scheme.symmetric);
    EXPECT_TRUE(SameTensor(Weights(matrix), Floats(kFloat32, {8, 32}, {0})));
  }
}

TEST(UnpackTest, BothNvfp4ConventionsGiveTheSameWeights) {
  const Quantized m = Sample({"nvfp4"}, 4, 32);
  const TensorMap tensors = {{"weight", m.codes},
                             {"weight_packed", m.codes},
                             {"weight_scale", *m.scales},
                             {"weight_scale_2", Floats(kFloat32, {}, {0.25F})},
                             {"weight_global_scale", Floats(kFloat32, {1}, {4})},
                             {"input_scale", Floats(kFloat32, {}, {2})}};
  EXPECT_TRUE(
      SameTensor(Weights(Read(tensors, "modelopt")), Weights(Read(tensors, "compressed_tensors"))));
  const Unpacked weights_only = Ok(Unpack(tensors, "modelopt", {}, {"nvfp4a16"}));
  EXPECT_EQ(weights_only.matrix.scheme.preset, Preset::kNvfp4a16);
  EXPECT_THAT(weights_only.notes,
              ElementsAre(HasSubstr("input_scale was dropped"),
                          HasSubstr("\"weight_global_scale\", \"weight_packed\"")));
}

TEST(UnpackTest, WordsMayComeAsInt64SignedOrUnsigned) {
  TensorMap tensors = Tensors(Sample({"w4a16", 32, false}, 8, 32), "awq");
  tensors["qweight"] = Filled<uint32_t>(kInt32, {32, 1}, {0xF1234567});
  const Quantized expected = Read(tensors, "awq");
  tensors["qweight"] = Filled<int64_t>(kInt64, {32, 1}, {0xF1234567, -0x0EDCBA99});
  EXPECT_TRUE(SameMatrix(Read(tensors, "awq"), expected));
  tensors["qweight"] = With(tensors["qweight"], 5, int64_t{1} << 32);
  EXPECT_TRUE(Refused(ReadStatus(tensors, "awq"), {"qweight", "[5, 0]", "32 bits"}));
}

TEST(UnpackTest, FlatAndEmptyTensorsAreTakenAsUpstreamReturnsThem) {
  const Quantized grouped = Sample({"w4afp8"}, 64, 256);
  TensorMap tensors = Tensors(grouped, "fastdeploy");
  tensors["scale"] = tensors["scale"].Reshaped({128});
  EXPECT_TRUE(SameMatrix(Read(tensors, "fastdeploy"), grouped));

  const Quantized per_channel = Sample({"w4afp8", kPerChannel}, 64, 128);
  tensors = Tensors(per_channel, "fastdeploy");
  tensors["zero_points"] = Floats(kFloat16, {1, 64}, {1});
  EXPECT_TRUE(SameMatrix(Read(tensors, "fastdeploy"), per_channel));
  EXPECT_TRUE(Read(tensors, "fastdeploy", {.group_size = 128}).offsets.has_value());

  const Quantized qqq = Sample({"w4a8", kPerChannel}, 64, 256);
  tensors = Tensors(qqq, "qqq");
  tensors["s_group"] = Tensor();
  EXPECT_TRUE(SameMatrix(Read(tensors, "qqq"), qqq));
}

TEST(UnpackTest, CompressedInt8TakesOneScaleAndRefusesZeroPoints) {
  TensorMap tensors = {{"weight", Filled<int8_t>(kInt8, {3, 2}, {2, -4})},
                       {"weight_scale", Floats(kBFloat16, {1}, {0.5F})},
                       {"weight_zero_point", Filled<int8_t>(kInt8, {1}, {0})},
                       {"input_scale", Floats(kBFloat16, {1}, {0.25F})}};
  const Quantized matrix = Read(tensors, "compressed_tensors");
  EXPECT_TRUE(SameTensor(Weights(matrix), Floats(kFloat32, {3, 2}, {1, -2})));
  EXPECT_EQ(Tensors(matrix, "compressed_tensors")["input_scale"].FloatAt(0), 0.25F);
  tensors["input_zero_point"] = Filled<int8_t>(kInt8, {1}, {5});
  EXPECT_FALSE(Read(tensors, "compressed_tensors").input_scale.has_value());
  tensors["weight_zero_point"] = tensors["input_zero_point"];
  EXPECT_TRUE(Refused(ReadStatus(tensors, "compressed_tensors"), {"weight_zero_point"}));
}

TEST(PackTest, Fp8ScalesWidenToFloat32AndTheInputScaleGoesAlong) {
  Quantized matrix = Sample({"fp8", kPerTensor}, 4, 8, kBFloat16);
  matrix.input_scale = TensorScale{0.5F};
  for (const char* layout : {"fp8", "modelopt"}) {
    TensorMap tensors = Tensors(matrix, layout);
    EXPECT_EQ(tensors["weight_scale"].Describe(), "float32 []");
    EXPECT_TRUE(SameTensor(Weights(Read(tensors, layout)), Weights(matrix)));
    EXPECT_EQ(Read(tensors, layout).input_scale, matrix.input_scale);
  }
}

TEST(UnpackTest, Mxfp4ExpertsBecomeRowsAndAScaleOf255IsRefused) {
  const Quantized matrix = Sample({"mxfp4"}, 6, 64);
  TensorMap tensors = {{"blocks", matrix.codes.Reshaped({2, 3, 2, 16})},
                       {"scales", matrix.scales->Reshaped({2, 3, 2})}};
  EXPECT_TRUE(SameMatrix(Read(tensors, "mxfp4"), matrix));
  tensors["scales"] = With<uint8_t>(tensors["scales"], 3, 255);
  EXPECT_TRUE(Refused(ReadStatus(tensors, "mxfp4"), {"scales[1, 1] is 255"}));
  tensors["scales"] = With<uint8_t>(tensors["scales"], 3, 254);
  EXPECT_TRUE(Refused(ReadStatus(tensors, "mxfp4"), {"scales", "overflows"}));
}

TEST(UnpackTest, Fp8RefusesANanCodeAndScalesOfNoGroupSize) {
  TensorMap tensors = Tensors(Sample({"fp8"}, 4, 8), "compressed_tensors");
  TensorMap with_nan = tensors;
  with_nan["weight"] = With<uint8_t>(tensors["weight"], 9, 0xFF);
  EXPECT_TRUE(Refused(ReadStatus(with_nan, "compressed_tensors"), {"codes[1, 1]", "finite"}));
  tensors["weight_scale"] = Floats(kFloat16, {4, 2}, {1});
  EXPECT_TRUE(Refused(ReadStatus(tensors, "compressed_tensors"), {"weight_scale", "[4, 2]"}));
}

TEST(UnpackTest, OtherCodeWidthsAreRefusedByName) {
  const auto words = [](int64_t rows, int64_t columns) {
    return Ok(Tensor::Zeros(kInt32, {rows, columns}));
  };
  const Tensor scales = Floats(kFloat16, {1, 128}, {1});
  for (const int bits : {2, 3, 8}) {
    const std::string width = std::to_string(bits) + "-bit";
    const Tensor zeros = words(1, 4 * bits);
    const auto expect_refused = [&](const char* layout, TensorMap tensors) {
      tensors.insert({{"scales", scales}, {"s", scales}, {"qzeros", zeros}});
      EXPECT_TRUE(Refused(ReadStatus(tensors, layout), {width}));
    };
    expect_refused("awq", {{"qweight", words(128, 4 * bits)}});
    if (bits == 8) continue;
    expect_refused("gptq", {{"qweight", words(4 * bits, 128)}});
    expect_refused("gptq_marlin", {{"qweight", words(8, 64 * bits)}});
    expect_refused("marlin_24", {{"B_24", words(4, 64 * bits)}});
    expect_refused("compressed_tensors", {{"weight_packed", words(128, 4 * bits)},
                                          {"weight_scale", scales.Reshaped({128, 1})},
                                          {"weight_shape", Filled<int64_t>(kInt64, {2}, {128})}});
  }
}

TEST(UnpackTest, WhatTheCallerSaysIsCheckedAgainstTheTensors) {
  const TensorMap tensors = Tensors(Sample({"w4a16", 64, false}, 64, 128), "awq");
  EXPECT_TRUE(Unpack(tensors, "awq", {64, 128}, {"w4a16", 64, false}).ok());
  EXPECT_TRUE(Refused(Unpack(tensors, "awq", {128, 64}, {}).status(), {"[128, 64]", "[64, 128]"}));
  EXPECT_TRUE(Refused(Unpack(tensors, "awq", {64}, {}).status(), {"shape is [64]"}));
  EXPECT_TRUE(Refused(ReadStatus(tensors, "awq", {"nvfp4"}), {"scheme.name"}));
  EXPECT_TRUE(Refused(ReadStatus(tensors, "awq", {.group_size = 32}), {"group_size is 32", "g64"}));
  EXPECT_TRUE(Refused(ReadStatus(tensors, "awq", {.symmetric = true}), {"symmetric is true"}));
  EXPECT_TRUE(Refused(ReadStatus(tensors, "awq", {.sparsity = kTwoOfFour}), {"sparsity"}));
  EXPECT_TRUE(Refused(ReadStatus(tensors, "awq", {.block_size = 16}), {"block_size"}));
  EXPECT_TRUE(Refused(ReadStatus(tensors, "gptq"), {"in this layout"}));
  EXPECT_TRUE(Refused(ReadStatus(tensors, "marlin"), {"tensors[\"B\"] is missing"}));
}

TEST(UnpackTest, GroupsOf96AreNotMistakenForShortGroupsOf128) {
  TensorMap tensors = Tensors(Sample({"w4a16", 64}, 8, 192), "awq");
  tensors["scales"] = Floats(kFloat16, {2, 8}, {1});
  tensors["qzeros"] = Filled<int32_t>(kInt32, {2, 1}, {0});
  EXPECT_TRUE(Refused(ReadStatus(tensors, "awq"), {"group size of 96"}));
}

TEST(UnpackTest, IndicesOutOfRangeAreRefused) {
  const Quantized matrix = WithActOrder(Sample({"w4a16", 32}, 64, 256));
  for (const int32_t group : {8, -1}) {
    TensorMap tensors = Tensors(matrix, "gptq");
    tensors["g_idx"] = With(tensors["g_idx"], 9, group);
    EXPECT_TRUE(Refused(ReadStatus(tensors, "gptq"), {"g_idx[9]", "0 to 7"}));
  }
  TensorMap tensors = Tensors(matrix, "gptq_marlin");
  tensors["g_idx"] = *matrix.g_idx;
  EXPECT_TRUE(Refused(ReadStatus(tensors, "gptq_marlin"), {"not sorted"}));
  tensors["perm"] = With(tensors["perm"], 1, tensors["perm"].data<int32_t>()[0]);
  EXPECT_TRUE(Refused(ReadStatus(tensors, "gptq_marlin"), {"perm", "once"}));
}

TEST(UnpackTest, BlocksOfAHugeMatrixStaySparse) {
  const TensorMap tensors = {{"values", Floats(kFloat16, {0, 128, 128}, {})},
                             {"crow_indices", Filled<int32_t>(kInt32, {1025}, {0})},
                             {"col_indices", Filled<int32_t>(kInt32, {0}, {})}};
  EXPECT_EQ(Ok(Unpack(tensors, "bsr", {1 << 17, 1 << 24}, {})).matrix.size_bytes(), 1025 * 8);
  EXPECT_TRUE(Refused(ReadStatus(tensors, "bsr"), {"shape is missing"}));
  EXPECT_TRUE(Refused(Unpack(tensors, "bsr", {1LL << 32, 1LL << 32}, {}).status(), {"shape"}));
}

Tensor Mutated(const Tensor& tensor, std::mt19937& random) {
  if (tensor.size() == 0) return Floats(kFloat16, {1}, {1});
  Shape shape = tensor.shape();
  DType dtype = tensor.dtype();
  switch (random() % 6) {
    case 0:
      dtype = static_cast<DType>(random() % (static_cast<int>(kInt64) + 1));
      break;
    case 1:
      shape.insert(shape.begin() + random() % (shape.size() + 1), random() % 3);
      break;
    case 2:
      std::ranges::reverse(shape);
      if (random() % 2 == 0) shape = {0, int64_t{1} << 50};
      break;
    case 3:
      for (int64_t& extent : shape) extent = extent * (random() % 5) / 2 + random() % 4 / 3;
      break;
    default:
      break;
  }
  Tensor result = Ok(Tensor::Zeros(dtype, shape));
  const int64_t size = result.size_bytes();
  auto* bytes = result.mutable_data<uint8_t>();
  std::copy_n(tensor.data<uint8_t>(), std::min(size, tensor.size_bytes()), bytes);
  for (int i = 0; i < 3 && size > 0; ++i) bytes[random() % size] = random();
  return result;
}

TEST(UnpackTest, MutatedTensorsAreRefusedOrGiveAValidMatrix) {
  std::mt19937 random(3);
  int accepted = 0;
  int refused = 0;
  for (const Quantized& matrix : Assortment()) {
    for (const std::string_view layout : LayoutsOf(matrix.scheme.preset)) {
      const absl::StatusOr<Packed> packed = Pack(matrix, layout);
      for (int round = 0; round < 60 && packed.ok(); ++round) {
        TensorMap tensors = packed->tensors;
        for (uint32_t edits = 1 + random() % 2; edits > 0; --edits) {
          const auto victim = std::next(tensors.begin(), random() % tensors.size());
          victim->second = Mutated(victim->second, random);
          if (random() % 16 == 0) tensors.erase(victim);
        }
        const Shape shape = random() % 2 == 0 ? Shape{} : Shape{matrix.n, matrix.k};
        const absl::StatusOr<Unpacked> result = Unpack(tensors, layout, shape, {});
        if (!result.ok()) {
          ASSERT_TRUE(Refused(result.status(), {}));
          ++refused;
          continue;
        }
        const Quantized& m = result->matrix;
        ASSERT_TRUE(IsFinite(DequantizedAt(m.View(), m.n - 1, m.k - 1)));
        ASSERT_TRUE(Validate(m).ok());
        ++accepted;
      }
    }
  }
  EXPECT_GT(accepted, 100);
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace quantd::testing
