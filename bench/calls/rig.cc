#include "bench/calls/rig.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "absl/strings/str_format.h"
#include "formats/status.h"
#include "kernels/cuda/plan/kernel_table.h"
#include "kernels/reference/gemm.h"
#include "kernels/reference/random.h"

namespace quantd::bench {
namespace {

constexpr int kRounds = 5;

absl::StatusOr<Server> Start(std::string_view program, std::vector<std::string> arguments) {
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  arguments.insert(arguments.begin(), folder / program);
  Server server;
  ABSL_ASSIGN_OR_RETURN(server.process, Child::Start(std::move(arguments)));
  ABSL_ASSIGN_OR_RETURN(server.address, server.process->ReadAddress());
  return server;
}

}  // namespace

absl::StatusOr<Server> StartDaemon(const Rig& rig, const std::vector<std::string>& flags) {
  std::vector<std::string> arguments = {"--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0",
                                        "--exit-with-stdin", "--log-level=error",
                                        "--devices=" + rig.devices};
  arguments.insert(arguments.end(), flags.begin(), flags.end());
  return Start("quantd", std::move(arguments));
}

absl::StatusOr<Server> StartEcho(int threads, int64_t n) {
  return Start("quantd_call_bench", {"--echo", absl::StrCat(threads), absl::StrCat(n)});
}

absl::StatusOr<Problem> MakeProblem(const Rig& rig, Quantized matrix, int64_t m) {
  Problem problem{.matrix = std::move(matrix)};
  Trace trace;
  ABSL_ASSIGN_OR_RETURN(const Tensor x,
                        reference::RandomTensor(DType::kFloat16, {m, problem.matrix.k}, 2));
  ABSL_ASSIGN_OR_RETURN(problem.resident, rig.device.Load(problem.matrix, std::nullopt, trace));
  ABSL_ASSIGN_OR_RETURN(problem.call, MakeGemmCall(problem.matrix, x, {}));
  ABSL_ASSIGN_OR_RETURN(problem.y, rig.device.Gemm(*problem.resident, problem.call, trace));
  ABSL_RETURN_IF_ERROR(
      reference::CheckGemm(problem.matrix, problem.call, problem.y,
                           {.most_elements = 1024, .fp8_sum_inputs = Fp8SumInputs(trace.kernel)}));
  return problem;
}

absl::StatusOr<Problem> MakeProblem(const Rig& rig, int64_t n, int64_t k, int64_t m) {
  ABSL_ASSIGN_OR_RETURN(Quantized matrix,
                        reference::RandomMatrix({.scheme = {.group_size = 128}}, n, k, 1));
  return MakeProblem(rig, std::move(matrix), m);
}

absl::Status CheckSame(const Tensor& actual, const Tensor& expected) {
  const auto text = [](const Tensor& t) {
    return std::string_view(t.data<char>(), t.size_bytes());
  };
  if (text(actual) == text(expected)) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("a result of ", actual.Describe(), " is wrong"));
}

Contender Bare(std::function<absl::Status()> call) {
  return [call = std::move(call)](int /*caller*/) -> absl::StatusOr<client::RunInfo> {
    ABSL_RETURN_IF_ERROR(call());
    return client::RunInfo();
  };
}

Contender InProcess(const Rig& rig, const Problem& problem) {
  return Bare([&rig, &problem]() -> absl::Status {
    Trace trace;
    ABSL_ASSIGN_OR_RETURN(const Tensor y, rig.device.Gemm(*problem.resident, problem.call, trace));
    return CheckSame(y, problem.y);
  });
}

Contender Remote(const client::Client& client, const client::Weight& weight,
                 const Problem& problem) {
  return [client, matrix = client::Matrix(client::WeightRef(weight)),
          &problem](int /*caller*/) -> absl::StatusOr<client::RunInfo> {
    ABSL_ASSIGN_OR_RETURN(client::TensorReply y, client.Gemm(problem.call.x, matrix));
    ABSL_RETURN_IF_ERROR(CheckSame(y.tensor, problem.y));
    return std::move(y.run);
  };
}

absl::StatusOr<std::vector<load::Report>> Race(const Rig& rig,
                                               std::span<const Contender> contenders, int callers,
                                               std::span<Costs> costs) {
  std::vector<load::Report> reports(contenders.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < contenders.size(); ++i) {
      const auto run = [&] {
        load::Run({.callers = callers, .seconds = rig.seconds / kRounds}, contenders[i],
                  reports[i]);
      };
      costs.empty() ? run() : costs[i].Add(run);
      ABSL_RETURN_IF_ERROR(reports[i].first_failure);
    }
  }
  return reports;
}

void Costs::Add(absl::FunctionRef<void()> run) {
  const Usage server_before = Usage::Of(server_pid);
  const Usage client_before = Usage::Of(getpid());
  run();
  client.AddDifference(client_before, Usage::Of(getpid()));
  server.AddDifference(server_before, Usage::Of(server_pid));
}

void Costs::Explain(std::string_view name, const load::Report& report) const {
  const int64_t calls = report.latency.count();
  std::cerr << absl::StrFormat("  %s, a call in the server: %s\n    in the client: %s\n", name,
                               server.Text(calls), client.Text(calls));
}

void PrintRow(std::string_view measure, std::string_view result, std::string_view bar, bool met) {
  std::cout << absl::StrFormat("| %s | %s | %s | %s |\n", measure, result, bar, met ? "yes" : "NO")
            << std::flush;
}

void PrintRatio(std::string_view measure, double seconds, std::string_view baseline,
                double baseline_seconds, double bar) {
  const double ratio = seconds / baseline_seconds;
  PrintRow(measure,
           absl::StrFormat("%.1f µs: %.2f× %s (%.1f µs)", seconds * 1e6, ratio, baseline,
                           baseline_seconds * 1e6),
           absl::StrCat("≤ ", bar, "×"), ratio <= bar);
}

}  // namespace quantd::bench
