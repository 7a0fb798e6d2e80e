// Schemes, and what is done to a matrix in the plain form: validating, stacking, compressing.

#include <cmath>

#include "formats/sparsity.h"
#include "formats/stack.h"
#include "formats/validate.h"
#include "tests/formats/samples.h"

namespace quantd::testing {
namespace {

using enum DType;
using enum Sparsity;

TEST(PresetsTest, TheTableIsInTheOrderOfTheEnumAndNamesParseBack) {
  for (const PresetInfo& info : Presets()) {
    EXPECT_EQ(&InfoOf(info.preset), &info);
    EXPECT_EQ(Ok(ParsePreset(info.name)), info.preset);
  }
}

TEST(PresetsTest, OpenChoicesTakeTheirDefaults) {
  const auto resolve = [](const SchemeSpec& spec, int64_t k) {
    return Describe(Ok(ResolveScheme(spec, 128, k)));
  };
  EXPECT_EQ(resolve({"w4a16"}, 256), "w4a16 g128");
  EXPECT_EQ(resolve({"w4a16", 128, false}, 128), "w4a16 per channel asymmetric");
  EXPECT_EQ(resolve({"w4a16", 4096}, 100), "w4a16 per channel");
  EXPECT_EQ(resolve({.name = "w8a8", .sparsity = kBlock}, 64), "w8a8 block 64");
  EXPECT_EQ(Ok(ResolveScheme({"nvfp4"}, 1, 16)).group_size, 16);
}

TEST(PresetsTest, ChoicesThatASchemeLacksAreRefused) {
  const auto resolve = [](const SchemeSpec& spec, int64_t k = 256) {
    return ResolveScheme(spec, 128, k).status();
  };
  EXPECT_TRUE(Refused(resolve({"int3"}), {"\"int3\"", "w4a16"}));
  EXPECT_TRUE(Refused(resolve({"w4a16", 96}), {"group_size is 96", "128, 64, 32"}));
  EXPECT_TRUE(Refused(resolve({"w4a16"}, 0), {"shape"}));
  EXPECT_TRUE(Refused(resolve({"nvfp4"}, 24), {"K = 24", "16"}));
  EXPECT_TRUE(Refused(resolve({"w8a8"}, 131073), {"131072"}));
  EXPECT_TRUE(Refused(resolve({"w4a8", 0, false}), {"symmetric"}));
  EXPECT_TRUE(Refused(resolve({"w4a16", 0, false, kTwoOfFour}), {"symmetric"}));
  EXPECT_TRUE(Refused(resolve({.name = "w4a16", .sparsity = kBlock}), {"block", "w8a8"}));
  EXPECT_TRUE(Refused(resolve({.name = "w8a8", .sparsity = kTwoOfFour}, 6), {"multiple of 4"}));
  EXPECT_TRUE(Refused(resolve({.name = "w8a8", .sparsity = kBlock}, 96), {"block_size is 64"}));
}

// What Validate says of `matrix` with one member replaced.
template <typename Member, typename Value>
absl::Status ValidateWith(Quantized matrix, Member Quantized::* member, const Value& value) {
  matrix.*member = value;
  return Validate(matrix);
}

std::vector<Quantized> OneOfEachKind(uint32_t seed = 1) {
  return {Sample({"w4a16", 32}, 3, 77, kFloat32, seed),
          WithActOrder(Sample({"w4a16", 32, false}, 3, 64, kBFloat16, seed)),
          Sample({"w4a16", 32, true, kTwoOfFour}, 3, 44, kFloat16, seed),
          Sample({"w4a8"}, 3, 200, kFloat16, seed),
          Sample({"w4a8", kPerChannel}, 3, 9, kFloat16, seed),
          Sample({"w4afp8", 128, false}, 3, 200, kFloat16, seed),
          Sample({"nvfp4"}, 3, 32, kFloat16, seed),
          Sample({"w8a8", 0, true, kBlock, 16}, 48, 48, kFloat16, seed),
          Sample({"w16a16", 0, true, kTwoOfFour}, 3, 12, kBFloat16, seed)};
}

TEST(ValidateTest, EveryTensorMustHaveItsTypeAndShapeOrBeAbsent) {
  for (const Quantized& m : OneOfEachKind()) {
    SCOPED_TRACE(Describe(m.scheme));
    EXPECT_TRUE(Refused(ValidateWith(m, &Quantized::codes, m.codes.Reshaped({m.codes.size()})),
                        {"codes is"}));
    for (const auto& [name, member] : kOptionalTensors) {
      const std::optional<Tensor>& tensor = m.*member;
      const Shape shape = tensor ? tensor->shape() : Shape{m.n, 1};
      EXPECT_TRUE(Refused(ValidateWith(m, member, Ok(Tensor::Zeros(kInt16, shape))), {name}));
      if (!tensor) continue;
      Shape longer = shape;
      ++longer.back();
      EXPECT_TRUE(Refused(ValidateWith(m, member, Ok(Tensor::Zeros(tensor->dtype(), longer))),
                          {name, ShapeText(shape)}));
      if (member == &Quantized::g_idx) continue;
      EXPECT_TRUE(Refused(ValidateWith(m, member, std::nullopt), {name, "missing"}));
    }
  }
}

TEST(ValidateTest, SchemeAndShapeMustBeCanonical) {
  const Quantized m = Sample({"w4a16", kPerChannel}, 2, 64);
  EXPECT_TRUE(Refused(ValidateWith(m, &Quantized::scheme, Scheme{.group_size = 64}),
                      {"scheme", "per channel"}));
  EXPECT_TRUE(Refused(ValidateWith(m, &Quantized::n, INT64_MAX), {"shape"}));
  EXPECT_TRUE(Refused(Validate({.n = 1LL << 32, .k = 1LL << 32}), {"shape"}));
}

TEST(ValidateTest, ValuesThatAreNotFiniteAreRefusedWithTheirPosition) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (const DType dtype : {kFloat16, kBFloat16, kFloat32}) {
      Quantized m = Sample({"w4a16", 32}, 8, 640, dtype);
      StoreFloat(dtype, m.scales->mutable_data(), 5 * 20 + 7, bad);
      EXPECT_TRUE(Refused(Validate(m), {"scales[5, 7]", "finite"}));
      if (dtype == kFloat32) continue;
      m = Sample({"w16a16"}, 8, 100, dtype);
      StoreFloat(dtype, m.codes.mutable_data(), 577, bad);
      EXPECT_TRUE(Refused(Validate(m), {"codes[5, 77]"}));
    }
    EXPECT_TRUE(Refused(ValidateWith(Sample({"w4a8"}, 2, 8), &Quantized::channel_scales,
                                     Floats(kFloat32, {2}, {1, bad})),
                        {"channel_scales[1]"}));
    EXPECT_TRUE(Refused(ValidateWith(Sample({"w4afp8", 0, false}, 2, 8), &Quantized::offsets,
                                     Floats(kFloat16, {2, 1}, {1, bad})),
                        {"offsets[1, 0]"}));
  }
}

