// The GPU's layout and its plans, on the host.

#include <array>
#include <cstring>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "devices/self_test.h"
#include "kernels/cuda/layout/mxfp4.h"
#include "kernels/cuda/plan/plan.h"
#include "kernels/cuda/plan/slab_plan.h"
#include "tests/kernels/fixture.h"

namespace quantd::testing {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

constexpr std::pair<int, GpuLimits> kGpus[] = {{80, {108, 166912}}, {89, {58, 101376}},
                                               {86, {1, 101376}},   {90, {132, 232448}},
                                               {90, {7, 232448}},   {100, {148, 232448}}};

SlabPlan PlanFor(const Quantized& matrix, int capability) {
  return PlanSlabs({&matrix, 1}, ChooseKernel(matrix.scheme, matrix.float_type(), capability));
}

template <typename Body>
void ForEveryPlace(const SlabMatrix& w, const Body& body) {
  for (int64_t panel = 0; panel < w.panels(); ++panel) {
    for (int slab = 0; slab < w.SlabCount(panel); ++slab) {
      for (int i = 0; i < w.layout.rows() * w.layout.slab_codes(); ++i) {
        body(SlabPlace{panel, slab, i / w.layout.slab_codes(), i % w.layout.slab_codes()});
      }
    }
  }
}

// Packs a matrix and reads it back as [n, k].
Tensor RoundTrip(const Quantized& matrix, int capability) {
  const SlabPlan plan = PlanFor(matrix, capability);
  const auto or_null = [](const std::vector<int32_t>& values) {
    return values.empty() ? nullptr : values.data();
  };
  std::vector<uint32_t> words(plan.size_bytes() / 4);
  SlabMatrix w = plan.matrix;
  w.words = words.data();
  w.panel_starts = or_null(plan.panel_starts);
  w.runs = or_null(plan.runs);
  const SlabSource source{matrix.View(), or_null(plan.order), plan.columns};
  ForEveryPlace(w, [&](const SlabPlace& place) {
    PackCode(source, w, place, [](uint32_t* word, uint32_t bits) { *word |= bits; });
  });
  Tensor operands = Ok(Tensor::Zeros(DType::kFloat32, {matrix.n, matrix.k}));
  ForEveryPlace(w, [&](const SlabPlace& place) {
    const SlabOperand operand = ReadOperand(w, place);
    const int64_t n = place.panel * w.layout.rows() + place.row;
    const int k = source.InputOf(operand.column);
    if (!IsFinite(operand.value)) ADD_FAILURE() << "padding would turn a zero of x into NaN";
    if (n < matrix.n && k >= 0) operands.mutable_data<float>()[n * matrix.k + k] += operand.value;
  });
  return operands;
}

TEST(SlabTest, EveryWeightIsStoredOnceAndReadsBack) {
  for (const MatrixKind& kind : EveryMatrixKind()) {
    const Quantized matrix = MatrixOf(kind, 140, 300);
    const QuantizedView w = matrix.View();
    const Tensor expected = Filled(DType::kFloat32, w.n, w.k,
                                   [&](int64_t n, int64_t k) { return GemmOperandAt(w, n, k); });
    for (const int capability : {80, 89, 90}) {
      EXPECT_TRUE(SameTensor(RoundTrip(matrix, capability), expected)) << Describe(kind);
    }
  }
}

// Two blocks in each row, under these exponents.
Quantized Mxfp4Under(const std::vector<std::array<uint8_t, 2>>& exponents) {
  Quantized matrix = MatrixOf({{Preset::kMxfp4, 32}}, std::ssize(exponents), 64);
  std::memcpy(matrix.scales->mutable_data(), exponents.data(), 2 * exponents.size());
  return matrix;
}

void ExpectNarrowingKeepsEveryWeight(Preset preset, const Mxfp4Range& range) {
  std::vector<std::array<uint8_t, 2>> exponents;
  for (int greatest = 0; greatest < 253; ++greatest) {
    for (const int apart : {0, 1, range.greatest_exponent - range.least_exponent}) {
      exponents.push_back(
          {static_cast<uint8_t>(std::max(greatest - apart, 0)), static_cast<uint8_t>(greatest)});
    }
  }
  Quantized matrix = Mxfp4Under(exponents);
  matrix.scheme.preset = preset;
  ASSERT_EQ(Mxfp4ScaleSpread(matrix), range.spread());
  const NarrowedMxfp4 narrowed = Ok(NarrowMxfp4(matrix, range));
  const Tensor operands = RoundTrip(narrowed.matrix, 90);
  const QuantizedView w = matrix.View();
  for (int64_t i = 0; i < operands.size(); ++i) {
    ASSERT_EQ(operands.FloatAt(i) * narrowed.row_scales[i / w.k],
              GemmOperandAt(w, i / w.k, i % w.k));
  }
}

TEST(SlabTest, NarrowedMxfp4KeepsEveryWeightUnderEveryScale) {
  ExpectNarrowingKeepsEveryWeight(Preset::kMxfp4, kMxfp4AsHalves);
  ExpectNarrowingKeepsEveryWeight(Preset::kMxfp4afp8, kMxfp4AsE4m3);
}

TEST(SlabTest, TheSpreadOfMxfp4ScalesLeavesOutBlocksOfZeros) {
  for (const std::array<uint8_t, 2> exponents : {std::array<uint8_t, 2>{100, 118}, {118, 100}}) {
    Quantized matrix = Mxfp4Under({exponents});
    EXPECT_EQ(Mxfp4ScaleSpread(matrix), 18);
    std::memset(matrix.codes.mutable_data(), 0x80, kMxfp4GroupSize / 2);
    EXPECT_EQ(Mxfp4ScaleSpread(matrix), 0);
    const NarrowedMxfp4 narrowed = Ok(NarrowMxfp4(matrix, kMxfp4AsHalves));
    EXPECT_EQ(narrowed.row_scales[0] * narrowed.matrix.scales->FloatAt(2),
              DecodeE8m0(exponents[1]));
  }
}

TEST(SlabTest, UsualBFloat16ScalesGetTheShorterDecoder) {
  Quantized matrix = MatrixOf({{Preset::kW4a16, 128}, DType::kBFloat16}, 64, 256);
  EXPECT_EQ(PlanFor(matrix, 90).decoding, Decoding::kInt4Fused);
  matrix.scales->mutable_data<uint16_t>()[5] = EncodeBFloat16(-kFusedScaleLimit);
  EXPECT_EQ(PlanFor(matrix, 90).decoding, Decoding::kInt4Scaled);
}

TEST(SlabTest, ZeroBlocksTakeNoRoom) {
  for (const int side : {16, 32, 64, 128}) {
    const Quantized matrix =
        MatrixOf({{Preset::kW16a16, kPerChannel, true, Sparsity::kBlock, side}}, 512, 2048);
    const SlabPlan plan = PlanFor(matrix, 80);
    const int64_t padding = plan.matrix.panels() * plan.matrix.layout.slab_bytes();
    EXPECT_LT(plan.size_bytes(), matrix.codes.size_bytes() + padding) << side;
  }
}

TEST(SlabTest, OnlyWeightsThatLeaveInt8GetTheClampingDecoder) {
  Quantized matrix = MatrixOf({{Preset::kW4a8, 128}}, 8, 256);
  matrix.scales = Filled(DType::kFloat16, 8, 2, [](int64_t, int64_t) { return 16.0625F; });
  EXPECT_EQ(PlanFor(matrix, 80).decoding, Decoding::kInt4Rescaled);  // -128.5 rounds to -128.
  matrix.scales->mutable_data<uint16_t>()[11] += 1;
  EXPECT_EQ(PlanFor(matrix, 80).decoding, Decoding::kInt4RescaledClamped);
}

void ExpectPlansFit(int capability, const SlabMatrix& w, const GpuLimits& gpu) {
  for (const int64_t m : {1, 17, 64, 256}) {
    const Kernel& kernel = ChooseKernel(w.scheme, w.float_type, capability);
    ASSERT_FALSE(CandidatePlans(kernel, w, m, gpu).empty());
    const TilePlan plan = PlanTiles(kernel, w, m, gpu);
    const TileGeometry geometry = GeometryOf(w, m, plan);
    ASSERT_LE(geometry.shared_bytes, gpu.block_shared_bytes);
    ASSERT_GE(plan.shares_weights ? plan.token_stages : plan.stages, 2);
    ASSERT_LE(plan.blocks, std::min<int64_t>(geometry.tiles * geometry.tile_steps, INT32_MAX));
    ASSERT_TRUE(!plan.stream_k ||
                plan.blocks <= int64_t{kMaxBlocksPerMultiprocessor} * gpu.multiprocessors);
  }
}

TEST(TilePlanTest, EveryShapeGetsAPlanThatFitsEveryGpu) {
  for (const MatrixKind& kind : EveryMatrixKind()) {
    const Quantized small = MatrixOf(kind, 1, 256);
    for (const auto& [n, slabs] :
         {std::pair(1, 1), {4096, 32}, {28672, 64}, {10'000'000, 3}, {1 << 30, 1024}}) {
      SCOPED_TRACE(Describe(kind) + ", N = " + std::to_string(n));
      for (const auto& [capability, gpu] : kGpus) {
        SlabMatrix w = PlanFor(small, capability).matrix;
        w.n = n;
        w.slabs_per_panel = w.k_slabs = slabs;
        ExpectPlansFit(capability, w, gpu);
      }
    }
  }
}

SlabMatrix HopperMatrix(const Scheme& scheme, int64_t n, int k_slabs) {
  SlabMatrix w = PlanFor(MatrixOf({scheme}, 1, 256), 90).matrix;
  w.n = n;
  w.slabs_per_panel = w.k_slabs = k_slabs;
  return w;
}

TEST(TilePlanTest, OneTokenStaysWholeInSharedMemoryIfItFitsAndKeepsTheDivisionOfMore) {
  const GpuLimits gpu{132, 232448};
  for (const auto& [k_slabs, fits] : {std::pair(32, true), {256, true}, {257, false}}) {
    const SlabMatrix w = HopperMatrix({Preset::kW4a16, 128}, 4096, k_slabs);
    const Kernel& kernel = ChooseKernel(w.scheme, w.float_type, 90);
    const TilePlan one = PlanTiles(kernel, w, 1, gpu);
    const TilePlan two = PlanTiles(kernel, w, 2, gpu);
    EXPECT_EQ(one.has_lone_token(), fits) << k_slabs;
    EXPECT_FALSE(two.has_lone_token());
    EXPECT_EQ(std::tuple(one.tile_panels, one.workers, one.blocks, one.splits),
              std::tuple(two.tile_panels, two.workers, two.blocks, two.splits));
  }
}

TEST(TilePlanTest, CopiesOfXStopAtItsLastGroupOfTokensAndTakeOnlyWholeBoxesTogether) {
  const SlabMatrix w = HopperMatrix({Preset::kW4a16, 128}, 4096, 32);
  const auto copy = [&](int tile_tokens, int tokens, int row_bytes, Pairing pairing) {
    const TilePlan plan{.mainloop = Mainloop::kWarpgroup,
                        .tile_tokens = tile_tokens,
                        .tile_panels = 1,
                        .workers = 4,
                        .pairing = pairing};
    const TokenCopy found = TokenCopyFor(w, plan, GeometryOf(w, tokens, plan), tokens, row_bytes);
    return std::pair(found.tokens, found.boxes);
  };
  using enum Pairing;
  EXPECT_EQ(copy(16, 5, 8192, kNone), std::pair(8, 8));
  EXPECT_EQ(copy(16, 9, 8192, kNone), std::pair(16, 8));
  EXPECT_EQ(copy(16, 9, 8192 - 16, kNone), std::pair(9, 1));
  EXPECT_EQ(copy(64, 20, 8192, kNone), std::pair(20, 1));
  EXPECT_EQ(copy(128, 20, 8192, kSharesTokens), std::pair(16, 1));
}

TEST(TilePlanTest, TheFirstSlabsThatAKernelAsksForLieInsideTheMatrix) {
  const GpuLimits gpu{132, 232448};
  for (const auto& [n, k_slabs] : {std::pair(1, 1), {200, 7}, {4096, 32}, {151936, 20}}) {
    const SlabMatrix w = HopperMatrix({Preset::kW4a16, 128}, n, k_slabs);
    for (const int64_t m : {1, 100, 1000}) {
      for (const TilePlan& plan :
           CandidatePlans(ChooseKernel(w.scheme, w.float_type, 90), w, m, gpu)) {
        const FirstSlabs first = ArgsOf(w, m, plan, GeometryOf(w, m, plan)).first_slabs;
        ASSERT_EQ(first.runs == 0, plan.stream_k) << Describe(plan);
        ASSERT_LE((int64_t{first.runs} - 1) * first.pitch + first.bytes,
                  w.panels() * k_slabs * w.layout.slab_bytes())
            << Describe(plan);
      }
    }
  }
}

TEST(TilePlanTest, StartUpChecksWholeTilesOfEveryHopperKernel) {
  for (const MatrixKind& kind : EveryMatrixKind()) {
    const Quantized matrix = MatrixOf(kind, kUnsplitCheck.n, kUnsplitCheck.k);
    const Kernel& kernel = ChooseKernel(matrix.scheme, matrix.float_type(), 90);
    if (kernel.mainloop != Mainloop::kWarpgroup) continue;
    const TilePlan plan =
        PlanTiles(kernel, PlanFor(matrix, 90).matrix, kUnsplitCheck.m, {132, 232448});
    EXPECT_FALSE(plan.exchanges() || plan.stream_k) << Describe(kind) << ": " << Describe(plan);
  }
}

TEST(TilePlanTest, TunedPlanOverridesTheModelUnlessItIsNoCandidate) {
  const SlabMatrix w = HopperMatrix({Preset::kW4a16, 128}, 4096, 32);
  const Kernel& kernel = ChooseKernel(w.scheme, w.float_type, 90);
  GpuLimits gpu{132, 232448};
  const TilePlan modelled = PlanTiles(kernel, w, 100, gpu);
  std::array rows = {TunedPlan{"", kernel.name, w.layout.slab_bytes(), w.panels(), w.k_slabs, 112,
                               CandidatePlans(kernel, w, 100, gpu).back()}};
  ASSERT_NE(rows[0].plan, modelled);
  gpu.tuned = rows;
  EXPECT_EQ(PlanTiles(kernel, w, 100, gpu), rows[0].plan);
  rows[0].plan.stages = 99;
  EXPECT_EQ(PlanTiles(kernel, w, 100, gpu), modelled);

  // Whatever the table says of fewer tokens, they follow the division of the most.
  const auto division = [](const TilePlan& plan) {
    return std::tuple(plan.tile_panels, plan.workers, plan.blocks, plan.stream_k, plan.pairing);
  };
  for (const int tokens : {8, 16, 32}) {
    rows[0].tokens = tokens;
    for (const TilePlan& plan : CandidatePlans(kernel, w, tokens, gpu)) {
      rows[0].plan = plan;
      for (const int m : {1, 9, 17}) {
        ASSERT_EQ(division(PlanTiles(kernel, w, m, gpu)), division(PlanTiles(kernel, w, 32, gpu)));
      }
    }
  }
}

TEST(TilePlanTest, TableHasTheRowsOfEachGpuApart) {
  const std::span<const TunedPlan> rows = TunedPlansOf("NVIDIA H100 80GB HBM3");
  EXPECT_FALSE(rows.empty());
  for (const TunedPlan& row : rows) {
    EXPECT_EQ(std::ranges::count(Kernels(), row.kernel, &Kernel::name), 1) << row.kernel;
    EXPECT_EQ(row.tokens, TokenClass(row.tokens));
  }
  EXPECT_TRUE(TunedPlansOf("NVIDIA H100").empty());
  EXPECT_TRUE(TunedPlansOf("NVIDIA H200 NVL").empty());
}

TEST(TilePlanTest, EveryRowOfTheTableIsTaken) {
  std::map<std::pair<std::string_view, int>, SlabMatrix> layouts;
  for (const MatrixKind& kind : EveryMatrixKind()) {
    for (const int group_size : {kind.scheme.group_size, 128}) {
      MatrixKind varied = kind;
      if (kind.scheme.group_size > 0 && CodeTypeOf(kind.scheme.preset) != CodeType::kE2m1) {
        varied.scheme.group_size = group_size;
      }
      Quantized matrix = MatrixOf(varied, 1, 256);
      if (const auto range = Mxfp4RangeOf(ChooseKernel(kind.scheme, kind.float_type, 90))) {
        matrix = Ok(NarrowMxfp4(matrix, *range)).matrix;
      }
      const SlabMatrix w = PlanFor(matrix, 90).matrix;
      layouts[{ChooseKernel(w.scheme, w.float_type, 90).name, w.layout.slab_bytes()}] = w;
    }
  }
  for (const std::string_view model : {"NVIDIA H100 80GB HBM3", "NVIDIA H200"}) {
    const GpuLimits gpu{132, 232448, TunedPlansOf(model)};
    for (const TunedPlan& row : gpu.tuned) {
      SCOPED_TRACE(absl::StrCat(model, ", ", row.kernel, ", ", row.panels, " panels of ",
                                row.k_slabs, " slabs, ", row.tokens, " tokens"));
      ASSERT_TRUE(layouts.contains({row.kernel, row.slab_bytes}));
      SlabMatrix w = layouts.at({row.kernel, row.slab_bytes});
      w.n = row.panels * w.layout.rows();
      w.slabs_per_panel = w.k_slabs = row.k_slabs;
      const Kernel& kernel = ChooseKernel(w.scheme, w.float_type, 90);
      EXPECT_EQ(Describe(PlanTiles(kernel, w, row.tokens, gpu)), Describe(row.plan));
    }
  }
}

TEST(TilePlanTest, BlocksTakeNoLongRunsOfABlockSparseMatrix) {
  SlabMatrix w =
      HopperMatrix({Preset::kW16a16, kPerChannel, true, Sparsity::kBlock, 64}, 21504, 128);
  w.slabs_per_panel = w.k_slabs / 2;
  const Kernel& kernel = ChooseKernel(w.scheme, w.float_type, 90);
  for (const int m : {1, 32, 256, 1024, 4096}) {
    const TilePlan plan = PlanTiles(kernel, w, m, {132, 232448});
    EXPECT_FALSE(plan.stream_k && plan.blocks < GeometryOf(w, m, plan).tiles)
        << m << ": " << Describe(plan);
  }
}

TEST(TilePlanTest, OneMoreTokenNeverDoublesTheWork) {
  SlabMatrix w = PlanFor(MatrixOf({{Preset::kW4a16, 128}}, 1, 256), 90).matrix;
  w.n = 151936;
  w.slabs_per_panel = w.k_slabs = 20;
  const Kernel& kernel = ChooseKernel(w.scheme, w.float_type, 90);
  for (int m = 33; m <= 1000; m += 16) {
    const TilePlan plan = PlanTiles(kernel, w, m, {132, 232448});
    const int whole = (m - 1) / plan.tile_tokens * plan.tile_tokens;
    EXPECT_LE(whole + WidthFor(w, plan, m - whole), 1.25 * m + 15) << m << ": " << Describe(plan);
  }
}

void ExpectGroupedPlansFit(const Kernel& kernel, const SlabMatrix& w, const GpuLimits& gpu) {
  const bool gates = kernel.mainloop == Mainloop::kWarpgroup;
  const TilePlan first = PlanGroupedTiles(kernel, w, {1, 4, 1, gates}, gpu);
  for (const int64_t tokens : {7, 32, 33, 5000}) {
    const Routing routing{tokens, 4, 1, gates};
    const TilePlan plan = PlanGroupedTiles(kernel, w, routing, gpu);
    ASSERT_GT(plan.blocks, 0);
    ASSERT_LE(GeometryOf(w, routing.rows(), plan).shared_bytes, gpu.block_shared_bytes);
    ASSERT_TRUE(tokens > kMostInvariantTokens || plan.step_slabs() == first.step_slabs());
  }
}

TEST(TilePlanTest, ExpertsGetAPlanThatFitsEveryGpuAndOneSplitOfKForFewTokens) {
  for (const MatrixKind& kind : EveryMatrixKind()) {
    if (kind.scheme.sparsity != Sparsity::kDense) continue;
    SCOPED_TRACE(Describe(kind));
    for (const auto& [capability, gpu] : kGpus) {
      SlabMatrix w = PlanFor(MatrixOf(kind, 256, 512), capability).matrix;
      const Kernel& kernel = ChooseKernel(w.scheme, w.float_type, capability);
      for (const int experts : {1, 128}) {
        w.experts = experts;
        if (kernel.is_tiled()) ExpectGroupedPlansFit(kernel, w, gpu);
      }
    }
  }
}

TEST(ScheduleTest, ExpertTileOrderVisitsEveryTileOnceAndPairsHaveTheSameTokens) {
  for (const bool pairs : {false, true}) {
    constexpr int kRowTiles = 6;
    const ExpertTileOrder order(kRowTiles, /*width=*/7, pairs);
    for (uint32_t token_tiles = 0; token_tiles < 30; ++token_tiles) {
      std::set<std::pair<uint32_t, uint32_t>> places;
      for (uint32_t tile = 0; tile < order.Tiles(token_tiles); ++tile) {
        const auto [row_tile, token_tile] = order.PlaceOf(tile, token_tiles);
        ASSERT_TRUE(row_tile < kRowTiles && token_tile < token_tiles);
        ASSERT_TRUE(!pairs || order.PlaceOf(tile ^ 1, token_tiles).token_tile == token_tile);
        places.emplace(row_tile, token_tile);
      }
      ASSERT_EQ(places.size(), kRowTiles * token_tiles);
    }
  }
}

TEST(ScheduleTest, DivisorDivides) {
  for (const uint32_t value : {1U, 2U, 3U, 7U, 56U, 641U, 65535U, 1U << 20, (1U << 31) - 1}) {
    for (const uint32_t number : {0U, 1U, value - 1, value, 123456789U, (1U << 31) - 1}) {
      EXPECT_EQ(Divisor(value).Quotient(number), number / value);
      EXPECT_EQ(Divisor(value).Remainder(number), number % value);
    }
  }
}

TEST(ScheduleTest, TileOrderVisitsEveryTileOnceAndPairsHaveTheSameTokens) {
  for (const bool pairs : {false, true}) {
    for (int token_tiles = 1; token_tiles < 40; ++token_tiles) {
      constexpr int kRowTiles = 6;
      const TileOrder order(kRowTiles, token_tiles, /*most_width=*/4, pairs);
      std::set<std::pair<uint32_t, uint32_t>> places;
      for (int tile = 0; tile < kRowTiles * token_tiles; ++tile) {
        const auto [row_tile, token_tile] = order.PlaceOf(tile);
        ASSERT_LT(row_tile, kRowTiles);
        ASSERT_LT(token_tile, token_tiles);
        ASSERT_TRUE(places.emplace(row_tile, token_tile).second);
        ASSERT_TRUE(!pairs || order.PlaceOf(tile ^ 1).token_tile == token_tile);
      }
    }
  }
}

TEST(ScheduleTest, SharedTilesKnowTheirBlocksAndUseDistinctSlotsAndCounters) {
  for (const auto& [tiles, steps, blocks] :
       {std::tuple(1, 128, 128), {32, 16, 132}, {168, 32, 264}, {1000, 3, 132}, {5, 7, 35}}) {
    const Schedule schedule = Schedule::Of(tiles, steps, blocks, /*stream_k=*/true);
    ASSERT_EQ(schedule.FirstStep(blocks), tiles * steps);
    std::vector<std::set<uint32_t>> blocks_of(tiles);
    for (int block = 0; block < blocks; ++block) {
      for (uint32_t step = schedule.FirstStep(block); step < schedule.FirstStep(block + 1);
           ++step) {
        blocks_of[step / steps].insert(block);
      }
    }
    std::set<uint32_t> slots;
    std::set<uint32_t> counters;
    for (int tile = 0; tile < tiles; ++tile) {
      const Sharers sharers = schedule.SharersOf(tile);
      ASSERT_EQ(sharers.first, *blocks_of[tile].begin());
      ASSERT_EQ(sharers.count, blocks_of[tile].size());
      if (sharers.count == 1) continue;
      EXPECT_TRUE(counters.insert(sharers.first).second);
      for (uint32_t i = 0; i < sharers.count; ++i)
        EXPECT_TRUE(slots.insert(sharers.Slot(i)).second);
    }
  }
}

}  // namespace
}  // namespace quantd::testing
