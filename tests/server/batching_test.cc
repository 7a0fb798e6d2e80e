// Which waiting calls are merged, and that no caller can tell from its result.

#include <cmath>

#include "tests/server/engine_fixture.h"

namespace quantd::engine {
namespace {

using ::testing::ElementsAre;

struct Request {
  Tensor x;
  std::vector<Layer> layers = {{{ByName("w")}}};
  int64_t top_k = 0;
  RowOptions rows;
};

Request Row(uint64_t seed, const GemmOptions& options = {}) {
  return {Floats({1, kK}, seed), {{{ByName("w")}, options}}};
}

class BatchingTest : public EngineTest {
 protected:
  void SetUp() override {
    Start(1);
    Ok(Create({.name = "w"}));
  }

  // Queues the requests in order on a busy device, and checks that each gets the bytes that it
  // gets alone. Returns how many calls shared the GEMM of each.
  std::vector<int> RunTogether(const std::vector<Request>& requests) {
    const auto run = [&](size_t i, Call& own) {
      return Ok(engine->Chain(requests[i].layers, requests[i].x, requests[i].top_k, own,
                              requests[i].rows));
    };
    std::vector<ChainResult> results(requests.size());
    std::vector<Call> calls(requests.size());
    {
      std::list<std::jthread> callers;
      const Blocker busy = BlockQuickQueue();
      for (size_t i = 0; i < requests.size(); ++i) {
        callers.emplace_back([&, i] { results[i] = run(i, calls[i]); });
        AwaitDepth(static_cast<int>(i) + 2);
      }
    }
    std::vector<int> sizes;
    for (size_t i = 0; i < requests.size(); ++i) {
      const ChainResult alone = run(i, call);
      EXPECT_EQ(call.run().batch_calls, 1);
      EXPECT_EQ(results[i].y.Describe(), alone.y.Describe()) << i;
      EXPECT_TRUE(std::ranges::equal(results[i].y.bytes(), alone.y.bytes())) << i;
      EXPECT_TRUE(!alone.indices || SameTensor(results[i].indices.value(), *alone.indices)) << i;
      EXPECT_EQ(calls[i].run().trace.kernel, call.run().trace.kernel);
      EXPECT_GT(calls[i].run().queue_seconds, 0);
      sizes.push_back(calls[i].run().batch_calls);
    }
    return sizes;
  }
};

TEST_F(BatchingTest, WaitingCallsRunAsOneGemmInEveryKindOfMatrix) {
  for (const reference::MatrixKind& kind : reference::EveryMatrixKind()) {
    SCOPED_TRACE(Describe(kind));
    const int64_t k = Ok(Create({.name = "w"}, Ok(reference::RandomMatrix(kind, 16, 256, 1)))).k;
    Layer layer{{ByName("w")}};
    if (kind.scheme.preset == Preset::kNvfp4) layer.options.input_scaling = InputScaling::kPerToken;
    EXPECT_THAT(RunTogether({{Floats({k}, 1), {layer}},
                             {Floats({2, 3, k}, 2), {layer}},
                             {Floats({5, k}, 3), {layer}}}),
                ElementsAre(3, 3, 3));
  }
}

TEST_F(BatchingTest, LayersOfExpertsAreMergedWithTheirRoutes) {
  Ok(Create({.name = "up"}, Ok(reference::RandomExperts({}, 4, 64, kK, 1))));
  Ok(Create({.name = "down"}, Ok(reference::RandomExperts({}, 4, kN, 32, 2))));
  const auto moe = [](int64_t tokens, int64_t top) {
    Tensor ids = Ok(Tensor::Zeros(DType::kInt64, {tokens, top}));
    for (int64_t i = 0; i < ids.size(); ++i) ids.mutable_data<int64_t>()[i] = (i + tokens) % 5 - 1;
    return Request{Floats({tokens, kK}, tokens),
                   {{{ByName("up")}, {}, Nonlinearity::kGatedSilu}, {{ByName("down")}}},
                   0,
                   {ids, Floats({tokens, top}, tokens)}};
  };
  EXPECT_THAT(RunTogether({moe(1, 2), moe(5, 2), moe(2, 3), moe(3, 2)}), ElementsAre(3, 3, 1, 3));
}

TEST_F(BatchingTest, ABatchStopsAtTheRowsForWhichTheDevicePromisesEqualBits) {
  Start(1, {.max_batch_rows = 1000});
  Ok(Create({.name = "w"}));
  const auto rows = [](int64_t m) { return Request{Floats({m, kK}, m)}; };
  EXPECT_THAT(RunTogether({rows(20), rows(13), rows(40), rows(12), rows(1)}),
              ElementsAre(2, 2, 1, 2, 2));
}

TEST_F(BatchingTest, BatchingCanBeSwitchedOff) {
  Start(1, {.max_batch_rows = 0});
  Ok(Create({.name = "w"}));
  EXPECT_THAT(RunTogether({Row(1), Row(2)}), ElementsAre(1, 1));
}

TEST_F(BatchingTest, OfManyBriefCallsThatCannotMergeOneThreadRunsSeveralInOrder) {
  Start(1, {.max_batch_rows = 0});
  Ok(Create({.name = "w"}));
  std::latch release(1);
  std::vector<std::thread::id> runners;
  device->on_operation = [&] {
    release.wait();
    runners.push_back(std::this_thread::get_id());
  };
  std::list<std::jthread> callers;
  std::vector<std::thread::id> ids;
  for (int i = 0; i < 7; ++i) {
    const auto caller = [&] { EXPECT_TRUE(Gemm(ByName("w"), x).ok()); };
    ids.push_back(callers.emplace_back(caller).get_id());
    AwaitDepth(i + 1);
  }
  release.count_down();
  callers.clear();
  EXPECT_THAT(runners, ElementsAre(ids[0], ids[0], ids[0], ids[0], ids[4], ids[4], ids[6]));
}

TEST_F(BatchingTest, OnlyCallsWithTheSameWeightScalesBiasAndTypesAreMerged) {
  const reference::MatrixKind w8a8{.scheme = {.preset = Preset::kW8a8}};
  Ok(Create({.name = "w"}, Ok(reference::RandomMatrix(w8a8, kN, kK, 1))));
  Ok(Create({.name = "other"}, Ok(reference::RandomMatrix(w8a8, kN, kK, 2))));
  std::vector<Request> requests;
  for (const uint64_t seed : {1, 2}) {
    for (const GemmOptions& options : std::vector<GemmOptions>{{},
                                                               {.bias = Floats({kN}, 1)},
                                                               {.bias = Floats({kN}, 2)},
                                                               {.out_dtype = DType::kFloat32},
                                                               {.input_scale = 1},
                                                               {.input_scale = 0.25},
                                                               {.out_scale = 2}}) {
      requests.push_back(Row(seed, options));
    }
    requests.push_back({Floats({1, kK}, seed), {{{ByName("other")}}}});
    requests.push_back(Row(seed, {.out_dtype = DType::kFloat16}));
    requests.back().x = Ok(requests.back().x.Cast(DType::kBFloat16));
  }
  EXPECT_THAT(RunTogether(requests), ::testing::Each(2));
}

TEST_F(BatchingTest, AScaleOverAllRowsIsNeverShared) {
  const reference::MatrixKind nvfp4{.scheme = {.preset = Preset::kNvfp4, .group_size = 16}};
  Ok(Create({.name = "w"}, Ok(reference::RandomMatrix(nvfp4, kN, kK, 1))));
  EXPECT_THAT(RunTogether({Row(1), Row(2)}), ElementsAre(1, 1));
}

TEST_F(BatchingTest, ANanReachesNoOtherCallerAndNoRowsJoinNoBatch) {
  Request poisoned = Row(2);
  StoreFloat(DType::kFloat16, poisoned.x.mutable_data(), 77, NAN);
  EXPECT_THAT(RunTogether({Row(1), poisoned, Row(3)}), ElementsAre(3, 3, 3));
  const Blocker busy = BlockQuickQueue();
  EXPECT_EQ(Ok(Gemm(ByName("w"), Floats({0, kK}))).shape(), (Shape{0, kN}));
}

TEST_F(BatchingTest, ChainsAndSearchesAreMergedWithTheirOwnKind) {
  Ok(Create({.name = "square"}, Matrix(2, kK)));
  const auto chain = [](uint64_t seed, Nonlinearity nonlinearity, int64_t top_k) {
    return Request{
        Floats({2, kK}, seed), {{{ByName("square")}, {}, nonlinearity}, {{ByName("w")}}}, top_k};
  };
  using enum Nonlinearity;
  EXPECT_THAT(RunTogether({chain(1, kRelu, 0), chain(2, kRelu, 3), chain(3, kSilu, 0),
                           chain(4, kRelu, 0), chain(5, kRelu, 4), chain(6, kRelu, 3), Row(7)}),
              ElementsAre(2, 2, 1, 2, 1, 2, 1));
}

TEST_F(BatchingTest, CallsWhoseBatchRunsOutOfMemoryAreServedOneByOne) {
  device->most_rows = 3;
  EXPECT_THAT(RunTogether({Row(1), Row(2), Row(3), Row(4)}), ElementsAre(1, 1, 1, 1));
}

TEST_F(BatchingTest, ACallerWhoGivesUpDuringABatchHarmsNoOther) {
  const Tensor expected = Ok(Gemm(ByName("w"), x));
  std::array<CancellableCall, 3> calls;
  std::array<absl::StatusOr<Tensor>, 3> results;
  std::latch release(1);
  device->on_operation = [&, first = device->operations + 1] {
    release.wait();
    if (device->operations > first) calls[0].cancelled = calls[1].cancelled = true;
  };
  std::list<std::jthread> callers;
  callers.emplace_back([&] { EXPECT_TRUE(Gemm(ByName("w"), x).ok()); });
  for (int i = 0; i < 3; ++i) {
    AwaitDepth(i + 1);
    callers.emplace_back([&, i] { results[i] = GemmOn(*engine, ByName("w"), x, {}, calls[i]); });
  }
  AwaitDepth(4);
  release.count_down();
  callers.clear();
  EXPECT_TRUE(Fails(results[1].status(), kCancelled));
  EXPECT_TRUE(SameTensor(Ok(results[2]), expected));
  EXPECT_EQ(calls[2].run().batch_calls, 3);
}

TEST_F(BatchingTest, CallsThatWaitWithoutAThreadAreMergedAndToldWhenTheyAreDue) {
  const std::array requests = {Row(1), Row(2), Row(3)};
  std::array<Call, 3> calls;
  std::vector<std::unique_ptr<PendingChain>> pending;
  std::array<std::latch, 3> due = {std::latch(1), std::latch(1), std::latch(1)};
  std::latch release(1);
  device->on_operation = [&] { release.wait(); };
  const std::jthread busy([&] { EXPECT_TRUE(Gemm(ByName("w"), x).ok()); });
  AwaitDepth(1);
  for (size_t i = 0; i < requests.size(); ++i) {
    pending.push_back(Ok(engine->BeginChain(requests[i].layers, requests[i].x, 0, calls[i])));
    EXPECT_TRUE(pending[i]->Join([&due, i] { due[i].count_down(); }));
  }
  EXPECT_FALSE(due[0].try_wait());
  release.count_down();
  for (size_t i = 0; i < requests.size(); ++i) {
    due[i].wait();
    EXPECT_TRUE(pending[i]->is_done());  // They are brief, so the busy thread has run them.
    const Tensor y = Ok(pending[i]->Finish()).y;
    Call alone;
    EXPECT_TRUE(SameTensor(y, Ok(engine->Chain(requests[i].layers, requests[i].x, 0, alone)).y));
    EXPECT_EQ(calls[i].run().batch_calls, 3);
  }
}

TEST_F(BatchingTest, ACallThatHasWaitedWithoutAThreadCanStillGiveUp) {
  const Request request = Row(1);
  CancellableCall own;
  const Blocker busy = BlockQuickQueue();
  const auto pending = Ok(engine->BeginChain(request.layers, request.x, 0, own));
  ASSERT_TRUE(pending->Join([] { ADD_FAILURE(); }));
  own.cancelled = true;
  EXPECT_TRUE(Fails(pending->Finish().status(), kCancelled));
  AwaitDepth(1);
}

TEST_F(BatchingTest, AChainOrABatchOfThemStopsOnceAllItsCallersHaveGone) {
  Ok(Create({.name = "square"}, Matrix(2, kK)));
  // Too long to be brief, since a brief call is finished whatever its caller does.
  const std::vector<Layer> layers(100, {{ByName("square")}});
  for (const int count : {1, 3}) {
    std::vector<CancellableCall> calls(count);
    std::latch release(1);
    device->on_operation = [&, first = device->operations + 1] {
      release.wait();
      if (device->operations != first + 1) return;
      for (CancellableCall& own : calls) own.cancelled = true;
      std::this_thread::sleep_for(20 * kGiveUpPoll);
    };
    std::list<std::jthread> callers;
    callers.emplace_back([&] { EXPECT_TRUE(Gemm(ByName("w"), x).ok()); });
    for (int i = 0; i < count; ++i) {
      AwaitDepth(i + 1);
      callers.emplace_back([&, i] {
        EXPECT_TRUE(Fails(engine->Chain(layers, x, 0, calls[i]).status(), kCancelled)) << count;
      });
    }
    AwaitDepth(count + 1);
    release.count_down();
  }
}

}  // namespace
}  // namespace quantd::engine
