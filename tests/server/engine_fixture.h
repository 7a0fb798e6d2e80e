// An engine over fake devices, and the means to hold it still at a chosen moment.

#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <latch>
#include <list>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "kernels/reference/random.h"
#include "server/engine/engine.h"
#include "tests/server/fake_device.h"
#include "tests/support/matchers.h"

namespace quantd::engine {

using enum absl::StatusCode;
using testing::Fails;
using testing::FakeDevice;
using testing::Ok;
using testing::Refused;
using testing::SameMatrix;
using testing::SameTensor;

inline constexpr int64_t kN = 16;
inline constexpr int64_t kK = 128;

inline Quantized Matrix(uint64_t seed = 1, int64_t n = kN) {
  return Ok(reference::RandomMatrix({}, n, kK, seed));
}
inline Tensor Floats(const Shape& shape, uint64_t seed = 2) {
  return Ok(reference::RandomTensor(DType::kFloat16, shape, seed));
}
inline WeightKey ByName(std::string_view name) { return {WeightKey::Kind::kName, name}; }
inline WeightKey ById(std::string_view id) { return {WeightKey::Kind::kId, id}; }

inline absl::StatusOr<Tensor> GemmOn(Engine& engine, WeightKey weight, const Tensor& x,
                                     const GemmOptions& options, Call& call) {
  const Layer layer{{weight}, options};
  ABSL_ASSIGN_OR_RETURN(const ChainResult result, engine.Chain({&layer, 1}, x, 0, call));
  return result.y;
}
inline absl::StatusOr<Tensor> GemmOn(Engine& engine, const Quantized& matrix, const Tensor& x,
                                     const GemmOptions& options, Call& call) {
  ABSL_ASSIGN_OR_RETURN(const ChainResult result, engine.Chain(matrix, x, options, 0, call));
  return result.y;
}

// A test that waits in vain ends the program, since its threads could not be joined.
inline void Await(const std::function<bool()>& condition) {
  const Clock::time_point start = Clock::now();
  while (!condition()) {
    CHECK_LT(SecondsSince(start), 120) << "the awaited state never came";
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

struct CancellableCall : Call {
  absl::Status CheckWanted() const override {
    if (Clock::now() >= deadline) return absl::DeadlineExceededError("too late");
    return cancelled ? absl::CancelledError("gone") : absl::OkStatus();
  }
  std::atomic<bool> cancelled = false;
  Clock::time_point deadline = Clock::time_point::max();
};

// Makes one call, which stays inside its first operation on `device` until Release.
class Blocker {
 public:
  Blocker(FakeDevice& device, std::function<void()> call) {
    const auto state = state_;
    device.on_operation = [state] {
      if (!state->entered.exchange(true)) state->released.wait();
    };
    thread_ = std::jthread(std::move(call));
    Await([&] { return state->entered.load(); });
  }
  ~Blocker() { Release(); }

  void Release() {
    if (!thread_.joinable()) return;
    state_->released.count_down();
    thread_.join();
  }

 private:
  struct State {
    std::atomic<bool> entered = false;
    std::latch released{1};
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
  std::jthread thread_;
};

class EngineTest : public ::testing::Test {
 protected:
  void SetUp() override { Start(1); }

  // With devices named "0", "1" and so on. `device` is the first.
  void Start(int count, const EngineOptions& options = {}, int64_t memory_bytes = 1 << 24) {
    engine.reset();
    std::vector<std::unique_ptr<Device>> devices(count);
    for (int i = 0; i < count; ++i) {
      devices[i] = std::make_unique<FakeDevice>(std::to_string(i), memory_bytes);
    }
    device = static_cast<FakeDevice*>(devices.front().get());
    second_device = count > 1 ? static_cast<FakeDevice*>(devices[1].get()) : nullptr;
    engine = Ok(Engine::Open(std::move(devices), options));
  }

  absl::StatusOr<Weight> Create(const WeightOptions& options = {}) {
    return Create(options, matrix);
  }
  absl::StatusOr<Weight> Create(const WeightOptions& options, const Quantized& block) {
    Call own;
    return engine->CreateWeight({&block, 1}, options, own);
  }

  template <typename KeyOrMatrix>
  absl::StatusOr<Tensor> Gemm(const KeyOrMatrix& weight, const Tensor& input) {
    Call own;
    return GemmOn(*engine, weight, input, {}, own);
  }

  std::vector<Weight> List(size_t page_size = 100) {
    std::vector<Weight> weights;
    WeightPage page;
    do {
      Call own;
      page = Ok(engine->ListWeights(page.next_token, page_size, own));
      weights.insert(weights.end(), page.weights.begin(), page.weights.end());
    } while (!page.next_token.empty());
    return weights;
  }

  WeightTensors TensorsOf(std::string_view id) {
    return Ok(engine->GetTensors(ById(id), call)).second;
  }
  // Such as "01".
  std::string DevicesOf(std::string_view name) {
    std::string devices;
    for (const std::string& each : Ok(engine->GetWeight(ByName(name), call)).devices)
      devices += each;
    return devices;
  }

  void AwaitDepth(int depth) {
    Await([&] { return engine->stats().devices[0].queue_depth == depth; });
  }
  // These keep one queue of the first device busy.
  Blocker BlockQuickQueue() {
    return {*device, [this] { EXPECT_TRUE(Gemm(matrix, x).ok()); }};
  }
  Blocker BlockBulkQueue() {
    return {*device, [this] {
              Call own;
              EXPECT_TRUE(engine->Quantize({x}, {.scheme = {.name = "w4a16"}}, own).ok());
            }};
  }

  const Quantized matrix = Matrix();
  const int64_t size = matrix.size_bytes();
  const Tensor x = Floats({3, kK});
  std::unique_ptr<Engine> engine;
  FakeDevice* device = nullptr;
  FakeDevice* second_device = nullptr;
  Call call;
};

}  // namespace quantd::engine
