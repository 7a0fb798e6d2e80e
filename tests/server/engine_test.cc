// The operations, weights and limits of the engine.

#include <algorithm>

#include "formats/stack.h"
#include "tests/server/engine_fixture.h"

namespace quantd::engine {
namespace {

TEST_F(EngineTest, AnIdleDeviceRunsTheCallOnItsOwnThreadAndSaysWhatRan) {
  std::thread::id runner;
  device->on_operation = [&] { runner = std::this_thread::get_id(); };
  EXPECT_EQ(Ok(GemmOn(*engine, matrix, Floats({2, 3, kK}), {}, call)).shape(), (Shape{2, 3, kN}));
  EXPECT_EQ(runner, std::this_thread::get_id());
  EXPECT_EQ(call.run().device, "0");
  EXPECT_NE(call.run().trace.kernel, "");
  EXPECT_EQ(device->memory_used_bytes(), 0);
}

TEST_F(EngineTest, NoRowsGiveAnEmptyResultWithoutALaunch) {
  EXPECT_EQ(Ok(GemmOn(*engine, matrix, Floats({0, kK}), {}, call)).shape(), (Shape{0, kN}));
  EXPECT_EQ(device->operations, 0);
}

TEST_F(EngineTest, ANameRetiresItsOldHolder) {
  const std::string old_id = Ok(Create({.name = "up"})).id;
  const std::string new_id = Ok(Create({.name = "up"})).id;
  EXPECT_EQ(Ok(engine->GetWeight(ByName("up"), call)).id, new_id);
  EXPECT_TRUE(Fails(engine->DeleteWeight(ById(old_id), call), kNotFound, {old_id}));
  EXPECT_EQ(device->memory_used_bytes(), matrix.size_bytes());
}

TEST_F(EngineTest, ARepeatedRequestChangesNothingWhileItsWeightLives) {
  const std::string id = Ok(Create({.name = "a", .request_id = "r"})).id;
  Ok(Create({.name = "b"}));
  EXPECT_EQ(Ok(Create({.name = "b", .request_id = "r"})).id, id);
  EXPECT_EQ(engine->stats().weights, 2);
  ASSERT_TRUE(engine->DeleteWeight(ById(id), call).ok());
  EXPECT_NE(Ok(Create({.request_id = "r"})).id, id);
}

TEST_F(EngineTest, ACreateCancelledDuringItsLoadRetiresNobody) {
  const std::string id = Ok(Create({.name = "up"})).id;
  CancellableCall leaving;
  device->on_operation = [&] { leaving.cancelled = true; };
  EXPECT_TRUE(
      Fails(engine->CreateWeight({&matrix, 1}, {.name = "up"}, leaving).status(), kCancelled));
  EXPECT_EQ(Ok(engine->GetWeight(ByName("up"), call)).id, id);
  EXPECT_EQ(device->memory_used_bytes(), matrix.size_bytes());
}

TEST_F(EngineTest, BadWeightOptionsAreRefusedBeforeTheDeviceIsUsed) {
  EXPECT_TRUE(Refused(Create({.name = "a\nb"}).status(), {"options.name", "a\\nb"}));
  EXPECT_TRUE(Refused(Create({.name = "a\u0085b"}).status(), {"control"}));
  EXPECT_TRUE(Fails(Create({.name = std::string(513, 'a')}).status(), kResourceExhausted,
                    {"--max-name-bytes"}));
  EXPECT_TRUE(Refused(Create({.request_id = std::string(129, 'a')}).status(), {"request_id"}));
  EXPECT_TRUE(Refused(Create({.bias = Floats({kN + 1})}).status(), {"options.bias", "[17]"}));
  EXPECT_TRUE(Refused(Create({.replicas = 2}).status(), {"options.replicas is 2", "at most 1"}));
  EXPECT_TRUE(Refused(engine->CreateWeight({}, {}, call).status(), {"blocks"}));
  EXPECT_EQ(device->operations, 0);
  EXPECT_TRUE(Create({.name = "../größe §"}).ok());
}

TEST_F(EngineTest, AWeightSharesNoMemoryWithItsRequest) {
  const Tensor bias = Floats({kN});
  const std::string id = Ok(Create({.bias = bias})).id;
  const WeightTensors kept = TensorsOf(id);
  EXPECT_TRUE(SameMatrix(kept.matrix, matrix));
  EXPECT_NE(kept.matrix.codes.data(), matrix.codes.data());
  EXPECT_NE(kept.bias->data(), bias.data());
  EXPECT_TRUE(
      SameTensor(Ok(Gemm(ById(id), x)), Ok(GemmOn(*engine, matrix, x, {.bias = bias}, call))));
}

TEST_F(EngineTest, KeepingStacksWhatQuantizeWouldReturn) {
  const std::vector<Tensor> sources = {Floats({5, kK}), Floats({7, kK})};
  const QuantizeOptions options{.scheme = {.name = "nvfp4"}};
  const std::vector<QuantizeResult> results = Ok(engine->Quantize(sources, options, call));
  const Weight weight = Ok(engine->QuantizeAndKeep(sources, options, {}, call));
  EXPECT_TRUE(SameMatrix(TensorsOf(weight.id).matrix,
                         Ok(StackRows({{results[0].matrix, results[1].matrix}}))));
  EXPECT_EQ(weight.losses.at(1).max_abs_error, results[1].loss.max_abs_error);
  EXPECT_TRUE(Refused(engine->QuantizeAndKeep({x, Floats({3, 64})}, options, {}, call).status(),
                      {"sources[1].shape", "K = 128"}));
}

TEST_F(EngineTest, PagesListEachWeightOnceInOrderOfIds) {
  std::vector<std::string> ids(7);
  for (std::string& id : ids) id = Ok(Create()).id;
  std::ranges::sort(ids);
  std::vector<std::string> listed;
  for (const Weight& weight : List(/*page_size=*/3)) listed.push_back(weight.id);
  EXPECT_EQ(listed, ids);
}

TEST_F(EngineTest, AThousandCreatesAndDeletesLeaveNothing) {
  for (int i = 0; i < 1000; ++i) {
    const std::string key = std::to_string(i);
    Ok(Create({.name = key, .request_id = key}));
    ASSERT_TRUE(engine->DeleteWeight(ByName(key), call).ok());
  }
  const Stats stats = engine->stats();
  EXPECT_EQ(stats.weights, 0);
  EXPECT_EQ(stats.weight_bytes, 0);
  EXPECT_EQ(stats.devices[0].memory_used_bytes, 0);
  EXPECT_EQ(stats.devices[0].budget_used_bytes, 0);
}

TEST_F(EngineTest, TheLimitOnWeightsRefusesANewOneButNotAReplacement) {
  Start(1, {.limits = {.max_weights = 2}});
  Ok(Create({.name = "a"}));
  Ok(Create());
  EXPECT_TRUE(Fails(Create().status(), kResourceExhausted, {"2 weights", "--max-weights"}));
  EXPECT_EQ(device->operations, 2);
  EXPECT_TRUE(Create({.name = "a"}).ok());
}

TEST_F(EngineTest, PlainFormsPastTheHostLimitAreRefusedBeforeTheDeviceIsUsed) {
  Start(1, {.limits = {.max_weight_bytes = size * 3 / 2, .device_budget = 9 * size}});
  const std::string id = Ok(Create()).id;
  EXPECT_TRUE(Fails(Create().status(), kResourceExhausted, {"--max-weight-bytes"}));
  EXPECT_TRUE(Fails(
      engine->QuantizeAndKeep({Floats({kN, kK})}, {.scheme = {.name = "w4a16"}}, {}, call).status(),
      kResourceExhausted, {"--max-weight-bytes"}));
  EXPECT_EQ(device->operations, 1);
  ASSERT_TRUE(engine->DeleteWeight(ById(id), call).ok());
  EXPECT_TRUE(Create().ok());
}

TEST_F(EngineTest, ResultsPastTheOutputLimitAreRefusedBeforeTheyRun) {
  Start(1, {.limits = {.max_output_bytes = 3 * kN * 2}});
  for (const absl::Status& status :
       {GemmOn(*engine, matrix, Floats({4, kK}), {}, call).status(),
        engine->Chain(matrix, x, {}, /*top_k=*/4, call).status(),
        engine->Dequantize(matrix, std::nullopt, call).status(),
        engine->Quantize({x}, {.scheme = {.name = "w4a16"}}, call).status()}) {
    EXPECT_TRUE(Fails(status, kResourceExhausted, {"--max-output-bytes"}));
  }
  EXPECT_EQ(device->operations, 0);
  EXPECT_TRUE(GemmOn(*engine, matrix, x, {}, call).ok());
}

TEST_F(EngineTest, BuffersAreLimitedInNumberAndThoseOfVanishedClientsExpire) {
  Start(1, {.limits = {.max_buffers = 1}});
  NewBuffers buffers(engine->buffers());
  Ok(buffers.AddScratch(1));
  EXPECT_TRUE(Fails(buffers.AddScratch(1).status(), kResourceExhausted, {"--max-buffers"}));
  engine->buffers().DeleteIdleSince(Clock::now());
  EXPECT_EQ(engine->stats().buffers_expired, 1);
  EXPECT_EQ(engine->stats().buffer_bytes, 0);
}

TEST_F(EngineTest, AWeightBuiltFromRowChunksEqualsOneQuantizedWhole) {
  const Tensor source = Floats({50, kK});
  for (const QuantizeOptions& options :
       {QuantizeOptions{.scheme = {.name = "w4a16", .group_size = 32}},
        QuantizeOptions{.scheme = {.name = "nvfp4"}, .tensor_scale = 0.01F}}) {
    std::vector<Quantized> chunks;
    for (int64_t row = 0; row < 50; row += 20) {
      const Tensor chunk = source.Rows(row, std::min<int64_t>(20, 50 - row));
      chunks.push_back(Ok(engine->Quantize({chunk}, options, call))[0].matrix);
    }
    EXPECT_TRUE(SameMatrix(TensorsOf(Ok(engine->CreateWeight(chunks, {}, call)).id).matrix,
                           Ok(engine->Quantize({source}, options, call))[0].matrix));
  }
}

TEST_F(EngineTest, AChainGivesTheBitsOfItsLayersOneByOneAndCountsAllTheirWork) {
  Ok(Create({.name = "square"}, Matrix(5, kK)));
  Ok(Create({.name = "head", .bias = Floats({kN})}));
  const std::vector<Layer> layers = {
      {{ByName("square")}}, {{ByName("square")}}, {{ByName("head")}}};
  Tensor expected = x;
  for (const Layer& layer : layers) expected = Ok(Gemm(layer.weights[0], expected));
  Call own;
  EXPECT_TRUE(SameTensor(Ok(engine->Chain(layers, x, 0, own)).y, expected));
  EXPECT_EQ(own.run().work, 3 * kK * (2 * kK + kN));
  EXPECT_EQ(own.run().scheme, "w4a16");
}

TEST_F(EngineTest, TopKKeepsTheLeadingExtentsAlsoWithoutRows) {
  Ok(Create({.name = "w"}));
  const Layer layer{{ByName("w")}};
  for (const int64_t rows : {0, 3}) {
    const Tensor queries = Floats({2, rows, kK});
    const ChainResult kept = Ok(engine->Chain({&layer, 1}, queries, 5, call));
    EXPECT_EQ(kept.y.shape(), (Shape{2, rows, 5}));
    EXPECT_TRUE(
        SameTensor(*kept.indices, *Ok(engine->Chain(matrix, queries, {}, 5, call)).indices));
    EXPECT_EQ(kept.indices->shape(), kept.y.shape());
  }
}

TEST_F(EngineTest, ABadChainIsRefusedByName) {
  Ok(Create({.name = "w"}));
  const auto run = [&](const std::vector<Layer>& layers) {
    return engine->Chain(layers, x, 0, call).status();
  };
  const Layer w{{ByName("w")}};
  EXPECT_TRUE(Refused(run({}), {"layers has 0"}));
  EXPECT_TRUE(Refused(run(std::vector(kMaxLayers + 1, w)), {"layers has 129"}));
  EXPECT_TRUE(Refused(run({w, {}}), {"layers[1].weights has 0"}));
  EXPECT_TRUE(Refused(run({w, w}), {"layers[1]", "must be 128"}));
  EXPECT_TRUE(Fails(run({w, {{ByName("absent")}}}), kNotFound, {"absent"}));
}

TEST_F(EngineTest, DequantizeOfAHugeEmptyBlockSparseMatrixIsRefusedBeforeItRuns) {
  constexpr int64_t kSide = 1 << 20;
  const Quantized empty{
      .scheme = {.preset = Preset::kW16a16, .sparsity = Sparsity::kBlock, .block_size = 128},
      .n = kSide,
      .k = kSide,
      .codes = Ok(Tensor::Zeros(DType::kFloat16, {0, 128, 128})),
      .block_row_starts = Ok(Tensor::Zeros(DType::kInt64, {kSide / 128 + 1})),
      .block_columns = Ok(Tensor::Zeros(DType::kInt64, {0}))};
  EXPECT_TRUE(Fails(engine->Dequantize(empty, std::nullopt, call).status(), kResourceExhausted,
                    {"[1048576, 1048576]", "--max-tensor-bytes"}));
  EXPECT_EQ(device->operations, 0);
}

TEST_F(EngineTest, ResultsAndStacksPastTheLimitAreRefusedBeforeTheyRun) {
  Start(1, {.limits = {.max_tensor_bytes = kN * kK / 2}});
  EXPECT_TRUE(Fails(GemmOn(*engine, matrix, Floats({33, kK}), {}, call).status(),
                    kResourceExhausted, {"y, float16 [33, 16]"}));
  EXPECT_TRUE(
      Fails(engine->CreateWeight({{matrix, matrix}}, {}, call).status(), kResourceExhausted));
  EXPECT_EQ(device->operations, 0);
  EXPECT_TRUE(GemmOn(*engine, matrix, Floats({32, kK}), {}, call).ok());
}

TEST_F(EngineTest, AResultThatTheCallerCannotTakeIsNotComputed) {
  struct : Call {
    absl::Status ExpectResult(int64_t elements, int64_t bytes) override {
      return absl::ResourceExhaustedError(absl::StrCat(elements, " in ", bytes));
    }
  } full;
  EXPECT_TRUE(
      Fails(GemmOn(*engine, matrix, x, {}, full).status(), kResourceExhausted, {"48 in 96"}));
  EXPECT_EQ(device->operations, 0);
}

TEST(LimitsTest, TheDefaultsAdmitMoreThanTwoToThe31FloatsInAndOut) {
  const Limits limits;
  const int64_t bytes = ((int64_t{1} << 31) + (1 << 20)) * 4;
  EXPECT_TRUE(limits.CheckTensor("y", bytes).ok());
  EXPECT_GE(limits.max_buffer_bytes, 2 * bytes);
}

}  // namespace
}  // namespace quantd::engine
