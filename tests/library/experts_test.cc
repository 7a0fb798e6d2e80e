// Experts and masks through the C header, on the CPU and on a GPU.

#include <array>
#include <functional>

#include "tests/kernels/network.h"
#include "tests/library/caller.h"
#include "tests/support/devices.h"

namespace quantd::testing {
namespace {

using enum DType;

Tensor AsInt64(const Tensor& ids) {
  Tensor wide = Ok(Tensor::Zeros(kInt64, ids.shape()));
  std::copy_n(ids.data<int32_t>(), ids.size(), wide.mutable_data<int64_t>());
  return wide;
}

class LibraryExpertsTest : public DeviceTest {
 protected:
  static constexpr int64_t kExperts = 6;
  static constexpr int64_t kTokens = 9;

  static int number() { return GetParam() == "cpu" ? QUANTD_CPU : 0; }

  static Tensor Ids(int64_t routes, int64_t salt = 0) {
    return IdsOf(kTokens, routes, [salt](int64_t token, int64_t route) {
      return (token * 5 + route * route + salt) % (kExperts + 1) - 1;
    });
  }

  // Loads a layer into the library, and into the daemon's device, whose bits it must have.
  void LoadLayer(const Scheme& scheme, Nonlinearity activation = Nonlinearity::kGatedSilu) {
    up_matrix = Ok(reference::RandomExperts({scheme}, kExperts, 256, 192, 1));
    const Quantized down_matrix = Ok(reference::RandomExperts({scheme}, kExperts, 72, 128, 2));
    const Tensor bias = Gaussian(kFloat32, {kExperts, 72});
    up = Load(up_matrix, number());
    down = Load(down_matrix, number(), bias);
    network.emplace(device());
    network->Layer(activation).Weight(up_matrix).Layer().Weight(down_matrix, bias);
  }

  Tensor Moe(const Tensor& ids, const Gaps& gaps = {}, int32_t activation = 0) {
    const Placed input(x, number(), gaps);
    const Placed routes(ids, number(), gaps);
    const Placed factors(weights, number(), gaps);
    Placed y = Blank(kFloat16, kTokens, 72, number(), gaps);
    quantd_moe_args args{input.rows(), y.rows(), routes.rows(), factors.rows(), activation};
    FailUnlessOk(
        StatusOf(quantd_moe_workspace(up.get(), down.get(), &args, &args.workspace_bytes)));
    Placed workspace = Blank(kUInt8, 1, static_cast<int64_t>(args.workspace_bytes), number());
    args.workspace = workspace.rows().data;
    FailUnlessOk(StatusOf(quantd_moe(up.get(), down.get(), &args)));
    workspace.Read();
    return y.Read();
  }

  Tensor Expected(const Tensor& ids) { return network->Run(x, 0, {ids, weights}).y; }

