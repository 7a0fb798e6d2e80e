// The library among a caller's own streams, graphs and threads.

#include <atomic>
#include <chrono>
#include <thread>

#include "kernels/cuda/common/driver.h"
#include "tests/library/caller.h"

namespace quantd::testing {
namespace {

class StreamsTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (quantd_gpu_count() == 0) GTEST_SKIP() << "no GPU";
  }

  static std::shared_ptr<CUstream_st> NewStream() {
    cudaStream_t stream = nullptr;
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    return {stream, cudaStreamDestroy};
  }

  // Few rows and a long K, so that stream-K shares its tiles.
  const Quantized matrix = MatrixOf({{Preset::kW4a16, 128}}, 640, 8192);
  const Tensor x = Gaussian(DType::kFloat16, {4, 8192});
};

TEST_F(StreamsTest, ThreadsWithStreamsOfTheirOwnShareAWeight) {
  const Handle weight = Load(matrix, 0);
  std::vector<std::jthread> threads;
  for (int i = 0; i < 4; ++i) {
    const Tensor own = Gaussian(DType::kFloat16, {1 + 5 * i, matrix.k});
    threads.emplace_back([&, own, expected = Times(weight, matrix.n, own, 0)] {
      const Placed input(own, 0);
      std::vector<Placed> ys;
      ys.reserve(50);
      while (ys.size() < 50) ys.push_back(Blank(own.dtype(), own.dim(0), matrix.n, 0));
      auto stream = NewStream();
      for (size_t call = 0; call < ys.size(); ++call) {
        if (call % 4 == 0) stream = NewStream();  // More in all than the library keeps track of.
        const quantd_gemm_args args{
            .x = input.rows(), .y = ys[call].rows(), .stream = stream.get()};
        EXPECT_EQ(quantd_gemm(weight.get(), &args), QUANTD_OK) << quantd_last_error();
      }
      for (Placed& y : ys) EXPECT_TRUE(SameTensor(y.Read(), expected));
    });
  }
}

TEST_F(StreamsTest, GraphsOfManyCallsRunOnManyStreamsAtOnce) {
  const Handle weight = Load(matrix, 0);
  const Tensor expected = Times(weight, matrix.n, x, 0);
  const Placed input(x, 0);
  constexpr int kStreams = 8;
  std::vector<Placed> ys;
  ys.reserve(kStreams);
  while (ys.size() < kStreams) ys.push_back(Blank(x.dtype(), x.dim(0), matrix.n, 0));
  std::vector<std::pair<std::shared_ptr<CUstream_st>, cudaGraphExec_t>> runs;
  for (const Placed& y : ys) {
    auto& [stream, executable] = runs.emplace_back(NewStream(), nullptr);
    const quantd_gemm_args args{.x = input.rows(), .y = y.rows(), .stream = stream.get()};
    cudaGraph_t graph = nullptr;
    ASSERT_EQ(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
    for (int i = 0; i < 16; ++i) EXPECT_EQ(quantd_gemm(weight.get(), &args), QUANTD_OK);
    ASSERT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
    ASSERT_EQ(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
    cudaGraphDestroy(graph);
  }
  for (int round = 0; round < 4; ++round) {
    for (const auto& [stream, executable] : runs) cudaGraphLaunch(executable, stream.get());
  }
  for (Placed& y : ys) EXPECT_TRUE(SameTensor(y.Read(), expected));
  for (const auto& [stream, executable] : runs) cudaGraphExecDestroy(executable);
}

TEST_F(StreamsTest, GraphKeepsItsWeightAndLoadsAndClosesDoNotBreakACapture) {
  Handle weight = Load(matrix, 0);
  Handle other = Load(matrix, 0);
  const Tensor expected = Times(other, matrix.n, x, 0);
  const Placed input(x, 0, {.start = 2});
  Placed y = Blank(x.dtype(), 4, matrix.n, 0);
  const auto stream = NewStream();
  const quantd_gemm_args args{.x = input.rows(), .y = y.rows(), .stream = stream.get()};

  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_EQ(quantd_gemm(weight.get(), &args), QUANTD_OK) << quantd_last_error();
  other = Load(MatrixOf({{Preset::kW8a16, 32}}, 64, 64), 0);
  EXPECT_EQ(quantd_gemm(weight.get(), &args), QUANTD_OK) << quantd_last_error();
  ASSERT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
  cudaGraphDestroy(graph);

  weight = nullptr;
  other = Load(Ok(reference::RandomMatrix({{Preset::kW4a16, 128}}, 640, 8192, 9)), 0);
  for (int i = 0; i < 3; ++i) cudaGraphLaunch(executable, stream.get());
  EXPECT_TRUE(SameTensor(y.Read(), expected));
  cudaGraphExecDestroy(executable);
}

TEST_F(StreamsTest, CloseWaitsForQueuedWorkAlsoOfAStreamThatIsGone) {
  Handle weight = Load(matrix, 0);
  const Tensor expected = Times(weight, matrix.n, x, 0);
  const Placed input(x, 0);
  Placed y = Blank(x.dtype(), 4, matrix.n, 0);
  auto stream = NewStream();
  std::atomic<bool> has_passed = false;
  const auto hold_up = [](void* flag) {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    *static_cast<std::atomic<bool>*>(flag) = true;
  };
  cudaLaunchHostFunc(stream.get(), hold_up, &has_passed);
  const quantd_gemm_args args{.x = input.rows(), .y = y.rows(), .stream = stream.get()};
  ASSERT_EQ(quantd_gemm(weight.get(), &args), QUANTD_OK);
  stream = nullptr;
  weight = nullptr;
  EXPECT_TRUE(has_passed);
  EXPECT_TRUE(SameTensor(y.Read(), expected));
}

TEST_F(StreamsTest, ThreadThatHadNoContextHasNoneAfterwards) {
  std::jthread([&] {
    Load(matrix, 0);
    CUcontext current = nullptr;
    QUANTD_DRIVER(cuCtxGetCurrent, &current);
    EXPECT_EQ(current, nullptr);
  }).join();
}

TEST_F(StreamsTest, MoreRowsThanAGridHasAreRight) {
  const Quantized small = MatrixOf({{Preset::kW4a8, kPerChannel}}, 24, 48);
  const Tensor many = Gaussian(DType::kFloat16, {70000, 48});
  const Placed input(many, 0, {.after_row = 2});
  Placed y = Blank(DType::kFloat16, 70000, 24, 0, {.after_row = 2});
  const quantd_gemm_args args{.x = input.rows(), .y = y.rows()};
  ASSERT_EQ(quantd_gemm(Load(small, 0).get(), &args), QUANTD_OK);
  EXPECT_EQ(reference::CheckGemm(small, Ok(MakeGemmCall(small, many, {})), y.Read(), {4096}),
            absl::OkStatus());
}

}  // namespace
}  // namespace quantd::testing
