// Queues, placement, budgets and faults.

#include <array>
#include <map>
#include <numeric>

#include "devices/cuda/discovery.h"
#include "devices/open_devices.h"
#include "server/engine/background_tasks.h"
#include "server/engine/turn_queue.h"
#include "tests/server/engine_fixture.h"

namespace quantd::engine {
namespace {

class PoolTest : public EngineTest {};

TEST(TurnQueueTest, CallsRunOneAtATimeInOrderOfArrival) {
  TurnQueue queue("a test", 100);
  std::latch release(1);
  std::vector<int> order;
  std::vector<int> expected(20);
  std::iota(expected.begin(), expected.end(), 0);
  std::list<std::jthread> callers;
  for (const int i : expected) {
    callers.emplace_back([&, i] {
      Call call;
      TurnQueue::Ticket turn(queue);
      EXPECT_TRUE(turn.Await(call).ok());
      release.wait();
      order.push_back(i);
    });
    Await([&] { return queue.depth() > i; });
  }
  release.count_down();
  callers.clear();
  EXPECT_EQ(order, expected);
  EXPECT_EQ(queue.depth(), 0);
}

TEST(TurnQueueTest, TenantsTakeTurnsHoweverManyCallsOneHasWaiting) {
  TurnQueue queue("a test", 100);
  std::array<TenantUsage, 2> usages;
  const Tenant a{.name = "a", .usage = &usages[0]};
  const Tenant b{.name = "b", .usage = &usages[1]};
  std::latch release(1);
  std::string order;
  std::list<std::jthread> callers;
  for (const Tenant* tenant : std::array<const Tenant*, 8>{&a, &a, &a, &a, &a, &b, &b, nullptr}) {
    callers.emplace_back([&, tenant] {
      Call call(tenant);
      TurnQueue::Ticket turn(queue);
      EXPECT_TRUE(turn.Await(call).ok());
      release.wait();
      order += tenant == nullptr ? "-" : tenant->name;
    });
    Await([&] { return queue.depth() == std::ssize(callers); });
  }
  EXPECT_EQ(usages[0].waiting_calls.used(), 4);
  release.count_down();
  callers.clear();
  EXPECT_EQ(order, "aab-abaa");
  EXPECT_EQ(usages[0].waiting_calls.used(), 0);
}

TEST(BackgroundTasksTest, TenantsTakeTurnsHoweverManyTasksOneHasWaiting) {
  BackgroundTasks tasks("a test", /*threads=*/1, /*max_waiting=*/100);
  std::array<TenantUsage, 2> usages;
  const Tenant a{.name = "a", .usage = &usages[0]};
  const Tenant b{.name = "b", .usage = &usages[1]};
  std::latch release(1);
  std::atomic<bool> has_begun = false;
  std::string order;
  std::list<std::jthread> callers;
  for (const Tenant* tenant : {&a, &a, &a, &a, &b, &b}) {
    callers.emplace_back([&, tenant] {
      Ok(tasks.Run<int>({}, Call(tenant), [&, tenant](Call&) -> absl::StatusOr<int> {
        has_begun = true;
        release.wait();
        order += tenant->name;
        return 0;
      }));
    });
    Await([&] {
      return has_begun &&
             usages[0].waiting_calls.used() + usages[1].waiting_calls.used() == callers.size() - 1;
    });
  }
  release.count_down();
  callers.clear();
  EXPECT_EQ(order, "aababa");
}

TEST(BackgroundTasksTest, CallersLeaveAnErrandThatHangsAndOneThatNobodyAwaitsNeverRuns) {
  std::latch release(1);
  std::atomic<int> runs = 0;
  const auto hang = [&](Call&) -> absl::StatusOr<int> {
    const int run = ++runs;
    release.wait();
    return run;
  };
  BackgroundTasks tasks("a test", /*threads=*/1, /*max_waiting=*/8);
  EXPECT_TRUE(Fails(tasks.Run<int>({"a", std::chrono::milliseconds(1)}, Call(), hang).status(),
                    kDeadlineExceeded, {"does not answer"}));
  Await([&] { return runs == 1; });
  for (const char* key : {"a", "b"}) {
    CancellableCall hurried;
    hurried.deadline = Clock::now() + std::chrono::milliseconds(10);
    EXPECT_TRUE(Fails(tasks.Run<int>({key}, hurried, hang).status(), kDeadlineExceeded));
  }
  release.count_down();
  EXPECT_EQ(Ok(tasks.Run<int>({"c"}, Call(), hang)), 2);
}

TEST_F(PoolTest, ACancelledCallLeavesABusyQueueAndNeverRuns) {
  Ok(Create({.name = "w"}));
  Blocker busy = BlockQuickQueue();
  CancellableCall waiting;
  std::jthread caller([&] {
    EXPECT_TRUE(Fails(GemmOn(*engine, ByName("w"), x, {}, waiting).status(), kCancelled));
  });
  AwaitDepth(2);
  waiting.cancelled = true;
  caller.join();
  busy.Release();
  EXPECT_EQ(device->operations, 3);  // Two loads, and the blocker's Gemm.
  EXPECT_GT(waiting.run().queue_seconds, 0);
  EXPECT_TRUE(Gemm(ByName("w"), x).ok());
}

TEST_F(PoolTest, ACallThatWasCancelledAlreadyDoesNotRunOnAnIdleDevice) {
  CancellableCall late;
  late.cancelled = true;
  EXPECT_TRUE(Fails(engine->Dequantize(matrix, std::nullopt, late).status(), kCancelled));
  EXPECT_EQ(device->operations, 0);
}

TEST_F(PoolTest, AFullQueueRefusesWithoutWaiting) {
  Start(1, {.limits = {.max_queue = 8}});
  Ok(Create({.name = "w"}));
  std::list<std::jthread> callers;
  const Blocker busy = BlockQuickQueue();
  for (int i = 0; i < 8; ++i) callers.emplace_back([&] { Gemm(ByName("w"), x).IgnoreError(); });
  AwaitDepth(9);
  EXPECT_TRUE(Fails(Gemm(ByName("w"), x).status(), kResourceExhausted, {"8 calls", "--max-queue"}));
}

TEST_F(PoolTest, FiveHundredCallsWithDeadlinesOnAQueueOfEightLeaveNoTrace) {
  Start(1, {.limits = {.max_queue = 8}});
  Ok(Create({.name = "w"}));
  const Tensor expected = Ok(Gemm(ByName("w"), x));
  Blocker busy = BlockQuickQueue();
  const int operations = device->operations;
  std::list<std::jthread> callers;
  for (int thread = 0; thread < 50; ++thread) {
    callers.emplace_back([&] {
      for (int i = 0; i < 10; ++i) {
        CancellableCall own;
        own.deadline = Clock::now() + std::chrono::milliseconds(50);
        const absl::Status status = GemmOn(*engine, ByName("w"), x, {}, own).status();
        EXPECT_TRUE(absl::IsResourceExhausted(status) || absl::IsDeadlineExceeded(status))
            << status;
        EXPECT_LE(engine->stats().devices[0].queue_depth, 9);
      }
    });
  }
  callers.clear();
  EXPECT_EQ(engine->stats().devices[0].queue_depth, 1);
  EXPECT_EQ(device->operations, operations);
  busy.Release();
  EXPECT_TRUE(SameTensor(Ok(Gemm(ByName("w"), x)), expected));
}

TEST_F(PoolTest, ALongQuantizeHoldsUpNoSmallGemm) {
  const Blocker quantizing = BlockBulkQueue();
  Ok(Create({.name = "w"}));
  EXPECT_TRUE(SameTensor(Ok(Gemm(ByName("w"), x)), Ok(Gemm(matrix, x))));
}

TEST_F(PoolTest, ALongGemmHoldsUpNoSmallOne) {
  Start(1, {}, int64_t{1} << 30);
  Ok(Create({.name = "wide"}, Matrix(1, 4096)));
  device->most_rows = 3;  // Spares the test the product.
  const Blocker busy(*device, [&] { EXPECT_FALSE(Gemm(ByName("wide"), Floats({2048, kK})).ok()); });
  EXPECT_TRUE(Gemm(ByName("wide"), x).ok());
}

TEST_F(PoolTest, ACallWithoutAWeightGoesToTheLeastLoadedDevice) {
  Start(2);
  const Blocker busy = BlockBulkQueue();
  EXPECT_TRUE(GemmOn(*engine, matrix, x, {}, call).ok());
  EXPECT_EQ(call.run().device, "1");
  EXPECT_TRUE(engine->Dequantize(matrix, std::nullopt, call).ok());
  EXPECT_EQ(call.run().device, "1");
}

TEST_F(PoolTest, ACallGoesToTheLeastLoadedOfItsWeightsHolders) {
  Start(3);
  EXPECT_EQ(Ok(Create({.name = "w", .replicas = 2})).devices, (std::vector<std::string>{"0", "1"}));
  const Tensor expected = Ok(GemmOn(*engine, ByName("w"), x, {}, call));
  EXPECT_EQ(call.run().device, "0");
  const Blocker busy = BlockQuickQueue();
  EXPECT_TRUE(SameTensor(Ok(GemmOn(*engine, ByName("w"), x, {}, call)), expected));
  EXPECT_EQ(call.run().device, "1");
}

TEST_F(PoolTest, WeightsGoWhereThereIsMostRoomAndReplicasAreAllOrNothing) {
  Start(2, {.limits = {.device_budget = 2 * size}});
  for (const char* name : {"a", "b", "c"}) Ok(Create({.name = name}));
  EXPECT_EQ(DevicesOf("a") + DevicesOf("b") + DevicesOf("c"), "010");
  EXPECT_TRUE(Fails(Create({.replicas = 2}).status(), kResourceExhausted, {"on 0", "replicas"}));
  EXPECT_EQ(engine->stats().devices[1].budget_used_bytes, size);
  Ok(Create({.name = "d"}));
  EXPECT_EQ(DevicesOf("d"), "1");
}

TEST_F(PoolTest, TheFifthWeightOnABudgetOfFourIsRefusedUnloadedAndTheOthersAreIntact) {
  Start(1, {.limits = {.device_budget = 4 * size}});
  for (int i = 0; i < 4; ++i) Ok(Create({.name = std::to_string(i)}, Matrix(i)));
  for (const char* name : {"4", "0"}) {
    EXPECT_TRUE(Fails(Create({.name = name}).status(), kResourceExhausted, {"--device-budget"}));
  }
  EXPECT_EQ(device->operations, 4);
  for (int i = 0; i < 4; ++i) {
    EXPECT_TRUE(SameTensor(Ok(Gemm(ByName(std::to_string(i)), x)), Ok(Gemm(Matrix(i), x))));
  }
}

TEST_F(PoolTest, RacingCreatesFillTheBudgetsExactly) {
  Start(2, {.limits = {.device_budget = 5 * size}});
  std::atomic<int> created = 0;
  std::list<std::jthread> callers;
  for (int i = 0; i < 16; ++i) callers.emplace_back([&] { created += Create().ok() ? 1 : 0; });
  callers.clear();
  EXPECT_EQ(created, 10);
  EXPECT_EQ(device->memory_used_bytes(), 5 * size);
}

TEST_F(PoolTest, ACallThatWouldNotFitTheDeviceIsRefusedBeforeItRuns) {
  Start(1, {}, /*memory_bytes=*/16 * size);
  Ok(Create({.name = "w"}));
  EXPECT_TRUE(Fails(Gemm(ByName("w"), Floats({1000, kK})).status(), kResourceExhausted,
                    {"the call needs", "on 0"}));
  EXPECT_EQ(device->operations, 1);
  EXPECT_TRUE(Gemm(ByName("w"), x).ok());
}

TEST_F(PoolTest, ACallWaitsForMemoryThatARunningOperationWillGiveBack) {
  const Tensor many = Floats({200, kK});
  const int64_t needed = device->ChainBytes(ChainOf(Ok(MakeGemmCall(matrix, many, {})), &matrix));
  Start(1, {}, /*memory_bytes=*/size + needed);
  Ok(Create({.name = "w"}));
  Blocker quantizing = BlockBulkQueue();
  EXPECT_TRUE(Fails(Gemm(ByName("w"), Floats({201, kK})).status(), kResourceExhausted));
  const std::jthread caller([&] { EXPECT_TRUE(Gemm(ByName("w"), many).ok()); });
  AwaitDepth(2);
  EXPECT_EQ(device->operations, 2);
  quantizing.Release();
}

TEST_F(PoolTest, ADeviceThatRunsOutOfMemoryInSpiteOfTheBudgetStaysInService) {
  device->bytes_of_others = device->info().memory_total_bytes;
  EXPECT_TRUE(Fails(Create().status(), kResourceExhausted));
  EXPECT_EQ(engine->stats().devices[0].budget_used_bytes, 0);
  EXPECT_EQ(engine->stats().weights, 0);
  device->bytes_of_others = 0;
  EXPECT_TRUE(Create().ok());
}

TEST_F(PoolTest, AChainBorrowsWeightsFromOtherDevicesUntilTheRoomIsNeeded) {
  Start(2, {.limits = {.device_budget = 2 * size}});
  Ok(Create({.name = "q"}, Matrix(1)));
  Ok(Create({.name = "k"}, Matrix(2)));
  const Layer both{{ByName("k"), ByName("q")}};
  const Tensor row = x.Rows(0, 1);
  const Tensor y = Ok(engine->Chain({&both, 1}, row, 0, call)).y.Reshaped({2, kN});
  EXPECT_TRUE(SameTensor(y.Rows(0, 1), Ok(Gemm(Matrix(2), row))));
  EXPECT_TRUE(SameTensor(y.Rows(1, 1), Ok(Gemm(Matrix(1), row))));
  EXPECT_EQ(DevicesOf("k"), "01");
  Ok(Create({.replicas = 2}));
  EXPECT_EQ(DevicesOf("q") + DevicesOf("k"), "01");
  EXPECT_TRUE(Fails(engine->Chain({&both, 1}, row, 0, call).status(), kResourceExhausted,
                    {"share a device"}));
}

TEST_F(PoolTest, CallsQueuedOnADeletedWeightAreRightAndThenItsMemoryIsFree) {
  Ok(Create({.name = "w"}));
  const Tensor expected = Ok(Gemm(ByName("w"), x));
  Blocker busy = BlockQuickQueue();
  std::list<std::jthread> callers;
  for (int i = 0; i < 100; ++i) {
    callers.emplace_back([&] { EXPECT_TRUE(SameTensor(Ok(Gemm(ByName("w"), x)), expected)); });
  }
  AwaitDepth(101);
  EXPECT_TRUE(engine->DeleteWeight(ByName("w"), call).ok());
  EXPECT_TRUE(Fails(Gemm(ByName("w"), x).status(), kNotFound));
  EXPECT_EQ(device->memory_used_bytes(), size);
  busy.Release();
  callers.clear();
  EXPECT_EQ(device->memory_used_bytes(), 0);
}

TEST_F(PoolTest, ALostDeviceIsReportedOnceAndNoDeviceIsUsedAfterwards) {
  std::atomic<int> faults = 0;
  Start(2, {.on_fault = [&](const absl::Status&) { ++faults; }});
  Ok(Create({.name = "on 0"}));
  Ok(Create({.name = "on 1"}));
  device->is_lost = true;
  for (const char* name : {"on 0", "on 1", "on 0"}) {
    EXPECT_TRUE(Fails(Gemm(ByName(name), x).status(), kUnavailable, {"0 is lost", "illegal"}));
  }
  EXPECT_TRUE(Fails(Create().status(), kUnavailable));
  EXPECT_FALSE(engine->stats().devices[0].healthy);
  EXPECT_TRUE(engine->stats().devices[1].healthy);
  engine.reset();
  EXPECT_EQ(faults, 1);
}

TEST_F(PoolTest, TheLossOfAnIdleDeviceIsNoticed) {
  std::atomic<bool> reported = false;
  Start(1,
        {.on_fault = [&](const absl::Status& status) { reported = absl::IsUnavailable(status); }});
  device->is_lost = true;
  Await([&] { return reported.load(); });
  EXPECT_EQ(device->operations, 0);
  engine.reset();
}

// The parameter is the value of --devices.
class RealPoolTest : public EngineTest, public ::testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "0,0" && Ok(cuda::CountGpus()) == 0) GTEST_SKIP() << "no GPU";
  }
};

