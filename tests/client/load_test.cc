#include "client/load/load.h"

#include <gtest/gtest.h>

#include <chrono>
#include <thread>

namespace quantd::load {
namespace {

using namespace std::chrono_literals;

TEST(HistogramTest, QuantilesAreWithinAThousandthAtEveryScale) {
  for (const double unit : {1e-7, 1e-4, 1.0}) {
    Histogram times;
    for (int i = 1000; i > 0; --i) times.Add(i * unit);
    for (const int rank : {1, 250, 500, 1000}) {
      EXPECT_NEAR(times.Quantile(rank / 1000.0), rank * unit, rank * unit * 1.01e-3);
    }
  }
  EXPECT_EQ(Histogram().Quantile(0.5), 0);
}

TEST(LoadTest, EveryCallButTheFirstOfEachCallerIsASuccessOrAFailure) {
  std::atomic<int> calls = 0;
  std::atomic<bool> stop = false;
  Report report;
  const auto call = [&](int /*caller*/) -> absl::StatusOr<client::RunInfo> {
    const int number = ++calls;
    if (number == 100) stop = true;
    if (number % 10 == 0) return absl::ResourceExhaustedError("full");
    return client::RunInfo();
  };
  load::Run({.callers = 4, .seconds = 600, .stop = &stop}, call, report);
  EXPECT_EQ(report.failures[absl::StatusCode::kResourceExhausted], calls / 10);
  EXPECT_EQ(report.latency.count(), calls - 4 - calls / 10);
  EXPECT_EQ(report.first_failure.message(), "full");
}

TEST(LoadTest, AtAFixedRateAStallShowsInEveryCallThatItHeldUp) {
  int calls = 0;
  std::atomic<bool> stop = false;
  Report report;
  const auto call = [&](int /*caller*/) {
    if (++calls == 2) std::this_thread::sleep_for(100ms);
    stop = calls == 21;
    return client::RunInfo();
  };
  load::Run({.rate = 10000, .seconds = 600, .stop = &stop}, call, report);
  EXPECT_EQ(report.latency.count(), 20);
  EXPECT_GT(report.latency.Quantile(0), 0.09);
  EXPECT_GT(report.split_sum.late, 19 * 0.09);
  EXPECT_GT(report.unsent, 800);
}

}  // namespace
}  // namespace quantd::load
