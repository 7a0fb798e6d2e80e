#include "kernels/cuda/quantize/level_divider.h"

#include <gtest/gtest.h>

#include "formats/minifloat.h"

namespace quantd {
namespace {

// Powers of two change nothing, so these are all steps and all borders between codes. Only the
// 16-bit float that is nearest to a border can come close to it.
TEST(LevelDividerTest, EveryStepPutsEveryWeightOnTheRightSideOfEveryBorder) {
  int64_t close_calls = 0;
  for (uint32_t bits = FloatToBits(1); bits < FloatToBits(2); ++bits) {
    const float step = BitsToFloat(bits);
    for (int odd = 1; odd < 32; odd += 2) {
      const auto border = static_cast<float>(odd);
      const uint32_t product = FloatToBits(step * border);
      const uint32_t nearest = (product + 0x1000) & 0xFFFFE000;
      if (product - nearest + 16 > 32) continue;
      ++close_calls;
      const float weight = BitsToFloat(nearest);
      const float quotient = LevelDivider::By(step, 1 / step).Divide(weight);
      ASSERT_TRUE((quotient <=> border) == (weight / step <=> border)) << weight << " / " << step;
    }
  }
  EXPECT_GT(close_calls, 500'000);
}

TEST(LevelDividerTest, ZerosGivePlusZero) {
  for (const float step : {3.0F, 7.0F}) {
    EXPECT_EQ(FloatToBits(LevelDivider::By(step, 1 / step).Divide(-0.0F)), 0);
  }
  EXPECT_EQ(LevelDivider::By(0, 0).Divide(5), 0);
}

}  // namespace
}  // namespace quantd