TEST_P(RealPoolTest, ADeviceListedTwiceServesMergedCallsBesideQuantizingWithUnchangedBits) {
  engine = Ok(Engine::Open(Ok(OpenDevices({.devices = GetParam()})).devices, {}));
  const std::vector<DeviceStats> idle = engine->stats().devices;
  EXPECT_LE(idle[0].budget_bytes + idle[1].budget_bytes, idle[0].info->memory_total_bytes);
  EXPECT_EQ(Ok(Create({.name = "w", .replicas = 2}, Matrix(1, 1024))).devices.size(), 2);
  const Tensor source = Floats({512, kK});
  const QuantizeOptions options{.scheme = {.name = "w4a16"}};
  const Quantized quantized = Ok(engine->Quantize({source}, options, call))[0].matrix;

  constexpr int kCallers = 16;
  std::vector<Tensor> alone(kCallers);
  for (int i = 0; i < kCallers; ++i) alone[i] = Ok(Gemm(ByName("w"), Floats({1 + i % 3, kK}, i)));
  // Until the scheduler has brought about everything that is to be checked.
  std::atomic<int> merged = 0;
  std::atomic<int> on_second = 0;
  std::atomic<int> quantizes = 0;
  std::list<std::jthread> callers;
  for (int i = 0; i < kCallers; ++i) {
    callers.emplace_back([&, i](const std::stop_token& stop) {
      const Tensor input = Floats({1 + i % 3, kK}, i);
      while (!stop.stop_requested()) {
        Call own;
        EXPECT_TRUE(SameTensor(Ok(GemmOn(*engine, ByName("w"), input, {}, own)), alone[i]));
        merged += own.run().batch_calls > 1 ? 1 : 0;
        on_second += own.run().device == idle[1].info->name ? 1 : 0;
      }
    });
  }
  callers.emplace_back([&](const std::stop_token& stop) {
    for (Call own; !stop.stop_requested(); ++quantizes) {
      const Weight kept = Ok(engine->QuantizeAndKeep({source}, options, {}, own));
      EXPECT_TRUE(SameMatrix(Ok(engine->GetTensors(ById(kept.id), own)).second.matrix, quantized));
      EXPECT_TRUE(engine->DeleteWeight(ById(kept.id), own).ok());
    }
  });
  Await([&] { return merged >= 200 && on_second >= 200 && quantizes >= 5; });
  callers.clear();
  ASSERT_TRUE(engine->DeleteWeight(ByName("w"), call).ok());
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(engine->stats().devices[i].budget_used_bytes, 0);
    EXPECT_EQ(engine->stats().devices[i].memory_used_bytes, idle[i].memory_used_bytes);
  }
}

