#include "bench/calls/measures.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "bench/calls/echo.h"
#include "formats/parallel.h"
#include "formats/status.h"
#include "kernels/reference/random.h"

namespace quantd::bench {

// The texts of stock_client.py and upload_client.py.
extern const char* const kStockClient;
extern const char* const kUploadClient;

namespace {

using client::Client;

constexpr int kCallers = 64;
constexpr int kLayers = 8;
constexpr int kTopK = 10;

double Median(const load::Report& report) { return report.latency.Quantile(0.5); }

// Half of the cores are left to the callers.
int EchoThreads() { return std::max(HostThreadCount() / 2, 1); }

// Says on stderr where a contender's time went, which the table leaves out.
void Explain(std::string_view name, const load::Report& report) {
  const double scale = 1e6 / static_cast<double>(report.latency.count());
  const load::Split& sum = report.split_sum;
  std::cerr << absl::StrFormat(
      "  %s, mean µs: client %.1f, wire %.1f, queue %.1f, kernel %.1f, other %.1f; batch %.1f\n",
      name, sum.client * scale, sum.wire * scale, sum.queue * scale, sum.kernel * scale,
      sum.other * scale, static_cast<double>(report.batch_calls_sum) * scale / 1e6);
}

// The two times in seconds that a script prints.
absl::StatusOr<std::vector<double>> TimeFromPython(const char* script,
                                                   const std::vector<std::string>& arguments) {
  // This process has switched gRPC's defaults off, and a child would inherit that.
  std::vector<std::string> command = {"env", "-u", "GRPC_EXPERIMENTS", "python3", "-c", script};
  command.insert(command.end(), arguments.begin(), arguments.end());
  ABSL_ASSIGN_OR_RETURN(const auto python, Child::Start(command));
  std::vector<double> medians(2);
  for (double& median : medians) {
    if (!absl::SimpleAtod(python->ReadLine().value_or(""), &median)) {
      return absl::UnavailableError("python3 failed; it needs the quantd package on PYTHONPATH");
    }
  }
  return medians;
}

// The median of the kernel times that `launch` reports.
absl::StatusOr<double> KernelSeconds(int count,
                                     absl::FunctionRef<absl::Status(int, Trace&)> launch) {
  load::Histogram times;
  for (int i = 0; i < count; ++i) {
    Trace trace;
    ABSL_RETURN_IF_ERROR(launch(i, trace));
    times.Add(trace.kernel_seconds);
  }
  return times.Quantile(0.5);
}

// The indices of the best of each row of `y`, by a plain scan.
absl::StatusOr<Tensor> BestOf(const Tensor& y) {
  ABSL_ASSIGN_OR_RETURN(Tensor best, Tensor::Zeros(DType::kInt64, {y.dim(0), kTopK}));
  ParallelFor(y.dim(0), y.dim(1), [&](int64_t begin, int64_t end) {
    std::vector<int32_t> order(y.dim(1));
    for (int64_t row = begin; row < end; ++row) {
      std::iota(order.begin(), order.end(), 0);
      const auto rank = [&](int32_t i) { return std::pair(-y.FloatAt(row * y.dim(1) + i), i); };
      std::ranges::partial_sort(order, order.begin() + kTopK, {}, rank);
      std::copy_n(order.begin(), kTopK, best.mutable_data<int64_t>() + row * kTopK);
    }
  });
  return best;
}

}  // namespace

absl::Status MeasureLatency(const Rig& rig) {
  const int64_t side = 4096 / rig.shrink;
  const std::string socket =
      std::filesystem::temp_directory_path() / absl::StrCat("quantd-bench-", getpid());
  ABSL_ASSIGN_OR_RETURN(const Server daemon, StartDaemon(rig, {"--local-socket", socket}));
  ABSL_ASSIGN_OR_RETURN(const Server echo, StartEcho(1, side));
  ABSL_ASSIGN_OR_RETURN(const Problem problem, MakeProblem(rig, side, side));
  ABSL_ASSIGN_OR_RETURN(const Client stream, Client::Connect(daemon.address));
  ABSL_ASSIGN_OR_RETURN(const Client unary, Client::Connect(daemon.address, {.stream = false}));
  ABSL_ASSIGN_OR_RETURN(const Client local,
                        Client::Connect(daemon.address, {.local_socket = socket}));
  ABSL_ASSIGN_OR_RETURN(const client::PutReply put, stream.Put({problem.matrix}));

  enum { kDirect, kLocal, kStreamEcho, kStream, kUnaryEcho, kUnary };
  const Contender contenders[] = {InProcess(rig, problem),
                                  Remote(local, put.weight, problem),
                                  Bare(StreamEcho(echo.address, problem.call.x)),
                                  Remote(stream, put.weight, problem),
                                  Bare(UnaryEcho(echo.address, problem.call.x)),
                                  Remote(unary, put.weight, problem)};
  ABSL_ASSIGN_OR_RETURN(const auto times, Race(rig, contenders));
  const double direct = Median(times[kDirect]);
  constexpr std::string_view kFloor = "echo + in process";
  PrintRatio("Local path, median", Median(times[kLocal]), "in process", direct, 1.5);
  PrintRatio("Stream, median", Median(times[kStream]), kFloor, Median(times[kStreamEcho]) + direct,
             1.15);
  PrintRatio("Stream, p99", times[kStream].latency.Quantile(0.99), "its median",
             Median(times[kStream]), 3);
  PrintRatio("Unary, median", Median(times[kUnary]), kFloor, Median(times[kUnaryEcho]) + direct,
             1.15);
  ABSL_ASSIGN_OR_RETURN(const auto python,
                        TimeFromPython(kStockClient, {put.weight.id, absl::StrCat(side),
                                                      daemon.address, echo.address}));
  PrintRatio("Unary from stock Python, median", python[0], kFloor, python[1] + direct, 1.15);
  Explain("local path", times[kLocal]);
  Explain("stream", times[kStream]);
  Explain("unary", times[kUnary]);
  return absl::OkStatus();
}

absl::Status MeasureBatching(const Rig& rig) {
  ABSL_ASSIGN_OR_RETURN(const Problem problem,
                        MakeProblem(rig, 28672 / rig.shrink, 8192 / rig.shrink));
  std::vector<Server> daemons(2);
  ABSL_ASSIGN_OR_RETURN(daemons[0], StartDaemon(rig));
  ABSL_ASSIGN_OR_RETURN(daemons[1], StartDaemon(rig, {"--max-batch-rows=0"}));
  ABSL_ASSIGN_OR_RETURN(const Server echo, StartEcho(EchoThreads(), problem.matrix.n));

  // The callers are spread over as many clients as echo has threads, for both.
  std::vector<Contender> contenders;
  const auto add = [&](const std::vector<Contender>& each) {
    contenders.emplace_back([each](int caller) { return each[caller % each.size()](caller); });
  };
  for (const Server& daemon : daemons) {
    ABSL_ASSIGN_OR_RETURN(const Client owner, Client::Connect(daemon.address));
    ABSL_ASSIGN_OR_RETURN(const client::PutReply put, owner.Put({problem.matrix}));
    std::vector<Contender> clients(EchoThreads());
    for (Contender& contender : clients) {
      ABSL_ASSIGN_OR_RETURN(const Client client, Client::Connect(daemon.address));
      contender = Remote(client, put.weight, problem);
    }
    add(clients);
  }
  std::vector<Contender> streams(kCallers);
  for (int i = 0; i < kCallers; ++i) {
    streams[i] = Bare(StreamEcho(echo.address, problem.call.x, i % EchoThreads()));
  }
  add(streams);

  std::array costs = {Costs(daemons[0]), Costs(daemons[1]), Costs(echo)};
  ABSL_ASSIGN_OR_RETURN(const auto reports, Race(rig, contenders, kCallers, costs));
  const double on = reports[0].calls_per_second();
  const double off = reports[1].calls_per_second();
  const double bare = reports[2].calls_per_second();
  PrintRow(absl::StrCat(kCallers, " callers on ", problem.matrix.n, "×", problem.matrix.k),
           absl::StrFormat("%.0f calls/s: %.2f× without batching (%.0f), %.0f%% of echo (%.0f)", on,
                           on / off, off, 100 * on / bare, bare),
           "≥ 70% of echo", on >= 0.7 * bare);
  Explain("with batching", reports[0]);
  Explain("without", reports[1]);
  costs[0].Explain("with batching", reports[0]);
  costs[2].Explain("echo", reports[2]);
  return absl::OkStatus();
}

absl::Status MeasureChain(const Rig& rig) {
  const int64_t side = 4096 / rig.shrink;
  ABSL_ASSIGN_OR_RETURN(const Server daemon, StartDaemon(rig));
  ABSL_ASSIGN_OR_RETURN(const Client client, Client::Connect(daemon.address));
  std::vector<Problem> problems(kLayers);
  std::vector<client::Weight> weights;
  std::vector<client::Layer> layers;
  Tensor expected;
  for (int i = 0; i < kLayers; ++i) {
    // This deviation keeps the activations' size from layer to layer.
    ABSL_ASSIGN_OR_RETURN(const Tensor source,
                          reference::RandomTensor(DType::kFloat16, {side, side}, 10 + i,
                                                  std::sqrt(2.0F / static_cast<float>(side))));
    ABSL_ASSIGN_OR_RETURN(const auto quantized, client.Quantize({source}, {.scheme = {"w4a16"}}));
    ABSL_ASSIGN_OR_RETURN(problems[i], MakeProblem(rig, quantized.matrices[0]));
    ABSL_ASSIGN_OR_RETURN(const client::PutReply put, client.Put(quantized.matrices));
    weights.push_back(put.weight);
    layers.push_back({.weights = {put.weight}, .activation = client::Activation::kRelu});

    ABSL_ASSIGN_OR_RETURN(const auto y,
                          client.Gemm(i == 0 ? problems[0].call.x : expected, put.weight));
    ABSL_ASSIGN_OR_RETURN(expected, y.tensor.Clone());
    for (uint16_t& bits : std::span(expected.mutable_data<uint16_t>(), side)) {
      if (bits >= 0x8000) bits = 0;  // ReLU
    }
  }

  const Contender contenders[] = {Remote(client, weights[0], problems[0]),
                                  [&](int /*caller*/) -> absl::StatusOr<client::RunInfo> {
                                    ABSL_ASSIGN_OR_RETURN(client::TensorReply y,
                                                          client.Chain(problems[0].call.x, layers));
                                    ABSL_RETURN_IF_ERROR(CheckSame(y.tensor, expected));
                                    return std::move(y.run);
                                  }};
  ABSL_ASSIGN_OR_RETURN(const auto times, Race(rig, contenders));
  // In turns, as in the chain, where a weight has left the cache when it is needed again.
  const auto multiply = [&](int i, Trace& trace) {
    const Problem& problem = problems[i % kLayers];
    return rig.device.Gemm(*problem.resident, problem.call, trace).status();
  };
  ABSL_ASSIGN_OR_RETURN(const double kernel, KernelSeconds(50 * kLayers, multiply));
  PrintRatio(absl::StrCat("A chain of ", kLayers, " layers with ReLU"), Median(times[1]),
             absl::StrFormat("one call + 1.2 × %d kernels of %.1f µs", kLayers - 1, kernel * 1e6),
             Median(times[0]) + 1.2 * (kLayers - 1) * kernel, 1);
  Explain("chain", times[1]);
  return absl::OkStatus();
}

absl::Status MeasureTopK(const Rig& rig) {
  constexpr int kRepeats = 5;
  ABSL_ASSIGN_OR_RETURN(const Problem problem,
                        MakeProblem(rig, 10'000'000 / (rig.shrink * rig.shrink), 1024, 16));
  GemmCall wide = problem.call;
  wide.out_dtype = DType::kFloat32;
  Trace unused;
  ABSL_ASSIGN_OR_RETURN(const Tensor sums, rig.device.Gemm(*problem.resident, wide, unused));
  ABSL_ASSIGN_OR_RETURN(const Tensor best, BestOf(sums));
  const ResidentWeight* const weights[] = {problem.resident.get()};
  const LayerOptions layers[] = {{.matrices = {&problem.matrix}}};
  for (const int64_t m : {1, 16}) {
    const Tensor x = problem.call.x.Rows(0, m);
    ABSL_ASSIGN_OR_RETURN(const GemmCall plain, MakeGemmCall(problem.matrix, x, {}));
    ABSL_ASSIGN_OR_RETURN(const ChainCall ranked, MakeChainCall(layers, x, kTopK));
    const auto multiply = [&](int /*i*/, Trace& trace) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const Tensor y, rig.device.Gemm(*problem.resident, plain, trace));
      return CheckSame(y, problem.y.Rows(0, m));
    };
    const auto search = [&](int /*i*/, Trace& trace) -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(const ChainResult found,
                            rig.device.Chain(weights, ranked, absl::OkStatus, trace));
      return CheckSame(*found.indices, best.Rows(0, m));
    };
    ABSL_ASSIGN_OR_RETURN(const double without, KernelSeconds(kRepeats, multiply));
    ABSL_ASSIGN_OR_RETURN(const double with, KernelSeconds(kRepeats, search));
    PrintRatio(absl::StrCat("Top-10 over ", problem.matrix.n, "×1024, M = ", m, ", kernels"), with,
               "without top-k", without, 1.2);
  }
  return absl::OkStatus();
}

