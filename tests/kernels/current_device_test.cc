// A CUDA call on a thread that has chosen no GPU opens a context on GPU 0, which may be somebody
// else's. One GPU cannot show that, so the linker routes the calls of destructors through here.

#include <atomic>
#include <thread>

#include "devices/cuda/discovery.h"
#include "devices/cuda/graph_cache.h"
#include "tests/kernels/fixture.h"

namespace {

thread_local int chosen_device = -1;
std::atomic<int> watched_calls = 0;
std::atomic<int> stray_calls = 0;

void Watch() {
  ++watched_calls;
  if (chosen_device < 0) ++stray_calls;
}

// Stands for a graph where there is no GPU to make one.
const auto kFakeGraph = reinterpret_cast<cudaGraphExec_t>(&watched_calls);

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,bugprone-macro-parentheses)
#define QUANTD_WATCH(call, parameters, arguments)   \
  extern "C" cudaError_t __real_##call parameters;  \
  extern "C" cudaError_t __wrap_##call parameters { \
    Watch();                                        \
    return __real_##call arguments;                 \
  }
QUANTD_WATCH(cudaFree, (void* memory), (memory))
QUANTD_WATCH(cudaFreeAsync, (void* memory, cudaStream_t stream), (memory, stream))
QUANTD_WATCH(cudaFreeHost, (void* memory), (memory))
QUANTD_WATCH(cudaEventDestroy, (cudaEvent_t event), (event))
QUANTD_WATCH(cudaMemPoolDestroy, (cudaMemPool_t pool), (pool))
QUANTD_WATCH(cudaStreamDestroy, (cudaStream_t stream), (stream))
QUANTD_WATCH(cudaStreamSynchronize, (cudaStream_t stream), (stream))

extern "C" cudaError_t __real_cudaGraphExecDestroy(cudaGraphExec_t graph);
extern "C" cudaError_t __wrap_cudaGraphExecDestroy(cudaGraphExec_t graph) {
  Watch();
  return graph == kFakeGraph ? cudaSuccess : __real_cudaGraphExecDestroy(graph);
}

extern "C" cudaError_t __real_cudaSetDevice(int ordinal);
extern "C" cudaError_t __wrap_cudaSetDevice(int ordinal) {
  chosen_device = ordinal;
  return __real_cudaSetDevice(ordinal);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,bugprone-macro-parentheses)

namespace quantd::testing {
namespace {

// Runs `destroy` on a thread that has not used CUDA.
void ExpectToChooseTheDeviceFirst(const std::function<void()>& destroy) {
  watched_calls = stray_calls = 0;
  std::jthread(destroy).join();
  EXPECT_GT(watched_calls, 0);
  EXPECT_EQ(stray_calls, 0);
}

TEST(CurrentDeviceTest, GraphIsDestroyedWithItsOwnGpuCurrent) {
  ExpectToChooseTheDeviceFirst([] {
    cuda::GraphCache(1).Find(nullptr, {}, 1, {})->graph = kFakeGraph;
    EXPECT_EQ(chosen_device, 1);
  });
}

TEST(CurrentDeviceTest, WeightAndDeviceCanBeDestroyedOnAnyThread) {
  if (Ok(cuda::CountGpus()) == 0) GTEST_SKIP() << "no GPU";
  OpenedDevices opened = Ok(OpenDevices({.devices = "0"}));
  std::optional<Resident> weight;
  weight.emplace(*opened.devices.front(), MatrixOf({{Preset::kW4a16, 128}}, 128, 256));
  for (int i = 0; i < 5; ++i) weight->Times(Gaussian(DType::kFloat16, {1, 256}));
  ASSERT_TRUE(weight->trace().took_fast_path);
  ExpectToChooseTheDeviceFirst([&] { weight.reset(); });
  ExpectToChooseTheDeviceFirst([&] { opened.devices.clear(); });
}

}  // namespace
}  // namespace quantd::testing