TEST(ValidateTest, BlockScalesAreNeitherNanNorNegative) {
  const Quantized m = Sample({"nvfp4"}, 2, 32);
  for (int byte = 0; byte < 256; ++byte) {
    EXPECT_EQ(ValidateWith(m, &Quantized::scales, With<uint8_t>(*m.scales, 3, byte)).ok(),
              byte < 0x7F);
  }
}

TEST(ValidateTest, TensorScalesArePositiveAndOnlyWhereTheSchemeHasThem) {
  const Quantized nvfp4 = Sample({"nvfp4"}, 2, 32);
  for (const auto member : {&Quantized::tensor_scale, &Quantized::input_scale}) {
    for (const float bad : {0.0F, -1.0F, NAN, INFINITY}) {
      EXPECT_TRUE(Refused(ValidateWith(nvfp4, member, TensorScale{bad}), {"above zero"}));
    }
    EXPECT_TRUE(
        Refused(ValidateWith(Sample({"w4a16"}, 2, 8), member, TensorScale{}), {"has none"}));
  }
  EXPECT_TRUE(Refused(ValidateWith(nvfp4, &Quantized::tensor_scale, std::nullopt), {"missing"}));
  EXPECT_TRUE(
      Refused(ValidateWith(Sample({"nvfp4a16"}, 2, 32), &Quantized::input_scale, TensorScale{}),
              {"input_scale"}));
}

