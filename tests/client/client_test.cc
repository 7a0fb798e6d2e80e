// The C++ client against the quantd that lies beside this program.

#include "client/cpp/client.h"

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <list>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "client/cpp/bands.h"
#include "client/cpp/strided.h"
#include "devices/host/host_device.h"
#include "kernels/reference/gemm.h"
#include "kernels/reference/random.h"
#include "tests/support/matchers.h"

namespace quantd::client {
namespace {

namespace fs = std::filesystem;
using enum absl::StatusCode;
using enum DType;
using reference::RandomMatrix;
using testing::Fails;
using testing::Ok;
using testing::Refused;
using testing::SameMatrix;
using testing::SameTensor;

const QuantizeOptions kW4a16 = {.scheme = {.name = "w4a16"}};

Tensor Random(DType dtype, const Shape& shape) {
  return Ok(reference::RandomTensor(dtype, shape, /*seed=*/shape.front()));
}

Tensor ReferenceWeights(const Quantized& matrix) {
  Trace trace;
  return Ok(MakeReferenceDevice()->Dequantize(matrix, kFloat32, trace));
}

// On the reference device, so that results can be compared exactly.
LocalOptions OnReference(std::vector<std::string> flags = {}) {
  flags.insert(flags.end(), {"--devices", "reference"});
  return {.flags = flags};
}

class ClientTest : public ::testing::Test {
 protected:
  // It takes no larger messages than a stock client does.
  const Client client = Ok(Client::StartLocal(OnReference({"--max-message-bytes", "4MiB"})));
};

TEST_F(ClientTest, EveryKindOfMatrixCrossesTheWireUnchanged) {
  for (const reference::MatrixKind& kind : reference::EveryMatrixKind()) {
    SCOPED_TRACE(Describe(kind));
    const Quantized matrix = Ok(RandomMatrix(kind, 32, 256, 1));
    const Weight weight = Ok(client.Put({matrix})).weight;
    EXPECT_EQ(weight.scheme, matrix.scheme);
    EXPECT_TRUE(SameMatrix(Ok(client.Fetch(weight)).matrix, matrix));
  }
}

TEST_F(ClientTest, GemmTakesEveryOptionAndSaysWhatRan) {
  const Quantized matrix = Ok(RandomMatrix({.scheme = {.preset = Preset::kW8a8}}, 24, 128, 1));
  const Tensor x = Random(kFloat16, {5, 128});
  const Tensor bias = Random(kFloat16, {24});
  const auto expect_as = [&](const GemmOptions& ours, const quantd::GemmOptions& theirs) {
    Trace trace;
    const auto device = MakeReferenceDevice();
    const auto loaded = Ok(device->Load(matrix, std::nullopt, trace));
    const TensorReply y = Ok(client.Gemm(x, matrix, ours));
    EXPECT_TRUE(SameTensor(y.tensor,
                           Ok(device->Gemm(*loaded, Ok(MakeGemmCall(matrix, x, theirs)), trace))));
    EXPECT_EQ(y.run.device, "reference");
    EXPECT_EQ(y.run.kernel, trace.kernel);
    EXPECT_GE(y.run.total_seconds, y.run.kernel_seconds);
  };
  expect_as({.bias = bias, .out_dtype = kFloat32, .input_scale = 0.01, .out_scale = 3},
            {.bias = bias, .out_dtype = kFloat32, .input_scale = 0.01, .out_scale = 3});
  expect_as({.input_scaling = InputScaling::kPerTensor},
            {.input_scaling = quantd::InputScaling::kPerTensor});
}

TEST_F(ClientTest, TorchaosFloorAndPositiveScalesReachTheDaemon) {
  const Quantized matrix = Ok(RandomMatrix({.scheme = {.preset = Preset::kW8a8}}, 1, 16, 1));
  Tensor tiny = Ok(Tensor::Zeros(kFloat32, {1, 16}));
  std::fill_n(tiny.mutable_data<float>(), 16, 1e-6F);
  EXPECT_NE(Ok(client.Gemm(tiny, matrix)).tensor.FloatAt(0), 0);
  EXPECT_EQ(
      Ok(client.Gemm(tiny, matrix, {.input_scaling = InputScaling::kTorchao})).tensor.FloatAt(0),
      0);

  for (const bool positive : {false, true}) {
    const QuantizeOptions options = {
        .scheme = {.name = "w4a16"}, .method = "mse", .positive_scales = positive};
    const Quantized q = Ok(client.Quantize({Random(kFloat32, {32, 128})}, options)).matrices.at(0);
    const std::span scales(q.scales->data<float>(), q.scales->size());
    EXPECT_EQ(std::ranges::min(scales) > 0, positive);
  }
}

TEST_F(ClientTest, TensorsLargerThanAMessagePassThroughEveryOperation) {
  const Tensor source = Random(kFloat16, {2200, 4096});
  const Quantized matrix = Ok(client.Quantize({source}, kW4a16)).matrices.at(0);
  ASSERT_GT(matrix.codes.size_bytes(), 4 << 20);
  const Weight weight = Ok(client.QuantizeAndPut({source}, kW4a16)).weight;
  EXPECT_TRUE(SameMatrix(Ok(client.Fetch(weight)).matrix, matrix));
  EXPECT_TRUE(SameTensor(Ok(client.Dequantize(matrix, kFloat32)).tensor, ReferenceWeights(matrix)));

  // This layout passes the codes and the scales through, out of the memory of the request.
  const TensorMap packed = Ok(client.Pack(matrix, "compressed_tensors")).tensors;
  EXPECT_TRUE(SameMatrix(Ok(client.Unpack(packed, "compressed_tensors")).matrix, matrix));
  const Tensor x = Random(kFloat16, {1, 4096});
  EXPECT_TRUE(SameTensor(Ok(client.Gemm(x, matrix)).tensor, Ok(client.Gemm(x, weight)).tensor));
}

TEST(ClientBufferTest, BuffersAreDeletedAfterSuccessAndAfterFailure) {
  // Room for one x and one y, and no more.
  const Client client = Ok(Client::StartLocal(OnReference({"--max-buffer-bytes", "8MiB"})));
  const Quantized matrix = Ok(RandomMatrix({}, 4, 4, 1));
  const Tensor x = Ok(Tensor::Zeros(kFloat32, {1 << 18, 4}));
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(Fails(client.Gemm(x, WeightRef::ByName("absent")).status(), kNotFound));
    EXPECT_EQ(Ok(client.Gemm(x, matrix)).tensor.size_bytes(), 4 << 20);
  }
}

TEST_F(ClientTest, WeightsAreFoundListedAndDeletedByNameOrId) {
  const Tensor bias = Random(kBFloat16, {16});
  const Quantized block = Ok(RandomMatrix({}, 8, 64, 1));
  const Weight weight = Ok(client.Put({block, block}, {.name = "größe 1", .bias = bias})).weight;
  EXPECT_EQ(weight.n, 16);
  EXPECT_EQ(Ok(client.Get(WeightRef::ByName("größe 1"))).id, weight.id);
  EXPECT_TRUE(SameTensor(Ok(client.Fetch(weight)).bias.value(), bias));
  EXPECT_TRUE(client.Delete(weight).ok());
  EXPECT_TRUE(Fails(client.Get(WeightRef::ByName("größe 1")).status(), kNotFound, {"größe 1"}));
}

TEST_F(ClientTest, AFetchedWeightIsPutWithItsBiasAndReplacesOnlyTheHolderThatItNames) {
  const Tensor bias = Random(kFloat16, {8});
  const WeightOptions first = {.name = "w", .bias = bias, .replaces = kFreeName};
  const FetchReply old =
      Ok(client.Fetch(Ok(client.Put({Ok(RandomMatrix({}, 8, 64, 1))}, first)).weight));
  EXPECT_TRUE(Fails(client.Put(old, first).status(), kFailedPrecondition, {"free"}));
  const WeightOptions next = {.name = "w", .replaces = old.weight.id};
  const Weight copy = Ok(client.Put(old, next)).weight;
  EXPECT_TRUE(Fails(client.Put(old, next).status(), kFailedPrecondition, {copy.id}));
  EXPECT_TRUE(SameTensor(Ok(client.Fetch(copy)).bias.value(), bias));
  EXPECT_EQ(Ok(client.Gemm(Random(kFloat16, {1, 64}), WeightRef::ByName("w"))).run.weight_ids,
            std::vector{copy.id});
}

TEST_F(ClientTest, TheLocalSocketOfAnotherDaemonIsRefused) {
  const auto socket_of = [](const Client& owner) {
    const std::string& address = owner.address();
    return fs::path(address.substr(address.find(':') + 1)).replace_filename("local.sock").string();
  };
  const Client other = Ok(Client::StartLocal(OnReference()));
  EXPECT_TRUE(Client::Connect(client.address(), {.local_socket = socket_of(client)}).ok());
  EXPECT_TRUE(
      Refused(Client::Connect(client.address(), {.local_socket = socket_of(other)}).status(),
              {"local_socket", "another daemon"}));
}

TEST_F(ClientTest, ListFollowsPagesAndThreadsShareAClient) {
  const Quantized matrix = Ok(RandomMatrix({}, 1, 2, 1));
  std::list<std::jthread> threads;
  for (int i = 0; i < 7; ++i) {
    threads.emplace_back([&] {
      for (int j = 0; j < 143; ++j) EXPECT_TRUE(client.Put({matrix}).ok());
    });
  }
  threads.clear();
  EXPECT_EQ(Ok(client.List()).size(), 1001);
}

TEST_F(ClientTest, ARefusalKeepsItsCodeAndItsFieldPath) {
  Quantized matrix = Ok(RandomMatrix({}, 8, 64, 1));
  matrix.scales = Random(kFloat16, {7, 1});
  EXPECT_TRUE(Refused(client.Put({matrix}).status(), {"blocks[0].scales"}));
  EXPECT_TRUE(Refused(client.Quantize({}, {.scheme = {.name = std::string(100'000, 'x')}}).status(),
                      {"scheme.name", "w4a16"}));
  EXPECT_EQ(Ok(client.GetServerInfo()).max_message_bytes, 4 << 20);
}

TEST_F(ClientTest, ATimeoutThatHasRunOutEndsAnOperation) {
  const Client hasty = Ok(Client::Connect(client.address(), {std::chrono::hours(-1)}));
  EXPECT_TRUE(Fails(hasty.List().status(), kDeadlineExceeded));
}

TEST_F(ClientTest, TheLocalPathAStreamAndAUnaryCallGiveTheSameBits) {
  const Client streaming = Ok(Client::Connect(client.address()));
  const Client unary = Ok(Client::Connect(client.address(), {.stream = false}));
  const Weight weight = Ok(client.Put({Ok(RandomMatrix({}, 64, 16, 1))})).weight;
  // Within a ring, round it several times, and with y in a buffer.
  for (const int64_t rows : {1, 10'000, 30'000}) {
    const Tensor x = Random(kFloat16, {rows, 16});
    const Tensor expected = Ok(unary.Gemm(x, weight)).tensor;
    for (const Client* other : {&client, &streaming}) {
      EXPECT_TRUE(Refused(other->Gemm(Random(kFloat16, {1, 3}), weight).status(), {"x.shape"}));
      const TensorReply y = Ok(other->Gemm(x, weight));
      EXPECT_TRUE(SameTensor(y.tensor, expected));
      EXPECT_GT(y.run.wire_seconds, 0);
      EXPECT_GT(y.run.client_seconds, 0);
    }
  }
}

TEST_F(ClientTest, ThreadsGetTheirOwnResultsOverStreamsAndLinks) {
  const Weight weight = Ok(client.Put({Ok(RandomMatrix({}, 8, 16, 1))})).weight;
  for (const Client& shared : {client, Ok(Client::Connect(client.address()))}) {
    std::list<std::jthread> threads;
    for (int rows = 1; rows <= 12; ++rows) {
      threads.emplace_back([&, x = Random(kFloat16, {rows, 16})] {
        const Tensor first = Ok(shared.Gemm(x, weight)).tensor;
        EXPECT_EQ(first.dim(0), x.dim(0));
        for (int i = 0; i < 50; ++i)
          EXPECT_TRUE(SameTensor(Ok(shared.Gemm(x, weight)).tensor, first));
      });
    }
  }
}

TEST_F(ClientTest, ATensorSplitOverConnectionsArrivesWhole) {
  const Tensor source = Random(kFloat16, {3301, 4099});
  const auto reply = Ok(client.Quantize({source}, {.scheme = {.name = "w16a16"}}));
  EXPECT_TRUE(SameTensor(reply.matrices.at(0).codes, source));
}

TEST(ClientBandsTest, ALargeMatrixInBandsIsThatOfOneCall) {
  const Client banded = Ok(Client::StartLocal({.flags = {"--devices", "cpu"}}));
  const Client plain = Ok(Client::Connect(banded.address(), {.connections = 1}));
  Tensor source = Random(kFloat32, {2100, 4096});
  // So that the bands differ in what they lose.
  for (int64_t i = 0; i < 600 * 4096; i += 128) source.mutable_data<float>()[i] = 50;
  for (const auto& [scheme, method] :
       {std::pair("w4a16", "mse"), {"w8a16", ""}, {"w4a8", ""}, {"w8a8", "rtn"}, {"fp8", ""}}) {
    const QuantizeOptions options = {.scheme = {.name = scheme}, .method = method};
    ASSERT_LT(RowsPerBand(kFloat32, 2100, 4096, options), 2100);
    const QuantizeReply actual = Ok(banded.Quantize({source}, options));
    const QuantizeReply expected = Ok(plain.Quantize({source}, options));
    EXPECT_TRUE(SameMatrix(actual.matrices.at(0), expected.matrices.at(0)));
    EXPECT_EQ(actual.losses.at(0).max_abs_error, expected.losses.at(0).max_abs_error);
    EXPECT_NEAR(actual.losses[0].relative_rms_error, expected.losses[0].relative_rms_error, 1e-12);
  }
  source.mutable_data<float>()[2000 * 4096 + 77] = NAN;
  EXPECT_TRUE(Refused(banded.Quantize({source}, kW4a16).status(), {"[2000, 77]"}));
}

TEST_F(ClientTest, QuantizeRowsReadsBandsAndRefusesAShortOne) {
  const Tensor source = Random(kFloat32, {1100, 4096});
  const auto quantize = [&](int64_t missing) {
    const auto read = [&](int64_t first, int64_t count) -> absl::StatusOr<Tensor> {
      EXPECT_LE(count, 512);
      return source.Rows(first, first == 512 ? count - missing : count);
    };
    return client.QuantizeRows(kFloat32, 1100, 4096, read, kW4a16);
  };
  EXPECT_TRUE(SameMatrix(Ok(quantize(0)).matrices.at(0),
                         Ok(client.Quantize({source}, kW4a16)).matrices.at(0)));
  EXPECT_EQ(quantize(1).status(),
            absl::FailedPreconditionError(
                "read(512, 256) gave float32 [255, 4096]; it must give float32 [256, 4096]"));
}

TEST(ClientBandsTest, AFullDaemonDoesNotMakeQuantizeRowsReadTheWholeMatrix) {
  const Client client =
      Ok(Client::StartLocal({.flags = {"--devices", "cpu", "--max-tensor-bytes", "1MiB"}}));
  const auto read = [](int64_t /*first*/, int64_t count) {
    EXPECT_LE(count, 512);
    return Tensor::Zeros(kFloat32, {count, 4096});
  };
  EXPECT_EQ(client.QuantizeRows(kFloat32, 1100, 4096, read, kW4a16).status().code(),
            absl::StatusCode::kResourceExhausted);
}

TEST_F(ClientTest, AnAttachedWeightIsRightAndOutlivesTheDaemons) {
  const bool on_gpu = Ok(client.GetServerInfo()).devices.front().compute_capability > 0;
  for (const reference::MatrixKind& kind : reference::EveryMatrixKind()) {
    const Quantized matrix = Ok(RandomMatrix(kind, 64, 128, 1));
    const Tensor bias = Random(kFloat16, {matrix.n});
    const Weight weight = Ok(client.Put({matrix}, {.bias = bias})).weight;
    EXPECT_EQ(Ok(client.Attach(weight)).shared(), on_gpu);
    const Attached attached = Ok(client.Attach(weight, QUANTD_CPU));
    EXPECT_FALSE(attached.shared());
    ASSERT_EQ(client.Delete(weight), absl::OkStatus());

    Tensor x = Random(kFloat32, {2, matrix.k});
    Tensor y = Ok(Tensor::Zeros(kFloat32, {2, matrix.n}));
    ASSERT_EQ(attached.Gemm({.x = {x.mutable_data(), QUANTD_FLOAT32, 2, matrix.k},
                             .y = {y.mutable_data(), QUANTD_FLOAT32, 2, matrix.n}}),
              absl::OkStatus());
    EXPECT_EQ(reference::CheckGemm(matrix, Ok(MakeGemmCall(matrix, x, {.bias = bias})), y),
              absl::OkStatus());
    EXPECT_TRUE(Refused(attached.Gemm({}), {"x.dtype"}));
  }
  EXPECT_TRUE(Fails(client.Attach(WeightRef::ByName("absent")).status(), kNotFound));
}

TEST_F(ClientTest, AChainIsItsLayersAndTopKItsLargestValues) {
  const Weight first = Ok(client.Put({Ok(RandomMatrix({}, 32, 16, 1))})).weight;
  const Weight second = Ok(client.Put({Ok(RandomMatrix({}, 8, 32, 2))})).weight;
  const Tensor x = Random(kFloat16, {1, 16});
  const Layer gated{.weights = {first, first}, .activation = Activation::kGatedSilu};
  const Tensor hidden = Ok(client.Chain(x, {gated})).tensor;
  const Tensor y = Ok(client.Gemm(hidden, second)).tensor;
  EXPECT_TRUE(SameTensor(Ok(client.Chain(x, {gated, {.weights = {second}}})).tensor, y));

  const TopKReply best = Ok(client.TopK(hidden, second, 1));
  EXPECT_EQ(best.values.FloatAt(0), y.FloatAt(best.indices.data<int64_t>()[0]));
  for (int i = 0; i < 8; ++i) EXPECT_GE(best.values.FloatAt(0), y.FloatAt(i));
  EXPECT_TRUE(Refused(client.TopK(hidden, second, 0).status(), {"k is 0"}));
}

TEST_F(ClientTest, TopKTakesAListAndAMask) {
  const Weight first = Ok(client.Put({Ok(RandomMatrix({}, 5, 16, 1))})).weight;
  const Weight second = Ok(client.Put({Ok(RandomMatrix({}, 6, 16, 2))})).weight;
  const Tensor x = Random(kFloat16, {1, 16});
  Tensor mask = Ok(Tensor::Zeros(kUInt8, {2}));
  mask.mutable_data<uint8_t>()[1] = 2;
  const TopKReply best =
      Ok(client.TopK(x, std::vector<WeightRef>{first, second}, 2, {.mask = mask}));
  EXPECT_THAT(std::span(best.indices.data<int64_t>(), 2), ::testing::ElementsAre(9, -1));
  EXPECT_EQ(best.values.FloatAt(0), Ok(client.Gemm(x, second)).tensor.FloatAt(4));
  EXPECT_THAT(best.run.weight_ids, ::testing::ElementsAre(first.id, second.id));
}

TEST_F(ClientTest, ALayerOfExpertsHasTheSameBitsOnEveryWayToIt) {
  const QuantizeOptions nvfp4 = {.scheme = {.name = "nvfp4"}};
  const Tensor source = Random(kFloat16, {3, 32, 32});
  const auto band = [&](int64_t i) -> absl::StatusOr<Tensor> { return source.Rows(i, 1); };
  const Weight up = Ok(client.PutRows(3, band, nvfp4)).weight;
  const Weight down = Ok(client.QuantizeAndPut({Random(kFloat16, {3, 8, 16})}, nvfp4)).weight;
  EXPECT_EQ(up.experts, 3);
  Tensor x = Random(kFloat16, {2, 32});
  Tensor ids = Ok(Tensor::Zeros(kInt32, {2, 1}));
  ids.mutable_data<int32_t>()[0] = 2;
  Tensor weights = Ok(Tensor::Zeros(kFloat32, {2, 1}));
  std::fill_n(weights.mutable_data<float>(), 2, 1);
  const Tensor y = Ok(client.Moe(x, up, down, ids, weights)).tensor;

  const std::vector<Layer> layers = {{.weights = {up}, .activation = Activation::kGatedSilu},
                                     {.weights = {down}}};
  EXPECT_TRUE(SameTensor(Ok(client.Chain(x, layers, {.expert_ids = ids.Reshaped({2})})).tensor, y));
  for (const bool stream : {false, true}) {
    const Client other = Ok(Client::Connect(client.address(), {.stream = stream}));
    EXPECT_TRUE(SameTensor(Ok(other.Moe(x, up, down, ids, weights)).tensor, y));
    EXPECT_TRUE(Refused(other.Moe(x, down, up, ids, weights).status(), {"up is [3, 8, 16]"}));
  }

  Tensor here = Ok(Tensor::Zeros(kFloat16, {2, 8}));
  ASSERT_EQ(Ok(client.Attach(up, QUANTD_CPU))
                .Moe(Ok(client.Attach(down, QUANTD_CPU)),
                     {{x.mutable_data(), QUANTD_FLOAT16, 2, 32},
                      {here.mutable_data(), QUANTD_FLOAT16, 2, 8},
                      {ids.mutable_data(), QUANTD_INT32, 2, 1},
                      {weights.mutable_data(), QUANTD_FLOAT32, 2, 1}}),
            absl::OkStatus());
  for (int64_t i = 0; i < y.size(); ++i) {
    EXPECT_NEAR(here.FloatAt(i), y.FloatAt(i), 0.01 * std::abs(y.FloatAt(i)));
  }
}

TEST_F(ClientTest, ManyExpertsAreQuantizedInBands) {
  const QuantizeOptions options = {.scheme = {.name = "w4afp8"}};
  const Tensor source = Random(kFloat32, {9, 256, 4096});
  ASSERT_EQ(ExpertsPerBand(source.dtype(), source.shape(), options), 2);
  const Client fast = Ok(Client::StartLocal({.flags = {"--devices", "cpu"}}));
  const Client banded = Ok(Client::Connect(fast.address(), {.connections = 3}));
  const QuantizeReply reply = Ok(banded.Quantize({source}, options));
  const PutReply whole = Ok(fast.QuantizeAndPut({source}, options));
  EXPECT_TRUE(SameMatrix(reply.matrices.at(0), Ok(fast.Fetch(whole.weight)).matrix));
  EXPECT_NEAR(reply.losses.at(0).relative_rms_error, whole.losses.at(0).relative_rms_error, 1e-9);
}

TEST_F(ClientTest, AWeightFromChunksIsThatOfTheWhole) {
  const Tensor source = Random(kFloat16, {24, 256});
  const auto chunk = [&](int64_t i) -> absl::StatusOr<Tensor> { return source.Rows(8 * i, 8); };
  const PutReply put = Ok(client.PutRows(3, chunk, kW4a16));
  EXPECT_EQ(put.losses.size(), 3);
  EXPECT_TRUE(SameMatrix(Ok(client.Fetch(put.weight)).matrix,
                         Ok(client.Quantize({source}, kW4a16)).matrices.at(0)));
  EXPECT_TRUE(
      Refused(client.PutRows(3, chunk, {.scheme = {.name = "nvfp4"}}).status(), {"tensor_scale"}));
}

TEST_F(ClientTest, OptionsThatCannotWorkAreRefusedByName) {
  const auto connect = [&](const ClientOptions& options) {
    return Client::Connect(client.address(), options).status();
  };
  EXPECT_TRUE(Refused(connect({.token = "two words"}), {"token"}));
  EXPECT_TRUE(Refused(connect({.token_file = "/absent"}), {"token_file"}));
  EXPECT_TRUE(Refused(connect({.tls_cert = "/absent"}), {"tls_key"}));
  EXPECT_TRUE(Refused(connect({.connections = 0}), {"connections"}));
  EXPECT_TRUE(Fails(connect({.local_socket = "/absent"}), kUnavailable, {"--local-socket"}));
}

TEST(PrivateDaemonTest, IsPrivateIgnoresInheritedAddressesAndLeavesNothing) {
  setenv("QUANTD_METRICS_LISTEN", "no address", /*overwrite=*/1);
  std::optional<Client> client = Ok(Client::StartLocal(OnReference()));
  unsetenv("QUANTD_METRICS_LISTEN");
  const std::string address = client->address();
  const fs::path directory = fs::path(address.substr(address.find(':') + 1)).parent_path();
  EXPECT_EQ(fs::status(directory).permissions(), fs::perms::owner_all);
  client.reset();
  EXPECT_FALSE(fs::exists(directory));
  EXPECT_TRUE(Fails(Client::Connect(address).status(), kUnavailable, {address, "start one"}));
}

TEST(PrivateDaemonTest, OutlivesTheThreadThatStartedIt) {
  std::optional<Client> client;
  std::thread([&] { client = Ok(Client::StartLocal(OnReference())); }).join();
  EXPECT_TRUE(client->List().ok());
}

TEST(PrivateDaemonTest, OneThatWasKilledSaysSo) {
  const Client client = Ok(Client::StartLocal(OnReference()));
  std::ifstream children("/proc/thread-self/children");
  pid_t daemon = 0;
  if (!(children >> daemon)) GTEST_SKIP() << "this kernel does not list a thread's children";
  ASSERT_EQ(kill(daemon, SIGKILL), 0);
  siginfo_t end{};
  ASSERT_EQ(waitid(P_PID, daemon, &end, WEXITED | WNOWAIT), 0);
  EXPECT_TRUE(Fails(client.List().status(), kUnavailable, {"killed by signal 9", "memory"}));
}

TEST(PrivateDaemonTest, AFailureToStartSaysWhy) {
  EXPECT_TRUE(Fails(Client::StartLocal({.program = "/absent/quantd"}).status(), kNotFound,
                    {"/absent/quantd", "PATH"}));
  EXPECT_TRUE(Fails(Client::StartLocal({.flags = {"--devices", "abacus"}}).status(), kUnavailable,
                    {"did not start", "abacus"}));
}

TEST(StridedTest, TransposesSlicesReversalsAndBroadcastsComeOutRowMajor) {
  std::array<int32_t, 12> grid{};  // [3, 4]
  std::iota(grid.begin(), grid.end(), 0);
  const auto values = [&](const Shape& shape, int first, const std::vector<int64_t>& strides) {
    const Tensor tensor = Ok(FromStrided(kInt32, shape, &grid[first], strides));
    return std::vector(tensor.data<int32_t>(), tensor.data<int32_t>() + tensor.size());
  };
  EXPECT_EQ(values({2, 4}, 0, {16, 4}), (std::vector{0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(values({2, 3}, 0, {4, 16}), (std::vector{0, 4, 8, 1, 5, 9}));
  EXPECT_EQ(values({2, 2}, 1, {32, 4}), (std::vector{1, 2, 9, 10}));
  EXPECT_EQ(values({2, 2}, 11, {-16, -8}), (std::vector{11, 9, 7, 5}));
  EXPECT_EQ(values({2, 1, 2}, 2, {0, 100, 4}), (std::vector{2, 3, 2, 3}));
  EXPECT_EQ(values({}, 5, {}), (std::vector{5}));
  EXPECT_EQ(values({0, 4}, 0, {16, 4}), (std::vector<int32_t>{}));
  EXPECT_TRUE(Refused(FromStrided(kInt32, {3, 4}, grid.data(), {4}).status(), {"byte_strides"}));
}

}  // namespace
}  // namespace quantd::client
