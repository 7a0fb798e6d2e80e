#include "client/checkpoint/plan.h"

#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "client/checkpoint/names.h"
#include "tests/support/matchers.h"

namespace quantd::checkpoint {
namespace {

using ::testing::HasSubstr;
using testing::Ok;
using testing::Refused;

SafetensorsEntry Entry(const Shape& shape, const char* type = "BF16") {
  return {.type = type, .shape = shape, .size_bytes = ByteSize(DType::kUInt8, shape).value()};
}

// For layers of these shapes, named "l.0.weight" and so on.
absl::StatusOr<Plan> PlanFor(const std::vector<Shape>& shapes, const SchemeSpec& scheme,
                             std::string_view layout = "") {
  SafetensorsEntries entries;
  for (const Shape& shape : shapes) {
    entries.emplace("l." + std::to_string(entries.size()) + ".weight", Entry(shape));
  }
  return MakePlan(
      entries, Architecture({"llama"}),
      {.options = {.scheme = scheme}, .layout = std::string(layout), .loader = Loader::kQuantd});
}

std::string ReasonFor(const std::string& name, const SafetensorsEntry& entry) {
  const Architecture unknown;
  return ReasonToKeep(name, ListMatrices({{name, entry}}, name, unknown), unknown);
}

TEST(PlanTest, OnlyTheWeightsOfLinearLayersAreQuantized) {
  const std::pair<const char*, const char*> reasons[] = {
      {"model.layers.0.mlp.gate_proj.weight", ""},
      {"model.layers.0.mlp.experts.3.weight", ""},
      {"encoder.layer.0.attention.output.dense.weight", ""},
      {"model.embed_tokens.weight", "embedding"},
      {"embeddings.position_embeddings.weight", "embedding"},
      {"transformer.wte.weight", "embedding"},
      {"model.layers.0.self_attn.q_norm.weight", "norm"},
      {"model.layers.0.mlp.gate.weight", "router"},
      {"model.layers.0.mlp.router.layer.weight", "router"},
      {"lm_head.weight", "output head"},
      {"output.weight", "output head"},
      {"cls.predictions.transform.dense.weight", "output head"},
      {"bert.pooler.dense.weight", "output head"},
      {"model.visual.blocks.0.attn.qkv.weight", "vision or audio tower"},
      {"model.layers.0.mlp.experts.gate_up_proj", "not named *.weight"},
  };
  for (const auto& [name, reason] : reasons) {
    EXPECT_EQ(ReasonFor(name, Entry({64, 128})), reason) << name;
  }
  EXPECT_EQ(ReasonFor("conv.weight", Entry({8, 8, 3})), "not a matrix");
  EXPECT_THAT(ReasonFor("up.weight", Entry({8, 8}, "F8_E5M2")), HasSubstr("F16"));
}

TEST(PlanTest, TheGroupSizeIsTheLargestThatDividesEveryK) {
  const auto size_for = [](int64_t k) {
    return Ok(PlanFor({{8, 256}, {8, k}}, {"w4a16"})).steps[0].options.scheme.group_size;
  };
  EXPECT_EQ(size_for(384), 128);
  EXPECT_EQ(size_for(576), 64);
  EXPECT_EQ(size_for(7392), 32);
}

TEST(PlanTest, AKThatNoGroupSizeDividesCostsTheOtherLayersNothing) {
  const Plan few = Ok(PlanFor({{256, 256}, {4, 4}}, {"w4a16"}));
  EXPECT_EQ(few.steps[0].options.scheme.group_size, 128);
  EXPECT_TRUE(few.steps[1].stays());
  const Plan many = Ok(PlanFor({{8, 256}, {8, 100}}, {"w4a16"}));
  EXPECT_EQ(many.steps[0].options.scheme.group_size, 128);
  EXPECT_EQ(many.steps[1].options.scheme.group_size, kPerChannel);
  EXPECT_THAT(many.notes.at(0), HasSubstr("K = 100"));
  EXPECT_EQ(Ok(PlanFor({{8, 256}, {8, 100}}, {"w4a16"}, "awq")).group_size, kPerChannel);
}

TEST(PlanTest, AShortLastGroupIsRefusedOnlyWhereTheLayoutLacksIt) {
  EXPECT_TRUE(Refused(PlanFor({{64, 7392}}, {"w4a16", 128}).status(), {"7392", "128", "l.0"}));
  EXPECT_TRUE(PlanFor({{64, 7392}}, {"w4a16", 128}, "gptq").ok());
}

TEST(PlanTest, TheDefaultLayoutHoldsTheSchemeAndItsSparsity) {
  const auto layout_for = [](const char* name, Sparsity sparsity = Sparsity::kDense) {
    return Ok(PlanFor({{128, 128}}, {.name = name, .sparsity = sparsity})).layout;
  };
  EXPECT_EQ(layout_for("w4a16"), "compressed_tensors");
  EXPECT_EQ(layout_for("w4a8"), "qqq");
  EXPECT_EQ(layout_for("w4a16", Sparsity::kTwoOfFour), "marlin_24");
  EXPECT_EQ(layout_for("w8a8", Sparsity::kBlock), "bsr");
  EXPECT_TRUE(Refused(PlanFor({{128, 128}}, {"w16a16"}).status(), {"no layout", "--sparsity"}));
  EXPECT_TRUE(Refused(PlanFor({{128, 128}}, {"w4a8"}, "awq").status(), {"--layout", "qqq"}));
}

TEST(PlanTest, TheLayoutSettlesScaleTypeAndZeroPoints) {
  const auto options_for = [](const char* layout) {
    return Ok(PlanFor({{256, 256}}, {"w4a16"}, layout)).steps[0].options;
  };
  EXPECT_EQ(options_for("awq").scheme.symmetric, false);
  EXPECT_EQ(options_for("awq").scale_dtype, DType::kFloat16);
  EXPECT_EQ(options_for("marlin").scale_dtype, DType::kFloat16);
  EXPECT_EQ(options_for("gptq_marlin").scale_dtype, std::nullopt);
  EXPECT_TRUE(Refused(PlanFor({{256, 256}}, {.name = "w4a16", .symmetric = false}, "gptq").status(),
                      {"--asymmetric", "gptq_v2"}));
}

TEST(PlanTest, AShapeThatTheLayoutCannotHoldIsLeftAloneWithItsReason) {
  const Plan plan = Ok(PlanFor({{64, 128}, {3, 96}}, {"w4a16"}, "awq"));
  EXPECT_EQ(plan.steps[0].options.scheme.group_size, 128);
  EXPECT_THAT(plan.steps[1].reason_to_keep, HasSubstr("multiple of 8"));
  EXPECT_TRUE(Refused(PlanFor({{3, 96}}, {"w4a16"}, "awq").status(), {"nothing", "multiple of 8"}));
}

TEST(PlanTest, APatternMatchesWholePartsOfAName) {
  for (const char* pattern : {"up_proj", "layers.1", "layers.*.mlp", "*_proj.weight", "*"}) {
    EXPECT_TRUE(Matches(pattern, "model.layers.1.mlp.up_proj.weight")) << pattern;
  }
  for (const char* pattern : {"up", "layers.1", "layers.mlp"}) {
    EXPECT_FALSE(Matches(pattern, "model.layers.12.mlp.up_proj.weight")) << pattern;
  }
}

TEST(PlanTest, Fp8TakesTheFinestScalesThatItsLoadersRead) {
  EXPECT_EQ(Ok(PlanFor({{256, 128}}, {"fp8"})).group_size, kPerChannel);
  EXPECT_EQ(Ok(PlanFor({{256, 128}}, {"fp8"}, "fp8")).group_size, kFp8BlockSize);
  EXPECT_EQ(Ok(PlanFor({{192, 128}}, {"fp8"}, "fp8")).group_size, kPerTensor);
  const Plan plan = Ok(PlanFor({{1024, 1024}, {192, 128}}, {"fp8"}, "fp8"));
  EXPECT_EQ(plan.group_size, kFp8BlockSize);
  EXPECT_THAT(plan.steps[1].reason_to_keep, HasSubstr("blocks"));
}

TEST(PlanTest, ThePruningOfACheckpointComesWithAWarning) {
  const Plan plan = Ok(PlanFor({{128, 128}}, {.name = "w4a16", .sparsity = Sparsity::kTwoOfFour}));
  EXPECT_THAT(plan.notes.at(0), HasSubstr("ruins"));
}

}  // namespace
}  // namespace quantd::checkpoint