TEST(ValidateTest, ZeroPointsAndGroupsAreInRange) {
  const Quantized m = WithActOrder(Sample({"w4a16", 32, false}, 2, 256));
  EXPECT_TRUE(Refused(ValidateWith(m, &Quantized::zeros, With<uint8_t>(*m.zeros, 9, 16)),
                      {"zeros[1, 1] is 16"}));
  for (const int32_t group : {8, -1, INT32_MIN}) {
    EXPECT_TRUE(Refused(ValidateWith(m, &Quantized::g_idx, With(*m.g_idx, 255, group)),
                        {"g_idx[255]", "0 to 7"}));
  }
}

TEST(ValidateTest, KeptPositionsAscendButASpareNibbleIsFree) {
  const Quantized m = Sample({.name = "w8a8", .sparsity = kTwoOfFour}, 2, 12);
  const auto with_byte = [&](int index, int byte) {
    return ValidateWith(m, &Quantized::kept_positions,
                        With<uint8_t>(*m.kept_positions, index, byte));
  };
  for (int nibble = 0; nibble < 16; ++nibble) {
    const bool legal = nibble % 4 < nibble / 4;
    EXPECT_EQ(with_byte(2, 0x40 | nibble).ok(), legal);
    EXPECT_EQ(with_byte(2, nibble << 4 | 4).ok(), legal);
    EXPECT_EQ(with_byte(3, nibble).ok(), legal);
    EXPECT_TRUE(with_byte(3, nibble << 4 | 4).ok());
  }
  EXPECT_TRUE(Refused(with_byte(2, 0x54), {"nibble 5", "[1, 4]"}));
}

TEST(ValidateTest, BlockIndicesAreOrderedAndInRange) {
  const Quantized m = Sample({"w16a16", 0, true, kBlock, 16}, 32, 64);
  using Indices = std::vector<int64_t>;
  for (const Indices& starts :
       {Indices{1, 2, 4}, {0, 5, 4}, {0, -1, 4}, {0, 2, 3}, {0, INT64_MAX, 4}}) {
    EXPECT_TRUE(Refused(ValidateWith(m, &Quantized::block_row_starts, Filled(kInt64, {3}, starts)),
                        {"block_row_starts["}));
  }
  for (const Indices& columns : {Indices{0, 0, 1, 3}, {0, 2, 3, 1}, {0, 4, 1, 3}, {-1, 2, 1, 3}}) {
    EXPECT_TRUE(Refused(ValidateWith(m, &Quantized::block_columns, Filled(kInt64, {4}, columns)),
                        {"block_columns["}));
  }
}

TEST(ValidateTest, LargeScaleIsRefusedOnlyIfAWeightThatIsThereOverflows) {
  Quantized m = Sample({"w4a16", 32}, 2, 64);
  m.scales = Floats(kFloat16, {2, 2}, {1, 60000});
  m.codes = Filled<uint8_t>(kUInt8, {2, 32}, {0x97});
  EXPECT_TRUE(Validate(m).ok());
  EXPECT_TRUE(Refused(ValidateWith(m, &Quantized::codes, With<uint8_t>(m.codes, 50, 0xA8)),
                      {"scales", "[1, 37]", "float16"}));
}

TEST(ValidateTest, OverflowIsFoundInEveryScheme) {
  for (Quantized m : OneOfEachKind()) {
    if (m.scheme.preset == Preset::kW16a16) continue;
    if (m.tensor_scale) {
      m.tensor_scale = TensorScale{1e-40F, true};
    } else if (m.channel_scales) {
      m.channel_scales = Floats(kFloat32, {m.n}, {60000});
    } else {
      const float largest = m.float_type() == kFloat16 ? 60000 : 3e38F;
      m.scales = Floats(m.float_type(), m.scales->shape(), {largest});
    }
    EXPECT_TRUE(Refused(Validate(m), {"overflows"})) << Describe(m.scheme);
  }
}

TEST(StackTest, RowsFollowEachOtherInEveryKindOfMatrix) {
  const std::vector<Quantized> tops = OneOfEachKind(1);
  const std::vector<Quantized> bottoms = OneOfEachKind(2);
  for (size_t i = 0; i < tops.size(); ++i) {
    SCOPED_TRACE(Describe(tops[i].scheme));
    const Quantized stacked = Ok(StackRows({{tops[i], bottoms[i]}}));
    FailUnlessOk(Validate(stacked));
    std::vector<float> expected;
    for (const Tensor& part : {Weights(tops[i]), Weights(bottoms[i])}) {
      expected.insert(expected.end(), part.data<float>(), part.data<float>() + part.size());
    }
    EXPECT_TRUE(
        SameTensor(Weights(stacked), Filled(kFloat32, {2 * tops[i].n, tops[i].k}, expected)));
    EXPECT_NE(Ok(StackRows({&tops[i], 1})).codes.data(), tops[i].codes.data());
  }
}