absl::Status MeasureUpload(const Rig& rig) {
  const Shape shape = {14336 / rig.shrink, 4096 / rig.shrink};
  const client::QuantizeOptions options = {.scheme = {"w4a16"}};
  ABSL_ASSIGN_OR_RETURN(const Server daemon, StartDaemon(rig));
  ABSL_ASSIGN_OR_RETURN(const Server echo, StartEcho(EchoThreads(), 1));
  ABSL_ASSIGN_OR_RETURN(const Client client, Client::Connect(daemon.address));
  ABSL_ASSIGN_OR_RETURN(const Tensor source, reference::RandomTensor(DType::kFloat16, shape, 1));
  ABSL_ASSIGN_OR_RETURN(const QuantizeCall plan,
                        MakeQuantizeCall({source}, {.scheme = options.scheme}));
  Trace trace;
  ABSL_ASSIGN_OR_RETURN(const auto expected, rig.device.Quantize(plan, trace));

  // The result is compared once the clock has stopped.
  std::vector<Quantized> results;
  const Contender contenders[] = {
      Bare(UploadEcho(echo.address, source, client::ClientOptions().connections)),
      [&](int /*caller*/) -> absl::StatusOr<client::RunInfo> {
        ABSL_ASSIGN_OR_RETURN(client::QuantizeReply reply, client.Quantize({source}, options));
        results.push_back(reply.matrices[0]);
        return std::move(reply.run);
      }};
  std::array costs = {Costs(echo), Costs(daemon)};
  ABSL_ASSIGN_OR_RETURN(const auto times, Race(rig, contenders, /*callers=*/1, costs));
  for (const Quantized& result : results) {
    ABSL_RETURN_IF_ERROR(CheckSame(result.codes, expected[0].matrix.codes));
    ABSL_RETURN_IF_ERROR(CheckSame(*result.scales, *expected[0].matrix.scales));
  }
  const auto print = [&](std::string_view language, double bare_seconds, double whole_seconds) {
    const double bare = static_cast<double>(source.size_bytes()) / bare_seconds / 1e9;
    const double whole = static_cast<double>(source.size_bytes()) / whole_seconds / 1e9;
    PrintRow(absl::StrCat("Quantize of ", shape[0], "×", shape[1], " over TCP, from ", language),
             absl::StrFormat("%.2f GB/s: %.0f%% of a bare upload (%.2f GB/s)", whole,
                             100 * whole / bare, bare),
             "≥ 70%", whole >= 0.7 * bare);
  };
  print("C++", Median(times[0]), Median(times[1]));
  Explain("quantize", times[1]);
  costs[1].Explain("quantize", times[1]);
  costs[0].Explain("bare upload", times[0]);
  ABSL_ASSIGN_OR_RETURN(
      const auto python,
      TimeFromPython(kUploadClient, {absl::StrCat(shape[0]), absl::StrCat(shape[1]), echo.address,
                                     daemon.address}));
  print("Python", python[0], python[1]);
  return absl::OkStatus();
}

}  // namespace quantd::bench
