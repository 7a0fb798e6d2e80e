// Matrices with experts in every operation but Gemm, against the same on each expert.

#include "formats/experts.h"

#include <cmath>

#include "formats/stack.h"
#include "formats/validate.h"
#include "tests/server/engine_fixture.h"

namespace quantd::engine {
namespace {

class ExpertsTest : public EngineTest {
 protected:
  static constexpr int64_t kExperts = 3;

  // Each expert has another range.
  static Tensor Source() {
    std::vector<Tensor> experts(kExperts);
    for (int i = 0; i < kExperts; ++i) {
      experts[i] = Ok(reference::RandomTensor(DType::kFloat16, {kN, kK}, i, 1.0F / (1 << i)));
    }
    return Ok(StackEntries(experts));
  }

  static Tensor Hessian(int salt) {
    Tensor hessian = Ok(Tensor::Zeros(DType::kFloat32, {kK, kK}));
    for (int64_t i = 0; i < hessian.size(); ++i) {
      hessian.mutable_data<float>()[i] =
          i % (kK + 1) == 0 ? static_cast<float>(2 + (i * salt) % 11) : 1;
    }
    return hessian;
  }

  QuantizeResult Quantize(const Tensor& weights, const QuantizeOptions& options) {
    return Ok(engine->Quantize({weights}, options, call)).at(0);
  }