TEST_P(RealPoolTest, WeightsOf16MiBFillABudgetOf64AndTheirMemoryReturns) {
  const EngineOptions options{.limits = {.device_budget = 64 << 20}};
  const std::string one = GetParam().substr(0, GetParam().find(','));
  engine = Ok(Engine::Open(Ok(OpenDevices({.devices = one})).devices, options));
  const int64_t idle_bytes = engine->stats().devices[0].memory_used_bytes;
  const Quantized block = Ok(reference::RandomMatrix(
      {.scheme = {.preset = Preset::kW16a16, .sparsity = Sparsity::kTwoOfFour}}, 128, 1024, 1));
  const std::vector blocks((16 << 20) / block.size_bytes(), block);
  const Tensor input = Floats({1, block.k});
  std::map<std::string, Tensor> results;
  for (int i = 0; i < 4; ++i) {
    const std::string id = Ok(engine->CreateWeight(blocks, {}, call)).id;
    results[id] = Ok(Gemm(ById(id), input));
  }
  EXPECT_TRUE(Fails(engine->CreateWeight(blocks, {}, call).status(), kResourceExhausted,
                    {"64 MiB budget"}));
  const DeviceStats full = engine->stats().devices[0];
  EXPECT_LE(full.memory_used_bytes - idle_bytes, full.budget_used_bytes);
  for (const auto& [id, y] : results) {
    EXPECT_TRUE(SameTensor(Ok(Gemm(ById(id), input)), y));
    EXPECT_TRUE(engine->DeleteWeight(ById(id), call).ok());
  }
  EXPECT_EQ(engine->stats().devices[0].memory_used_bytes, idle_bytes);
}

INSTANTIATE_TEST_SUITE_P(On, RealPoolTest, ::testing::Values("cpu,cpu", "0,0"),
                         [](const auto& devices) {
                           return devices.param == "0,0" ? "gpu" : "cpu";
                         });

}  // namespace
}  // namespace quantd::engine
