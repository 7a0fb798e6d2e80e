#include "server/engine/engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <list>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "formats/stack.h"
#include "kernels/reference/random.h"
#include "tests/server/fake_device.h"
#include "tests/support/matchers.h"

namespace quantd::engine {
namespace {

using enum absl::StatusCode;
using testing::Fails;
using testing::FakeDevice;
using testing::Ok;
using testing::Refused;
using testing::SameMatrix;
using testing::SameTensor;

constexpr int64_t kN = 16;
constexpr int64_t kK = 128;

Quantized Matrix(uint64_t seed = 1) { return Ok(reference::RandomMatrix({}, kN, kK, seed)); }
Tensor Floats(const Shape& shape) { return Ok(reference::RandomTensor(DType::kFloat16, shape, 2)); }
WeightKey ByName(std::string_view name) { return {WeightKey::Kind::kName, name}; }
WeightKey ById(std::string_view id) { return {WeightKey::Kind::kId, id}; }

struct CancellableCall : Call {
  absl::Status CheckWanted() const override {
    return cancelled ? absl::CancelledError("gone") : absl::OkStatus();
  }
  std::atomic<bool> cancelled = false;
};

class EngineTest : public ::testing::Test {
 protected:
  void SetUp() override { Start({1 << 20}); }

  // With a device of each size, named "0", "1" and so on.
  void Start(const std::vector<int64_t>& memory_bytes, const Limits& limits = {}) {
    std::vector<std::unique_ptr<Device>> devices;
    devices.reserve(memory_bytes.size());
    for (const int64_t bytes : memory_bytes) {
      devices.push_back(std::make_unique<FakeDevice>(std::to_string(devices.size()), bytes));
    }
    device = static_cast<FakeDevice*>(devices.front().get());
    engine = std::make_unique<Engine>(std::move(devices), limits);
  }

  absl::StatusOr<WeightLease> Create(const WeightOptions& options = {}) {
    Call own;
    return engine->CreateWeight({&matrix, 1}, options, own);
  }

  void AwaitDepth(int depth) {
    while (engine->pool().queues().front().depth() != depth) std::this_thread::yield();
  }

  // Keeps the first device busy until `release` is counted down.
  std::jthread Occupy(std::latch& release) {
    device->on_operation = [&release] { release.wait(); };
    std::jthread thread([this] {
      Call own;
      EXPECT_TRUE(engine->Dequantize(matrix, std::nullopt, own).ok());
    });
    AwaitDepth(1);
    return thread;
  }

