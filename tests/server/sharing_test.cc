// Weights that other processes have mapped.

#include "tests/server/engine_fixture.h"
#include "tests/server/scratch_store.h"

namespace quantd::engine {
namespace {

class SharingTest : public EngineTest {
 protected:
  void SetUp() override { StartWithRoomFor(2); }
  void TearDown() override { engine.reset(); }

  void StartWithRoomFor(int64_t weights, int devices = 1) {
    Start(devices, {.limits = {.device_budget = weights * size}, .store = store.path()});
  }
  absl::StatusOr<Mapping> Map(std::string_view name, const std::string& device_name = "0") {
    Call own;
    return engine->Map(ByName(name), device_name, own);
  }
  int64_t Used() { return engine->stats().devices[0].budget_used_bytes; }

  testing::ScratchStore store;
};

TEST_F(SharingTest, MappedWeightIsNotEvictedUntilItsLastHoldEnds) {
  Ok(Create({.name = "mapped"}));
  Mapping first = Ok(Map("mapped"));
  Mapping second = Ok(Map("mapped"));
  first = {};
  for (const char* name : {"a", "b", "c"}) Ok(Create({.name = name}));
  EXPECT_EQ(DevicesOf("mapped"), "0");
  second = {};
  Ok(Create({.name = "d"}));
  EXPECT_EQ(DevicesOf("mapped"), "");
}

TEST_F(SharingTest, WeightIsMovedOnceAndCountsOnceWithItsPadding) {
  device->sharing_padding = 100;
  Ok(Create({.name = "w"}));
  const Tensor expected = Ok(Gemm(ByName("w"), x));
  const int operations = device->operations;
  std::vector<Mapping> mappings(8);
  std::vector<std::jthread> callers;
  callers.reserve(mappings.size());
  for (Mapping& mapping : mappings) callers.emplace_back([&] { mapping = Ok(Map("w")); });
  callers.clear();
  EXPECT_EQ(device->operations, operations + 1);
  EXPECT_EQ(Used(), size + 100);
  EXPECT_EQ(device->memory_used_bytes(), size + 100);
  EXPECT_TRUE(SameTensor(Ok(Gemm(ByName("w"), x)), expected));
}

TEST_F(SharingTest, DeletedWeightKeepsItsRoomWhileMappedAndACreateIsRefusedAtOnce) {
  StartWithRoomFor(1);
  Ok(Create({.name = "w"}));
  Mapping mapping = Ok(Map("w"));
  ASSERT_EQ(engine->DeleteWeight(ByName("w"), call), absl::OkStatus());
  EXPECT_TRUE(Fails(Map("w").status(), kNotFound));
  EXPECT_EQ(Used(), size);
  EXPECT_TRUE(Fails(Create().status(), kResourceExhausted, {"budget"}));
  mapping = {};
  EXPECT_EQ(Used(), 0);
  EXPECT_EQ(device->memory_used_bytes(), 0);
  Ok(Create());
}

TEST_F(SharingTest, PaddingEvictsAnIdleWeightOrElseTheMapIsRefusedAndHoldsNothing) {
  device->sharing_padding = 100;
  for (const char* name : {"a", "b"}) Ok(Create({.name = name}));
  const Mapping mapping = Ok(Map("a"));
  EXPECT_EQ(DevicesOf("b"), "");
  EXPECT_TRUE(Fails(Map("b").status(), kResourceExhausted, {"--device-budget"}));
  EXPECT_EQ(Used(), size + 100);
}

TEST_F(SharingTest, WeightIsBroughtToTheCallersDevice) {
  StartWithRoomFor(2, /*devices=*/2);
  Ok(Create({.name = "w"}));
  ASSERT_EQ(DevicesOf("w"), "0");
  EXPECT_EQ(Ok(Map("w", "1")).exported.layout, "1");
  EXPECT_EQ(DevicesOf("w"), "01");
  EXPECT_TRUE(Fails(Map("w", "another build").status(), kFailedPrecondition, {"library"}));
}

}  // namespace
}  // namespace quantd::engine
