// The C++ client's large tensors, in memory that it and the daemon both map.

#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <fstream>
#include <list>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "client/cpp/client.h"
#include "kernels/reference/random.h"
#include "tests/support/matchers.h"
#include "wire/packets.h"

namespace quantd::client {
namespace {

using testing::Ok;
using testing::SameMatrix;
using testing::SameTensor;

struct SharedRange {
  uintptr_t start = 0;
  uintptr_t end = 0;
};

// Those of this process.
std::vector<SharedRange> SharedRanges() {
  std::vector<SharedRange> ranges;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (!absl::StrContains(line, "quantd-local")) continue;
    ranges.push_back(
        {std::stoul(line, nullptr, 16), std::stoul(line.substr(line.find('-') + 1), nullptr, 16)});
  }
  return ranges;
}

bool IsView(const Tensor& tensor) {
  const auto address = reinterpret_cast<uintptr_t>(tensor.data());
  return std::ranges::any_of(SharedRanges(), [&](const SharedRange& range) {
    return range.start <= address && address < range.end;
  });
}

Tensor Halves(int64_t rows, int64_t columns, uint64_t seed) {
  return Ok(reference::RandomTensor(DType::kFloat16, {rows, columns}, seed));
}

// On a GPU, if there is one.
class SegmentsTest : public ::testing::Test {
 protected:
  static constexpr int64_t kRows = 2048;
  static constexpr int64_t kColumns = 256;

  void Start(std::vector<std::string> flags = {}) {
    local = Ok(Client::StartLocal({.flags = std::move(flags)}));
    remote = Ok(Client::Connect(local->address()));
    weight = Ok(remote->QuantizeAndPut({Halves(kRows, kColumns, 1)}, w4a16)).weight;
  }

  Tensor Product(const Client& client, const Tensor& x) const {
    return Ok(client.Gemm(x, weight)).tensor;
  }

  // The daemon is whoever listens at the local socket.
  void SignalDaemon(int signal) const {
    const UniqueFd socket = Ok(wire::ConnectToLocalSocket(local->local_socket()));
    ucred peer{};
    socklen_t size = sizeof(peer);
    ASSERT_EQ(getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), 0);
    ASSERT_EQ(kill(peer.pid, signal), 0);
  }

  const QuantizeOptions w4a16 = {.scheme = {.name = "w4a16"}};
  std::optional<Client> local;
  std::optional<Client> remote;
  Weight weight;
};

TEST_F(SegmentsTest, EveryCallGivesTheBitsOfARemoteOneAsAView) {
  Start();
  const Tensor source = Halves(4096 + 512, 4096, 2);
  const Quantized expected = Ok(remote->Quantize({source}, w4a16)).matrices.at(0);
  const Quantized matrix = Ok(local->Quantize({source}, w4a16)).matrices.at(0);
  const Tensor restored = Ok(local->Dequantize(matrix)).tensor;
  const TensorMap packed = Ok(local->Pack(matrix, "gptq")).tensors;
  const Quantized unpacked = Ok(local->Unpack(packed, "gptq")).matrix;
  const Quantized fetched = Ok(local->Fetch(Ok(local->Put({matrix})).weight)).matrix;
  for (const Quantized& each : {matrix, unpacked, fetched}) {
    EXPECT_TRUE(SameMatrix(each, expected));
    EXPECT_TRUE(IsView(each.codes));
  }
  EXPECT_TRUE(SameTensor(restored, Ok(remote->Dequantize(expected)).tensor));
  EXPECT_TRUE(IsView(restored) && IsView(packed.at("qweight")));
  EXPECT_FALSE(IsView(expected.codes));

  const Tensor x = Halves(100, kColumns, 3);
  const TopKReply best = Ok(local->TopK(x, weight, 1000));
  EXPECT_TRUE(SameTensor(best.indices, Ok(remote->TopK(x, weight, 1000)).indices));
}