TEST(StackTest, MoreRowsThanOneMatrixMayHaveAreRefusedBeforeAnyIsCopied) {
  Quantized tall = Sample({"w16a16"}, 1, 1);
  tall.n = kMaxRows;
  EXPECT_TRUE(Refused(StackRows({{tall, tall}}).status(), {"N = 2147483648"}));
}

TEST(StackTest, BlocksThatDisagreeAreRefused) {
  const auto stack = [](const Quantized& a, const Quantized& b) {
    return StackRows({{a, b}}).status();
  };
  const Quantized m = Sample({"w4a16", 32}, 2, 128);
  EXPECT_TRUE(Refused(StackRows({}).status(), {"no blocks"}));
  EXPECT_TRUE(Refused(stack(m, Sample({"w4a16", 32}, 2, 64)), {"K is 64 in block 1"}));
  EXPECT_TRUE(Refused(stack(m, Sample({"w4a16", 64}, 2, 128)), {"g64", "g32"}));
  EXPECT_TRUE(Refused(stack(m, Sample({"w4a16", 32}, 2, 128, kFloat32)), {"float32"}));
  EXPECT_TRUE(Refused(stack(m, WithActOrder(m)), {"g_idx["}));
  const Quantized nvfp4 = Sample({"nvfp4"}, 2, 16);
  for (const auto member : {&Quantized::tensor_scale, &Quantized::input_scale}) {
    Quantized other = nvfp4;
    other.*member = TensorScale{2, true};
    EXPECT_TRUE(Refused(stack(nvfp4, other), {"_scale is 1 / 2"}));
  }
}

TEST(SparsityTest, BothWaysKeepEveryWeight) {
  for (const Quantized& sparse : OneOfEachKind()) {
    SCOPED_TRACE(Describe(sparse.scheme));
    const Quantized dense = Densified(sparse);
    const Quantized again = Ok(ToSparse(dense, sparse.scheme.sparsity, sparse.scheme.block_size));
    EXPECT_EQ(dense.scheme.sparsity, kDense);
    EXPECT_EQ(again.scheme, sparse.scheme);
    for (const Quantized& m : {dense, again}) {
      FailUnlessOk(Validate(m));
      EXPECT_TRUE(SameTensor(Weights(m), Weights(sparse)));
    }
  }
}

TEST(SparsityTest, QuadsWithFewerThanTwoNonzerosKeepFixedPositions) {
  Quantized m = Sample({"w16a16"}, 1, 24);
  m.codes = Floats(kFloat16, {1, 24}, {-0.0F, 0, -0.0F, 0, 1, 0, 0, 0, 0, 1, 0, 0,  //
                                       0,     0, 1,     0, 0, 0, 0, 1, 1, 0, 0, 1});
  EXPECT_TRUE(SameTensor(*Ok(ToSparse(m, kTwoOfFour)).kept_positions,
                         Filled<uint8_t>(kUInt8, {1, 3}, {0x8E, 0xE9, 0xCE})));
}

TEST(SparsityTest, NothingIsPrunedAndNegativeZeroIsZero) {
  Quantized m = Sample({"w16a16"}, 16, 32);
  m.codes = Floats(kFloat16, {16, 32}, {-0.0F});
  EXPECT_EQ(Ok(ToSparse(m, kBlock, 16)).codes.shape(), (Shape{0, 16, 16}));
  for (const int k : {20, 21, 23}) StoreFloat(kFloat16, m.codes.mutable_data(), 15 * 32 + k, 1);
  EXPECT_TRUE(
      SameTensor(*Ok(ToSparse(m, kBlock, 16)).block_columns, Filled<int64_t>(kInt64, {1}, {1})));
  EXPECT_TRUE(Refused(ToSparse(m, kTwoOfFour).status(), {"more than two", "[15, 20]"}));
}

}  // namespace
}  // namespace quantd::testing