  const Tensor source = Source();
};

TEST_F(ExpertsTest, EachIsQuantizedAndDequantizedAsIfAlone) {
  std::vector<SchemeSpec> schemes = {{"fp8", kPerTensor}, {"fp8", 128}, {"w4a16", 32, false}};
  for (const PresetInfo& info : Presets()) schemes.push_back({std::string(info.name)});
  for (const SchemeSpec& scheme : schemes) {
    SCOPED_TRACE(scheme.name);
    const QuantizeResult all = Quantize(source, {scheme});
    EXPECT_EQ(Validate(all.matrix), absl::OkStatus());
    const Tensor weights = Ok(engine->Dequantize(all.matrix, DType::kFloat32, call));
    double errors = 0;
    double squares = 0;
    for (int64_t i = 0; i < kExperts; ++i) {
      const auto [alone, loss, note] = Quantize(EntryOf(source, i), {scheme});
      errors += std::pow(loss.relative_rms_error * loss.source_norm, 2);
      squares += std::pow(loss.source_norm, 2);
      EXPECT_TRUE(SameMatrix(ExpertOf(all.matrix, i), alone));
      EXPECT_TRUE(
          SameTensor(EntryOf(weights, i), Ok(engine->Dequantize(alone, DType::kFloat32, call))));
    }
    EXPECT_NEAR(all.loss.relative_rms_error, std::sqrt(errors / squares), 1e-9);
  }
}

TEST_F(ExpertsTest, TheyShareAHessianOrHaveTheirOwn) {
  const Tensor hessians = Ok(StackEntries({{Hessian(0), Hessian(1), Hessian(2)}}));
  for (const bool shared : {true, false}) {
    QuantizeOptions options{.scheme = {"w4a16", 32}, .method = "gptq", .act_order = true};
    options.hessian = shared ? Hessian(1) : hessians;
    const Quantized all = Quantize(source, options).matrix;
    EXPECT_EQ(all.g_idx.value().Describe(), "int32 [3, 128]");
    for (int i = 0; i < kExperts; ++i) {
      options.hessian = Hessian(shared ? 1 : i);
      Quantized own = ExpertOf(all, i);
      if (!shared && i == 0) own.g_idx.reset();  // Its inputs are in order.
      EXPECT_TRUE(SameMatrix(own, Quantize(EntryOf(source, i), options).matrix));
    }
  }
}

TEST_F(ExpertsTest, EveryLayoutHoldsThemAlongALeadingAxis) {
  int round_trips = 0;
  for (const reference::MatrixKind& kind : reference::EveryMatrixKind()) {
    if (kind.scheme.sparsity != Sparsity::kDense) continue;
    const Quantized all = Ok(reference::RandomExperts(kind, 2, 64, 256, 1));
    for (const std::string_view layout : LayoutsOf(kind.scheme.preset)) {
      SCOPED_TRACE(absl::StrCat(Describe(kind), " as ", layout));
      const absl::StatusOr<Packed> last = Pack(ExpertOf(all, 1), layout);
      const absl::StatusOr<Packed> packed = Pack(all, layout);
      ASSERT_EQ(packed.ok(), last.ok() && Pack(ExpertOf(all, 0), layout).ok()) << packed.status();
      if (!packed.ok()) continue;
      for (const auto& [name, tensor] : last->tensors) {
        EXPECT_TRUE(SameTensor(EntryOf(packed->tensors.at(name), 1), tensor)) << name;
      }
      const SchemeSpec hint = SpecOf(all.scheme);
      const Quantized back = Ok(Unpack(packed->tensors, layout, ShapeOf(all), hint)).matrix;
      EXPECT_EQ(Validate(back), absl::OkStatus());
      EXPECT_EQ(back.scheme, all.scheme);
      EXPECT_TRUE(
          SameMatrix(ExpertOf(back, 1), Ok(Unpack(last->tensors, layout, {64, 256}, hint)).matrix));
      ++round_trips;
    }
  }
  EXPECT_GT(round_trips, 40);
}

TEST_F(ExpertsTest, UnpackTakesThemOnlyWhereTheShapeSaysSo) {
  const TensorMap blocks = Ok(Pack(Quantize(source, {{"mxfp4"}}).matrix, "mxfp4")).tensors;
  EXPECT_EQ(ShapeOf(Ok(Unpack(blocks, "mxfp4", {}, {})).matrix), Shape({kExperts * kN, kK}));
  EXPECT_TRUE(Refused(Unpack(blocks, "mxfp4", {2, kN, kK}, {}).status(), {"axis of 2 experts"}));

  TensorMap fp8 = Ok(Pack(Quantize(source, {.scheme = {"fp8"}, .input_absmax = 1}).matrix,
                          "compressed_tensors"))
                      .tensors;
  Tensor& scales = fp8.at("input_scale") = Ok(fp8.at("input_scale").Clone());
  scales.mutable_data<float>()[1] = 5;
  const Unpacked widest = Ok(Unpack(fp8, "compressed_tensors", source.shape(), {}));
  EXPECT_EQ(widest.matrix.input_scale, TensorScale{5});
  EXPECT_THAT(widest.notes, ::testing::Contains(::testing::HasSubstr("input_scale")));
}

TEST_F(ExpertsTest, BlocksAndSourcesJoinAlongTheirAxis) {
  const QuantizeOptions options{{"nvfp4"}};
  const Quantized all = Quantize(source, options).matrix;
  const Tensor bias = Floats({kExperts, kN});
  const std::vector blocks = {SliceExperts(all, 0, 2), SliceExperts(all, 2, 1)};
  const Weight joined = Ok(engine->CreateWeight(blocks, {.bias = bias}, call));
  EXPECT_EQ(joined.experts, kExperts);
  EXPECT_TRUE(SameMatrix(TensorsOf(joined.id).matrix, all));
  const Weight kept = Ok(engine->QuantizeAndKeep({source.Rows(0, 1), source.Rows(1, 2)}, options,
                                                 {.bias = bias}, call));
  EXPECT_TRUE(SameMatrix(TensorsOf(kept.id).matrix, all));

  EXPECT_TRUE(Refused(Create({.bias = Floats({kN})}, all).status(), {"bias", "[3, 16]"}));
  EXPECT_TRUE(Refused(StackRows({{all, ExpertOf(all, 0)}}).status(), {"axis of experts"}));
  EXPECT_TRUE(Refused(StackExperts({{Matrix(), Matrix(1, 8)}}).status(), {"N is 8"}));
}

TEST_F(ExpertsTest, OneWithoutZeroPointsStacksWithOneThatHasThem) {
  const Quantized asymmetric = Quantize(EntryOf(source, 1), {{"w4a16", 32, false}}).matrix;
  const Quantized symmetric = Quantize(EntryOf(source, 0), {{"w4a16", 32}}).matrix;
  const Quantized both = Ok(StackExperts({{symmetric, asymmetric}}));
  EXPECT_EQ(Validate(both), absl::OkStatus());
  EXPECT_TRUE(SameTensor(EntryOf(Ok(engine->Dequantize(both, {}, call)), 0),
                         Ok(engine->Dequantize(symmetric, {}, call))));
}

TEST_F(ExpertsTest, WhatIsWrongIsRefusedWithItsPlace) {
  const auto quantize = [&](std::vector<Tensor> sources, const QuantizeOptions& options) {
    return engine->Quantize(std::move(sources), options, call).status();
  };
  Tensor spoilt = Ok(source.Clone());
  StoreFloat(spoilt.dtype(), spoilt.mutable_data(), (2 * kN + 3) * kK + 4, QuietNan());
  EXPECT_TRUE(Refused(quantize({source, spoilt}, {{"w4a16"}}), {"sources[1][2][3, 4] is nan"}));
  EXPECT_TRUE(Refused(quantize({source, x}, {{"w4a16"}}), {"sources[1] is float16 [3, 128]"}));
  EXPECT_TRUE(Refused(quantize({source.Rows(0, 0)}, {{"w4a16"}}), {"1 to 4096 experts"}));
  EXPECT_TRUE(Refused(quantize({source}, {{.name = "w4a16", .sparsity = Sparsity::kTwoOfFour}}),
                      {"only a dense matrix"}));
  EXPECT_TRUE(Refused(
      quantize({source}, {.scheme = {"w4a16"}, .method = "gptq", .hessian = Floats({2, kK, kK})}),
      {"hessian", "3 experts"}));

  const Quantized good = Quantize(source, {{"nvfp4"}}).matrix;
  Quantized bad = good;
  bad.scales = EntryOf(*good.scales, 0);
  EXPECT_TRUE(Refused(Validate(bad), {"scales is", "[3, 16, 8]"}));
  bad = good;
  bad.expert_scales = Ok(Tensor::Zeros(DType::kFloat32, {kExperts}));
  EXPECT_TRUE(Refused(Validate(bad), {"expert_scales[0] is 0"}));
  bad = ExpertOf(good, 0);
  bad.expert_scales = good.expert_scales;
  EXPECT_TRUE(Refused(Validate(bad), {"expert_scales is given"}));
}

}  // namespace
}  // namespace quantd::engine