TEST_F(SegmentsTest, SteadyCallsReuseTheirSegments) {
  Start();
  size_t mapped = 0;
  for (int round = 0; round < 8; ++round) {
    for (const int64_t rows : {1, 4, 40, 700}) {
      const Tensor x = Halves(rows, kColumns, round);
      EXPECT_TRUE(SameTensor(Product(*local, x), Product(*remote, x)));
    }
    if (round == 1) mapped = SharedRanges().size();
  }
  EXPECT_EQ(SharedRanges().size(), mapped);
}

TEST_F(SegmentsTest, AnAllocatedInputIsUsedWhereItIs) {
  Start();
  const Tensor values = Halves(1024, kColumns, 4);
  Tensor x = Ok(local->Allocate(values.dtype(), values.shape()));
  ASSERT_TRUE(IsView(x));
  std::ranges::copy(values.bytes(), x.mutable_data<std::byte>());
  const size_t before = SharedRanges().size();
  const Weight narrow = Ok(remote->QuantizeAndPut({Halves(8, kColumns, 5)}, w4a16)).weight;
  EXPECT_TRUE(SameTensor(Ok(local->Gemm(x.Rows(512, 256), narrow)).tensor,
                         Ok(remote->Gemm(values.Rows(512, 256), narrow)).tensor));
  EXPECT_LE(SharedRanges().size(), before + 1);  // The ring.
  EXPECT_FALSE(IsView(Ok(remote->Allocate(values.dtype(), values.shape()))));
}

TEST_F(SegmentsTest, OutTakesTheResultWhereverItLiesAndHoweverThatTravels) {
  Start();
  for (const int64_t rows : {1, 100, 1500}) {
    const Tensor x = Halves(rows, kColumns, 12);
    const Tensor expected = Product(*remote, x);
    for (const Client& client : {*local, *remote}) {
      const Tensor allocated = Ok(local->Allocate(DType::kFloat16, {rows + 100, kRows}));
      for (const Tensor& out : {allocated.Rows(50, rows), Halves(rows, kRows, 13)}) {
        EXPECT_EQ(Ok(client.Gemm(x, weight, {.out = out})).tensor.data(), out.data());
        EXPECT_TRUE(SameTensor(out, expected));
      }
    }
  }
  const Tensor out = Ok(local->Allocate(DType::kFloat32, {kRows, kColumns}));
  EXPECT_EQ(Ok(local->Dequantize(weight, DType::kFloat32, out)).tensor.data(), out.data());
  EXPECT_TRUE(SameTensor(out, Ok(remote->Dequantize(weight, DType::kFloat32)).tensor));
}

TEST_F(SegmentsTest, AnAllocatedOutNeedsNoOtherSegment) {
  Start();
  const Tensor x = Halves(20, kColumns, 14);  // It travels inline.
  const Tensor out = Ok(local->Allocate(DType::kFloat32, {100, kRows})).Rows(0, 20);
  const size_t before = SharedRanges().size();
  Ok(local->Chain(x, {{.weights = {weight}}}, {.out_dtype = DType::kFloat32, .out = out}));
  EXPECT_EQ(SharedRanges().size(), before + 1);  // The ring.
}

TEST_F(SegmentsTest, OutMayBeTheInput) {
  Start();
  const Weight square = Ok(remote->QuantizeAndPut({Halves(kColumns, kColumns, 15)}, w4a16)).weight;
  const Tensor values = Halves(8000, kColumns, 16);
  for (const Client& client : {*local, *remote}) {
    Tensor x = Ok(client.Allocate(values.dtype(), values.shape()));
    std::ranges::copy(values.bytes(), x.mutable_data<std::byte>());
    Ok(client.Gemm(x, square, {.out = x}));
    EXPECT_TRUE(SameTensor(x, Ok(remote->Gemm(values, square)).tensor));
  }
}