  const Tensor x = Gaussian(kFloat16, {kTokens, 192}, 0.25F);
  const Tensor weights = Gaussian(kBFloat16, {kTokens, 3});
  Quantized up_matrix;
  Handle up;
  Handle down;
  std::optional<Network> network;
};
QUANTD_TEST_ON_DEVICES(LibraryExpertsTest, (std::vector<std::string>{"cpu", "gpu"}));

TEST_P(LibraryExpertsTest, ALayerHasTheBitsOfTheDaemonsDeviceWhereverItsTensorsLie) {
  for (const Scheme& scheme :
       {Scheme{Preset::kW4a16, 64},
        {Preset::kNvfp4, kNvfp4GroupSize},
        {.preset = Preset::kMxfp4afp8, .group_size = 32, .input_group_size = kFp8BlockSize}}) {
    LoadLayer(scheme, Nonlinearity::kClampedSwiglu);
    const Tensor expected = Expected(Ids(3));
    for (const Gaps& gaps : {Gaps{}, {.after_element = 8, .is_upside_down = true}, {1, 3, 5}}) {
      EXPECT_TRUE(SameTensor(Moe(Ids(3), gaps, QUANTD_CLAMPED_SWIGLU), expected));
      EXPECT_TRUE(SameTensor(Moe(AsInt64(Ids(3)), gaps, QUANTD_CLAMPED_SWIGLU), expected));
    }
  }
}

TEST_P(LibraryExpertsTest, AnIdOutOfRangeMakesItsOwnRowNoNumber) {
  LoadLayer({Preset::kW4a16, 64});
  const Tensor clean = Expected(Ids(3));
  const Tensor expected = Filled(kFloat16, kTokens, 72, [&](int64_t token, int64_t i) {
    return token == 4 ? QuietNan() : clean.FloatAt(token * 72 + i);
  });
  for (const int64_t id : {int64_t{-2}, kExperts, int64_t{1} << 32, INT64_MIN}) {
    Tensor ids = AsInt64(Ids(3));
    ids.mutable_data<int64_t>()[4 * 3 + 1] = id;
    EXPECT_TRUE(SameTensor(Moe(ids), expected)) << id;
  }
}

TEST_P(LibraryExpertsTest, AGemmTakesIdsAndABiasForEachExpert) {
  LoadLayer({Preset::kW4afp8, 128});
  const Tensor bias = Gaussian(kFloat16, {kExperts, up_matrix.n});
  Network plain(device());
  plain.Layer(Nonlinearity::kNone, {.bias = bias}).Weight(up_matrix);
  const Tensor clean = plain.Run(x, 0, {Ids(1).Reshaped({kTokens})}).y;
  Tensor ids = Ids(1);
  ids.mutable_data<int32_t>()[kTokens - 1] = kExperts;
  for (const Gaps& gaps : {Gaps{}, {2, 2, 6}}) {
    const Placed input(x, number());
    const Placed routes(ids, number(), gaps);
    const Placed biases(bias, number(), gaps);
    Placed y = Blank(kFloat16, kTokens, up_matrix.n, number());
    const quantd_gemm_args args{
        .x = input.rows(), .y = y.rows(), .bias = biases.rows(), .expert_ids = routes.rows()};
    ASSERT_EQ(quantd_gemm(up.get(), &args), QUANTD_OK) << quantd_last_error();
    EXPECT_TRUE(SameTensor(y.Read(), Filled(kFloat16, kTokens, up_matrix.n, [&](auto row, auto i) {
                             return row + 1 < kTokens ? clean.FloatAt(row * up_matrix.n + i)
                                                      : QuietNan();
                           })));
  }
}

TEST_P(LibraryExpertsTest, AWrongLayerIsRefusedByName) {
  LoadLayer({Preset::kW4a16, 64});
  const Placed input(x, number());
  const Placed routes(Ids(3), number());
  const Placed factors(weights, number());
  const Placed y = Blank(kFloat16, kTokens, 72, number());
  using Args = quantd_moe_args;
  const Args right{input.rows(), y.rows(), routes.rows(), factors.rows()};
  const std::pair<std::string_view, std::function<void(Args&)>> mistakes[] = {
      {"expert_ids is not set", [](Args& a) { a.expert_ids = {}; }},
      {"expert_weights.dtype is 0", [](Args& a) { a.expert_weights = {}; }},
      {"expert_ids is int32 [8, 3]", [](Args& a) { a.expert_ids.rows = 8; }},
      {"expert_ids is int8", [](Args& a) { a.expert_ids.dtype = QUANTD_INT8; }},
      {"activation is 9", [](Args& a) { a.activation = 9; }},
      {"up needs one row", [](Args& a) { a.activation = QUANTD_RELU; }},
      {"y.shape is [9, 71]", [](Args& a) { a.y.columns = 71; }}};
  for (const auto& [words, spoil] : mistakes) {
    Args args = right;
    spoil(args);
    EXPECT_TRUE(Refused(StatusOf(quantd_moe(up.get(), down.get(), &args)), {words}));
  }
  EXPECT_TRUE(Refused(StatusOf(quantd_moe(up.get(), nullptr, &right)), {"down is null"}));
  const quantd_gemm_args without_ids{.x = input.rows(), .y = y.rows()};
  EXPECT_TRUE(Refused(StatusOf(quantd_gemm(up.get(), &without_ids)), {"expert_ids is not set"}));
  const std::array both = {up.get(), up.get()};
  quantd_weight* stack = nullptr;
  EXPECT_EQ(quantd_weight_stack(both.data(), 2, &stack), QUANTD_FAILED_PRECONDITION);

  Args none = right;
  none.x.rows = none.y.rows = none.expert_ids.rows = none.expert_weights.rows = 0;
  EXPECT_EQ(quantd_moe(up.get(), down.get(), &none), QUANTD_OK) << quantd_last_error();
}

TEST_P(LibraryExpertsTest, TopKTakesAMaskForAllQueriesOrForEach) {
  const Quantized w = MatrixOf({{Preset::kW4a16, 64}}, 301, 192);
  const Handle weight = Load(w, number());
  const Placed input(x, number());
  const Tensor scores = Resident(device(), w).Times(x, {.out_dtype = kFloat32});
  for (const int64_t queries : {int64_t{1}, kTokens}) {
    const Allows allows = [=](int64_t query, int64_t row) { return row % 50 == query % queries; };
    for (const Gaps& gaps : {Gaps{.start = 1}, {0, 1, 3}}) {
      const Placed mask(MaskOf(queries, w.n, allows), number(), gaps);
      Placed y = Blank(kFloat32, kTokens, 8, number());
      Placed indices = Blank(kInt64, kTokens, 8, number());
      const quantd_gemm_args args{.x = input.rows(),
                                  .y = y.rows(),
                                  .indices = indices.rows(),
                                  .top_k = 8,
                                  .mask = mask.rows()};
      ASSERT_EQ(quantd_gemm(weight.get(), &args), QUANTD_OK) << quantd_last_error();
      ExpectSame({y.Read(), indices.Read()}, BestOf(scores, 8, allows));
    }
  }
}

#ifdef QUANTD_WITH_CUDA
TEST_P(LibraryExpertsTest, AGraphIsReplayedWithOtherRoutesAndKeepsBothWeights) {
  if (number() == QUANTD_CPU) GTEST_SKIP() << "graphs are a GPU's";
  LoadLayer({Preset::kW4a8, 128});
  const Placed input(x, 0);
  const Placed routes(Ids(3), 0);
  const Placed factors(weights, 0);
  Placed y = Blank(kFloat16, kTokens, 72, 0);
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  quantd_moe_args args{input.rows(), y.rows(), routes.rows(), factors.rows()};
  args.stream = stream;
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_EQ(quantd_moe(up.get(), down.get(), &args), QUANTD_OK) << quantd_last_error();
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
  cudaGraphDestroy(graph);
  up = down = nullptr;
  for (int64_t salt = 0; salt < 4; ++salt) {
    const Tensor ids = Ids(3, salt);
    cudaMemcpyAsync(routes.rows().data, ids.data(), ids.size_bytes(), cudaMemcpyDefault, stream);
    cudaGraphLaunch(executable, stream);
    const Tensor replayed = y.Read();
    EXPECT_TRUE(SameTensor(replayed, Expected(ids))) << salt;
  }
  cudaGraphExecDestroy(executable);
  cudaStreamDestroy(stream);
}
#endif

}  // namespace
}  // namespace quantd::testing