  const Quantized matrix = Matrix();
  const Tensor x = Floats({3, kK});
  std::unique_ptr<Engine> engine;
  FakeDevice* device = nullptr;
  Call call;
};

TEST_F(EngineTest, AnIdleDeviceRunsTheCallOnItsOwnThreadAndSaysWhatRan) {
  std::thread::id runner;
  device->on_operation = [&] { runner = std::this_thread::get_id(); };
  EXPECT_EQ(Ok(engine->Gemm(matrix, Floats({2, 3, kK}), {}, call)).shape(), (Shape{2, 3, kN}));
  EXPECT_EQ(runner, std::this_thread::get_id());
  EXPECT_EQ(call.run().device, "0");
  EXPECT_NE(call.run().trace.kernel, "");
  EXPECT_EQ(device->memory_used_bytes(), 0);
}

TEST_F(EngineTest, NoRowsGiveAnEmptyResultWithoutALaunch) {
  EXPECT_EQ(Ok(engine->Gemm(matrix, Floats({0, kK}), {}, call)).shape(), (Shape{0, kN}));
  EXPECT_EQ(device->operations, 0);
}

TEST(DeviceQueueTest, CallsRunOneAtATimeInOrderOfArrival) {
  DeviceQueue queue(std::make_unique<FakeDevice>("0", 0));
  std::latch release(1);
  std::vector<int> order;
  std::vector<int> expected(20);
  std::iota(expected.begin(), expected.end(), 0);
  std::list<std::jthread> callers;
  for (const int i : expected) {
    callers.emplace_back([&, i] {
      Call call;
      const auto work = [&](Device&, Trace&) {
        release.wait();
        order.push_back(i);
        return absl::OkStatus();
      };
      EXPECT_TRUE(queue.Run(call, work).ok());
    });
    while (queue.depth() <= i) std::this_thread::yield();
  }
  release.count_down();
  callers.clear();
  EXPECT_EQ(order, expected);
  EXPECT_EQ(queue.depth(), 0);
}

TEST_F(EngineTest, ACancelledCallLeavesABusyQueueAndNeverRuns) {
  std::latch release(1);
  std::jthread busy = Occupy(release);
  CancellableCall waiting;
  std::jthread caller(
      [&] { EXPECT_TRUE(Fails(engine->Gemm(matrix, x, {}, waiting).status(), kCancelled)); });
  AwaitDepth(2);
  waiting.cancelled = true;
  caller.join();
  release.count_down();
  busy.join();
  EXPECT_EQ(device->operations, 1);
  EXPECT_TRUE(engine->Gemm(matrix, x, {}, call).ok());
}

TEST_F(EngineTest, ACallThatWasCancelledAlreadyDoesNotRunOnAnIdleDevice) {
  CancellableCall late;
  late.cancelled = true;
  EXPECT_TRUE(Fails(engine->Dequantize(matrix, std::nullopt, late).status(), kCancelled));
  EXPECT_EQ(device->operations, 0);
}

TEST_F(EngineTest, ACallWithoutAWeightGoesToTheLeastLoadedDevice) {
  Start({1 << 20, 1 << 20});
  std::latch release(1);
  const std::jthread busy = Occupy(release);
  EXPECT_TRUE(engine->Gemm(matrix, x, {}, call).ok());
  EXPECT_EQ(call.run().device, "1");
  release.count_down();
}

TEST_F(EngineTest, WeightsGoWhereThereIsMostRoomAndAFullPoolKeepsTheEarlierOnes) {
  const int64_t size = matrix.size_bytes();
  Start({3 * size / 2, 3 * size});
  std::string places;
  for (const char* name : {"a", "b", "c", "d"}) {
    places += Ok(Create({.name = name}))->queue->device().info().name;
  }
  EXPECT_EQ(places, "1101");
  EXPECT_TRUE(Fails(Create({.name = "c"}).status(), kResourceExhausted));
  EXPECT_TRUE(engine->Gemm(*Ok(engine->weights().Find(ByName("c"))), x, {}, call).ok());
  EXPECT_EQ(call.run().device, "0");
}

TEST_F(EngineTest, ANameRetiresItsOldHolder) {
  const std::string old_id = Ok(Create({.name = "up"}))->id;
  const std::string new_id = Ok(Create({.name = "up"}))->id;
  EXPECT_EQ(Ok(engine->weights().Find(ByName("up")))->id, new_id);
  EXPECT_TRUE(Fails(engine->weights().Delete(ById(old_id)), kNotFound, {old_id}));
  EXPECT_EQ(device->memory_used_bytes(), matrix.size_bytes());
}

TEST_F(EngineTest, ARepeatedRequestChangesNothingWhileItsWeightLives) {
  const std::string id = Ok(Create({.name = "a", .request_id = "r"}))->id;
  Ok(Create({.name = "b"}));
  EXPECT_EQ(Ok(Create({.name = "b", .request_id = "r"}))->id, id);
  EXPECT_EQ(engine->weights().totals().count, 2);
  ASSERT_TRUE(engine->weights().Delete(ById(id)).ok());
  EXPECT_NE(Ok(Create({.request_id = "r"}))->id, id);
}

TEST_F(EngineTest, ACreateCancelledDuringItsLoadRetiresNobody) {
  const std::string id = Ok(Create({.name = "up"}))->id;
  CancellableCall leaving;
  device->on_operation = [&] { leaving.cancelled = true; };
  EXPECT_TRUE(
      Fails(engine->CreateWeight({&matrix, 1}, {.name = "up"}, leaving).status(), kCancelled));
  EXPECT_EQ(Ok(engine->weights().Find(ByName("up")))->id, id);
  EXPECT_EQ(device->memory_used_bytes(), matrix.size_bytes());
}

TEST_F(EngineTest, BadWeightOptionsAreRefusedBeforeTheDeviceIsUsed) {
  EXPECT_TRUE(Refused(Create({.name = "a\nb"}).status(), {"options.name", "a\\nb"}));
  EXPECT_TRUE(Refused(Create({.name = "a\u0085b"}).status(), {"control"}));
  EXPECT_TRUE(Fails(Create({.name = std::string(513, 'a')}).status(), kResourceExhausted,
                    {"--max-name-bytes"}));
  EXPECT_TRUE(Refused(Create({.request_id = std::string(129, 'a')}).status(), {"request_id"}));
  EXPECT_TRUE(Refused(Create({.bias = Floats({kN + 1})}).status(), {"options.bias", "[17]"}));
  EXPECT_TRUE(Refused(engine->CreateWeight({}, {}, call).status(), {"blocks"}));
  EXPECT_EQ(device->operations, 0);
  EXPECT_TRUE(Create({.name = "../größe §"}).ok());
}

TEST_F(EngineTest, AWeightSharesNoMemoryWithItsRequest) {
  const Tensor bias = Floats({kN});
  const WeightLease weight = Ok(Create({.bias = bias}));
  EXPECT_TRUE(SameMatrix(weight->matrix, matrix));
  EXPECT_NE(weight->matrix.codes.data(), matrix.codes.data());
  EXPECT_NE(weight->bias->data(), bias.data());
  EXPECT_TRUE(SameTensor(Ok(engine->Gemm(*weight, x, {}, call)),
                         Ok(engine->Gemm(matrix, x, {.bias = bias}, call))));
}

TEST_F(EngineTest, KeepingStacksWhatQuantizeWouldReturn) {
  const std::vector<Tensor> sources = {Floats({5, kK}), Floats({7, kK})};
  const QuantizeOptions options{.scheme = {.name = "nvfp4"}};
  const std::vector<QuantizeResult> results = Ok(engine->Quantize(sources, options, call));
  const WeightLease weight = Ok(engine->QuantizeAndKeep(sources, options, {}, call));
  EXPECT_TRUE(SameMatrix(weight->matrix, Ok(StackRows({{results[0].matrix, results[1].matrix}}))));
  EXPECT_EQ(weight->losses.at(1).max_abs_error, results[1].loss.max_abs_error);
  EXPECT_TRUE(Refused(engine->QuantizeAndKeep({x, Floats({3, 64})}, options, {}, call).status(),
                      {"sources[1].shape", "K = 128"}));
}

TEST_F(EngineTest, PagesListEachWeightOnceInOrderOfIds) {
  std::vector<std::string> ids(7);
  for (std::string& id : ids) id = Ok(Create())->id;
  std::ranges::sort(ids);
  std::vector<std::string> listed;
  for (auto page = engine->weights().ListAfter("", 3); !page.empty();
       page = engine->weights().ListAfter(listed.back(), 3)) {
    for (const WeightLease& weight : page) listed.push_back(weight->id);
  }
  EXPECT_EQ(listed, ids);
}

TEST_F(EngineTest, CallsQueuedOnADeletedWeightAreRightAndThenItsMemoryIsFree) {
  const Tensor expected = Ok(engine->Gemm(*Ok(Create({.name = "w"})), x, {}, call));
  std::latch release(1);
  std::list<std::jthread> callers;
  callers.push_back(Occupy(release));
  for (int i = 0; i < 100; ++i) {
    callers.emplace_back([&] {
      Call own;
      const WeightLease weight = Ok(engine->weights().Find(ByName("w")));
      EXPECT_TRUE(SameTensor(Ok(engine->Gemm(*weight, x, {}, own)), expected));
    });
  }
  AwaitDepth(101);
  EXPECT_TRUE(engine->weights().Delete(ByName("w")).ok());
  EXPECT_TRUE(Fails(engine->weights().Find(ByName("w")).status(), kNotFound));
  EXPECT_EQ(device->memory_used_bytes(), matrix.size_bytes());
  release.count_down();
  callers.clear();
  EXPECT_EQ(device->memory_used_bytes(), 0);
}

TEST_F(EngineTest, AThousandCreatesAndDeletesLeaveNothing) {
  for (int i = 0; i < 1000; ++i) {
    const std::string key = std::to_string(i);
    const std::weak_ptr weight = Ok(Create({.name = key, .request_id = key}));
    ASSERT_TRUE(engine->weights().Delete(ByName(key)).ok());
    ASSERT_TRUE(weight.expired());
  }
  EXPECT_EQ(device->memory_used_bytes(), 0);
  EXPECT_EQ(engine->weights().totals().bytes, 0);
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
  Start({1 << 20}, {.max_tensor_bytes = kN * kK / 2});
  EXPECT_TRUE(Fails(engine->Gemm(matrix, Floats({33, kK}), {}, call).status(), kResourceExhausted,
                    {"y, float16 [33, 16]"}));
  EXPECT_TRUE(
      Fails(engine->CreateWeight({{matrix, matrix}}, {}, call).status(), kResourceExhausted));
  EXPECT_EQ(device->operations, 0);
  EXPECT_TRUE(engine->Gemm(matrix, Floats({32, kK}), {}, call).ok());
}

TEST_F(EngineTest, AResultThatTheCallerCannotTakeIsNotComputed) {
  struct : Call {
    absl::Status ExpectResult(int64_t elements, int64_t bytes) override {
      return absl::ResourceExhaustedError(absl::StrCat(elements, " in ", bytes));
    }
  } full;
  EXPECT_TRUE(Fails(engine->Gemm(matrix, x, {}, full).status(), kResourceExhausted, {"48 in 96"}));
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