TEST_F(SegmentsTest, AnOutOfAnotherFormIsRefused) {
  Start();
  const Tensor x = Halves(100, kColumns, 17);
  for (const Shape& shape : {Shape{kRows, 100}, Shape{101, kRows}}) {
    const GemmOptions options{.out = Ok(local->Allocate(DType::kFloat16, shape))};
    EXPECT_TRUE(testing::Refused(local->Gemm(x, weight, options).status(),
                                 {"out is float16", "use float16 [100, 2048]"}));
    EXPECT_TRUE(testing::Refused(local->TopK(x, weight, 3, options).status(), {"out", "TopK"}));
  }
}

TEST_F(SegmentsTest, AnOutThatTheDaemonMayStillWriteIsNotUsedAgain) {
  Start({"--devices", "cpu"});
  const Client hasty =
      Ok(Client::Connect(local->address(), {.timeout = std::chrono::milliseconds(500),
                                            .local_socket = local->local_socket()}));
  const Tensor x = Halves(100, kColumns, 18);
  std::optional<Tensor> out = Ok(hasty.Allocate(DType::kFloat16, {100, kRows}));
  ASSERT_TRUE(IsView(*out));
  const Tensor address = Ok(Tensor::Wrap(out->dtype(), out->shape(), out->bytes(), nullptr));
  SignalDaemon(SIGSTOP);
  EXPECT_TRUE(absl::IsDeadlineExceeded(hasty.Gemm(x, weight, {.out = out}).status()));
  SignalDaemon(SIGCONT);
  out.reset();
  EXPECT_FALSE(IsView(address));
}

TEST_F(SegmentsTest, AResultOutlivesTheLeaseTheClientAndTheDaemon) {
  Start({"--buffer-lease", "0.3"});
  const Tensor x = Halves(100, kColumns, 6);
  const Tensor expected = Product(*remote, x);
  Tensor y;
  {
    const Client client = Ok(
        Client::Connect(local->address(), {.retries = 0, .local_socket = local->local_socket()}));
    y = Product(client, x);
    std::this_thread::sleep_for(std::chrono::milliseconds(400));
    EXPECT_TRUE(IsView(Product(client, Halves(100, kColumns, 7))));
  }
  remote.reset();
  local.reset();
  EXPECT_TRUE(IsView(y) && SameTensor(y, expected));
}

TEST_F(SegmentsTest, AResultThatAForkedChildHasIsNotOverwritten) {
  Start();
  const Tensor x = Halves(100, kColumns, 8);
  const Tensor expected = Product(*remote, x);
  Tensor y = Product(*local, x);
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const pid_t child = fork();
  if (char go = 0; child == 0) {
    _exit(read(ends[0], &go, 1) == 1 && std::ranges::equal(y.bytes(), expected.bytes()) ? 0 : 1);
  }
  y = {};
  for (int i = 0; i < 3; ++i) Product(*local, Halves(100, kColumns, 9));
  ASSERT_EQ(write(ends[1], "!", 1), 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  for (const int end : ends) close(end);
}

TEST_F(SegmentsTest, HeldResultsGiveWayToBuffers) {
  Start({"--max-buffer-bytes", "16MiB"});
  const Tensor x = Halves(1000, kColumns, 10);
  const Tensor large = Halves(3000, kColumns, 11);
  const Tensor expected = Product(*remote, x);
  const Tensor expected_large = Product(*remote, large);
  std::vector<Tensor> ys(4);
  for (Tensor& y : ys) y = Product(*local, x);
  EXPECT_TRUE(IsView(ys.front()));
  EXPECT_TRUE(SameTensor(Product(*local, large), expected_large));
  for (const Tensor& y : ys) EXPECT_TRUE(SameTensor(y, expected));
}

TEST_F(SegmentsTest, CallsThatAreBatchedGetTheirOwnRows) {
  Start();
  std::list<std::jthread> callers;
  for (int caller = 0; caller < 8; ++caller) {
    callers.emplace_back([this, x = Halves(4 + caller, kColumns, caller)] {
      const Tensor expected = Product(*remote, x);
      for (int i = 0; i < 20; ++i) EXPECT_TRUE(SameTensor(Product(*local, x), expected));
    });
  }
}

}  // namespace
}  // namespace quantd::client
