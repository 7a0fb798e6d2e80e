// Top-k with masks and over lists on every device, against a sort of the device's own products.

#include "ops/mask.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "formats/stack.h"
#include "ops/list_call.h"
#include "ops/ranking.h"
#include "tests/kernels/network.h"
#include "tests/support/devices.h"

namespace quantd::testing {
namespace {

using enum DType;

const GemmOptions kInFloat32 = {.out_dtype = kFloat32};

// Scores that no order of sums changes: the codes and x are small integers, and the scales 1.
Quantized ExactRows(int64_t n, int64_t k) {
  Quantized w = MatrixOf({{Preset::kW4a16, kPerChannel}}, n, k);
  w.scales = Filled(kFloat16, n, 1, [](int64_t, int64_t) { return 1; });
  return w;
}
Tensor ExactQueries(int64_t m, int64_t k, DType dtype = kFloat16) {
  return Filled(dtype, m, k, [](int64_t query, int64_t i) {
    return static_cast<float>((query * 7919 + i * i * 31 + query * i) % 61 - 30);
  });
}

bool Scattered(int64_t query, int64_t row) {
  return (row * 2654435761 + query * 977) / 64 % 2 == 0;
}

class MaskTest : public DeviceTest {};
QUANTD_TEST_ON_DEVICES(MaskTest, TestDeviceNames());

TEST_P(MaskTest, ExcludedRowsNeverAppearAndTheRestIsMinusOne) {
  const Allows masks[] = {
      Scattered, [](int64_t, int64_t) { return false; }, [](int64_t, int64_t) { return true; },
      [](int64_t query, int64_t row) { return row >= 700 + query && row < 790; },
      [](int64_t query, int64_t row) { return row % 1000 == query % 3; }};
  for (const int64_t n : {5, 2501}) {
    const Quantized w = ExactRows(n, 32);
    Network network(device());
    network.Layer(Nonlinearity::kNone, kInFloat32).Weight(w);
    for (const int64_t m : {1, 5, 40}) {
      Tensor x = ExactQueries(m, w.k);
      if (m > 1) StoreFloat(kFloat16, x.mutable_data(), w.k, QuietNan());
      const Tensor y = Resident(device(), w).Times(x, kInFloat32);
      for (const Allows& allows : masks) {
        const Allows for_all = [&](int64_t, int64_t row) { return allows(0, row); };
        for (const int k : {1, 10, 300}) {
          SCOPED_TRACE(absl::StrCat(k, " of ", y.Describe(), " by mask ", &allows - masks));
          ExpectSame(network.Run(x, k, {.mask = MaskOf(m, n, allows)}), BestOf(y, k, allows));
          ExpectSame(network.Run(x, k, {.mask = MaskOf(1, n, allows)}), BestOf(y, k, for_all));
        }
      }
    }
  }
}

TEST_P(MaskTest, EveryKindOfMatrixIsRankedFromAnyRow) {
  const Allows allows = [](int64_t query, int64_t row) {
    return row > 520 && Scattered(query, row);
  };
  for (const MatrixKind& kind : EveryMatrixKind()) {
    SCOPED_TRACE(Describe(kind));
    const Quantized w = MatrixOf(kind, 700, 160);
    const Tensor bias = Gaussian(kFloat32, {w.n});
    const Tensor x = Gaussian(kind.float_type, {3, w.k});
    Network network(device());
    network.Layer(Nonlinearity::kNone, kInFloat32).Weight(w, bias);
    const ChainResult best = network.Run(x, 4, {.mask = MaskOf(3, w.n, allows)});
    const ChainResult expected =
        BestOf(Resident(device(), w, bias).Times(x, kInFloat32), 4, allows);
    EXPECT_TRUE(SameTensor(best.indices.value(), expected.indices.value()));
    for (int64_t i = 0; i < best.y.size(); ++i) {
      EXPECT_NEAR(best.y.FloatAt(i), expected.y.FloatAt(i), 1e-3 * expected.y.FloatAt(i));
    }
  }
}

TEST_P(MaskTest, ACallThatIsRepeatedFollowsItsNewMask) {
  const Quantized w = ExactRows(600, 32);
  const Tensor x = ExactQueries(1, w.k);
  const Tensor y = Resident(device(), w).Times(x, kInFloat32);
  Network network(device());
  network.Layer(Nonlinearity::kNone, kInFloat32).Weight(w);
  for (int64_t round = 0; round < 8; ++round) {
    const Allows allows = [round](int64_t, int64_t row) { return row % 8 == round; };
    ExpectSame(network.Run(x, 5, {.mask = MaskOf(1, w.n, allows)}), BestOf(y, 5, allows));
  }
}

TEST_P(MaskTest, AListIsRankedAsTheWeightThatItsRowsWouldMake) {
  const std::vector<Quantized> parts = {ExactRows(1003, 32), ExactRows(1, 32), ExactRows(70, 32),
                                        ExactRows(1003, 32)};
  const Quantized whole = Ok(StackRows(parts));
  const Tensor x = ExactQueries(3, whole.k);
  const Tensor bias = ExactQueries(1, whole.n, kFloat32).Reshaped({whole.n});
  const Tensor y = Resident(device(), whole, bias).Times(x, kInFloat32);
  LayerOptions layer{.options = {.bias = bias, .out_dtype = kBFloat16}};
  for (const Quantized& part : parts) layer.matrices.push_back(&part);
  for (const int k : {1, 100, kMaxTopK}) {
    const ListCall list = Ok(MakeListCall(layer, x, k, {.mask = MaskOf(3, whole.n, Scattered)}));
    Ranking ranking = Ok(Ranking::Make(3, k));
    for (size_t i = parts.size(); i-- > 0;) {
      Trace trace;
      const auto weight = Ok(device().Load(parts[i], std::nullopt, trace));
      const std::array<const ResidentWeight*, 1> weights = {weight.get()};
      ranking.Merge(Ok(device().Chain(weights, list.parts[i].call, absl::OkStatus, trace)),
                    list.parts[i].first_row);
    }
    const ChainResult best = BestOf(y, k, Scattered);
    ExpectSame(Ok(std::move(ranking).Finish(list.out_dtype)),
               {Ok(best.y.Cast(kBFloat16)), best.indices});
  }
}

class LargeMaskTest : public DeviceTest {};
QUANTD_TEST_ON_DEVICES(LargeMaskTest, (std::vector<std::string>{"cpu", "gpu", "gpu_as_sm80"}));

// Scores that rise with the row defeat every threshold that earlier rows have set.
TEST_P(LargeMaskTest, ManyQueriesOverManyRowsMissNoneInWhateverOrderTheScoresCome) {
  const bool is_cpu = GetParam() == "cpu";
  const int64_t queries = is_cpu ? 12 : 700;  // A GPU then ranks the rows in three ranges.
  const Quantized w = ExactRows(is_cpu ? 100'000 : 200'003, 32);
  constexpr int64_t kMasks = 4;  // They take turns.
  const std::vector masks(queries / kMasks, MaskOf(kMasks, w.n, Scattered));
  const RowOptions masked{.mask = Ok(Concatenate(masks))};
  for (const float slope : {0.0F, 50.0F, -50.0F}) {
    const auto rising = [slope](int64_t, int64_t row) { return slope * static_cast<float>(row); };
    const Tensor bias = Filled(kFloat32, 1, w.n, rising).Reshaped({w.n});
    const Tensor x = ExactQueries(queries, w.k, slope == 0 ? kFloat32 : kFloat16);
    Resident resident(device(), w, bias);
    Network network(device());
    network.Layer(Nonlinearity::kNone, kInFloat32).Weight(w, bias);
    const auto check = [&](const RowOptions& rows, const Allows& allows) {
      for (const int k : {10, kMaxTopK}) {
        const ChainResult best = network.Run(x, k, rows);
        for (int64_t query = 0; query < queries; query += is_cpu ? 11 : 349) {
          const Allows own = [&](int64_t, int64_t row) { return allows(query, row); };
          ExpectSame({best.y.Rows(query, 1), best.indices.value().Rows(query, 1)},
                     BestOf(resident.Times(x.Rows(query, 1), kInFloat32), k, own));
        }
      }
    };
    check({}, [](int64_t, int64_t) { return true; });
    check(masked, [](int64_t query, int64_t row) { return Scattered(query % kMasks, row); });
  }
}

TEST_P(LargeMaskTest, RunsThatLieFarApartAreRankedTogether) {
  const Quantized w = ExactRows(20'000, 4096);
  const Allows allows = [](int64_t query, int64_t row) {
    return row % 9700 < 300 + query || row == 19'999;
  };
  Network network(device());
  network.Layer(Nonlinearity::kNone, kInFloat32).Weight(w);
  const Tensor x = ExactQueries(2, w.k);
  const RowOptions rows{.mask = MaskOf(2, w.n, allows)};
  EXPECT_EQ(Ok(network.Plan(x, 1, rows)).params.ranked_rows.size(), 3);
  const Tensor y = Resident(device(), w).Times(x, kInFloat32);
  for (const int k : {10, kMaxTopK}) ExpectSame(network.Run(x, k, rows), BestOf(y, k, allows));
}

TEST_P(LargeMaskTest, TheSieveOfLaterRangesDropsNoneOfTheBest) {
  const Quantized w = ExactRows(22'003, 4096);
  const auto of_row = [](int64_t, int64_t row) { return row % 1001 == 7 ? -INFINITY : 0; };
  const Tensor bias = Filled(kFloat32, 1, w.n, of_row).Reshaped({w.n});
  Resident resident(device(), w, bias);
  Network network(device());
  network.Layer(Nonlinearity::kNone, kInFloat32).Weight(w, bias);
  for (const int64_t m : {4, 21, 70, 300}) {
    if (GetParam() == "cpu" && m > 4) break;
    for (const DType dtype : {kFloat16, kBFloat16, kFloat32}) {
      Tensor x = ExactQueries(m, w.k, dtype);
      for (int i = 0; i < w.k; ++i) StoreFloat(dtype, x.mutable_data(), i, 0);  // All tie.
      StoreFloat(dtype, x.mutable_data(), w.k, QuietNan());
      // Beside this, limbs lose the last query. Only the rows that ignore it are allowed.
      if (dtype != kFloat16) StoreFloat(dtype, x.mutable_data(), (m - 1) * w.k, 0x1p100F);
      const Tensor y = resident.Times(x, kInFloat32);
      const Allows allows = [&](int64_t query, int64_t row) {
        return row % 10'240 < 1500 && (query < m - 1 || y.FloatAt(query * w.n + row) < 0x1p99F);
      };
      const RowOptions rows{.mask = MaskOf(m, w.n, allows)};
      SCOPED_TRACE(x.Describe());
      ASSERT_EQ(Ok(network.Plan(x, 1, rows)).params.ranked_rows.size(), 3);
      for (const int k : {1, 10, 256}) ExpectSame(network.Run(x, k, rows), BestOf(y, k, allows));
    }
  }
}

TEST(MaskPlanTest, LongRunsOfExcludedRowsAreLeftOutInAtMost32Ranges) {
  // 16 MiB are 512 of its rows.
  const Quantized w = {.scheme = {Preset::kW4a16, 128}, .n = 200'001, .k = 1 << 16};
  const auto ranges = [&](const Allows& allows) {
    const LayerOptions layer{{&w}};
    return Ok(MakeChainCall({&layer, 1}, Tensor::Placeholder(kFloat16, {2, w.k}), 1,
                            {.mask = MaskOf(2, w.n, allows)}))
        .params.ranked_rows;
  };
  using ::testing::ElementsAre;
  EXPECT_THAT(ranges(Scattered), ElementsAre(RowRange{0, w.n}));
  EXPECT_THAT(ranges([](int64_t, int64_t) { return false; }), ElementsAre(RowRange{0, 256}));
  EXPECT_THAT(ranges([](int64_t query, int64_t row) {
                return query == 0 ? row == 300 || row == 800 : row == 1536 || row == 200'000;
              }),
              ElementsAre(RowRange{256, 768}, RowRange{1536, 256}, RowRange{199'936, 65}));
  const auto squares = [](int64_t, int64_t row) {
    const auto root = static_cast<int64_t>(std::sqrt(row / 64));
    return root * root * 64 == row;
  };
  const auto many = ranges(squares);
  EXPECT_THAT(many.size(), ::testing::AllOf(::testing::Gt(28), ::testing::Le(32)));
  for (int64_t row = 0; row < w.n; row += 64) {
    const auto holds = [row](RowRange range) {
      return row >= range.first && row < range.first + range.count;
    };
    EXPECT_TRUE(!squares(0, row) || std::ranges::count_if(many, holds) == 1) << row;
  }
}

TEST(MaskPlanTest, AWrongMaskIsRefusedAndARightOneUsedInPlace) {
  const Quantized w = ExactRows(20, 32);
  const LayerOptions layer{{&w}};
  const auto plan = [&](const Tensor& mask, int k = 1) {
    return MakeChainCall({&layer, 1}, Gaussian(kFloat16, {2, 2, 32}), k, {.mask = mask});
  };
  const Tensor mask = MaskOf(4, 20, Scattered);
  EXPECT_TRUE(Refused(plan(mask).status(), {"mask is uint8 [4, 3]", "[3]", "[2, 2, 3]"}));
  EXPECT_TRUE(Refused(plan(Gaussian(kFloat32, {3})).status(), {"mask is float32"}));
  EXPECT_TRUE(Refused(plan(mask, 0).status(), {"mask", "top_k"}));
  const ChainCall call = Ok(plan(mask.Reshaped({2, 2, 3})));
  EXPECT_EQ(call.mask.value().data(), mask.data());
  EXPECT_FALSE(DifferInRowsAlone(call, call));
}

}  // namespace
}  // namespace quantd::testing
