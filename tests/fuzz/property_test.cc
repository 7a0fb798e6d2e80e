// The fuzzers' properties, on inputs from a seeded generator. --gtest_random_seed draws others.

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "tests/fuzz/targets.h"

namespace quantd::fuzz {
namespace {

// A property holds trivially if every input is refused, or none is.
void ExpectAcceptedAndRefused(bool (*property)(std::span<const uint8_t>), int count) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  std::vector<uint8_t> input(128);
  int accepted = 0;
  for (int i = 0; i < count; ++i) {
    std::ranges::generate(input, std::ref(random));
    accepted += property(input) ? 1 : 0;
  }
  EXPECT_GT(accepted, count / 10);
  EXPECT_LT(accepted, count - count / 10);
}

TEST(PropertyTest, DamagedRequestsAreServedOrRefusedWithAReasonAndLeaveNothing) {
  ExpectAcceptedAndRefused(Requests, 20000);
}

TEST(PropertyTest, DamagedLayoutsAreRefusedOrRoundTrip) { ExpectAcceptedAndRefused(Codecs, 20000); }

}  // namespace
}  // namespace quantd::fuzz
