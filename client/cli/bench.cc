// bench: a sweep of loads on one weight.

#include <algorithm>
#include <atomic>
#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/table.h"
#include "client/load/load.h"
#include "formats/status.h"

namespace quantd::cli {
namespace {

constexpr int kCallersForRates = 64;
constexpr std::pair<const char*, double> kQuantiles[] = {
    {"p50", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {"p99.9", 0.999}};
constexpr std::pair<const char*, double load::Split::*> kParts[] = {
    {"late", &load::Split::late},     {"client", &load::Split::client},
    {"wire", &load::Split::wire},     {"queue", &load::Split::queue},
    {"kernel", &load::Split::kernel}, {"other", &load::Split::other}};

std::atomic<bool> interrupted = false;

// The first signal ends the sweep, so that the weight is deleted. A second ends the process.
void CatchInterrupts() {
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int caught) {
      interrupted = true;
      std::signal(caught, SIG_DFL);
    });
  }
}

// The largest magnitude is always 1, so chunks agree on a tensor scale.
absl::StatusOr<Tensor> RandomRows(int64_t rows, int64_t columns, uint32_t seed) {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(DType::kFloat16, {rows, columns}));
  std::minstd_rand random(seed + 1);
  std::uniform_real_distribution<float> values(-1, 1);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    StoreFloat(DType::kFloat16, tensor.mutable_data(), i, i == 0 ? 1 : values(random));
  }
  return tensor;
}

absl::StatusOr<client::Weight> PutRandom(const client::Client& client,
                                         const BenchArguments& arguments) {
  const auto [n, k] = arguments.shape;
  // About 128 MiB of source at a time, in whole blocks.
  const int64_t rows = RoundUp(CeilDiv(int64_t{64} << 20, k), 128);
  const auto chunk = [&, n = n, k = k](int64_t index) -> absl::StatusOr<Tensor> {
    if (interrupted) return absl::CancelledError("interrupted");
    return RandomRows(std::min(rows, n - index * rows), k, index + 1);
  };
  ABSL_ASSIGN_OR_RETURN(const client::PutReply put,
                        client.PutRows(CeilDiv(n, rows), chunk, arguments.options));
  return put.weight;
}

absl::StatusOr<std::vector<load::Load>> PlanSweep(const BenchArguments& arguments) {
  std::vector<int> callers = arguments.concurrency;
  std::vector<load::Load> sweep;
  if (arguments.rates.empty()) {
    if (callers.empty()) callers = {1, 4, 16, 64};
    for (const int count : callers) sweep.push_back({count, 0, arguments.seconds, &interrupted});
  } else if (callers.size() > 1) {
    return InvalidArgument("--concurrency has ", callers.size(),
                           " values; with --rate give one, the most calls in flight");
  }
  for (const double rate : arguments.rates) {
    sweep.push_back(
        {callers.empty() ? kCallersForRates : callers[0], rate, arguments.seconds, &interrupted});
  }
  return sweep;
}

double Mean(const load::Report& report, double sum) {
  return sum / static_cast<double>(std::max<int64_t>(report.latency.count(), 1));
}

int64_t FailureCount(const load::Report& report) {
  int64_t count = 0;
  for (const auto& [code, calls] : report.failures) count += calls;
  return count;
}

nlohmann::ordered_json ToJson(const load::Load& load, const load::Report& report) {
  nlohmann::ordered_json step = {{"concurrency", load.callers},
                                 {"rate", load.rate},
                                 {"seconds", report.seconds},
                                 {"calls", report.latency.count()},
                                 {"calls_per_second", report.calls_per_second()},
                                 {"unsent", report.unsent},
                                 {"failures", nlohmann::ordered_json::object()},
                                 {"mean_batch_calls", Mean(report, report.batch_calls_sum)}};
  for (const auto& [code, count] : report.failures) {
    step["failures"][absl::StatusCodeToString(code)] = count;
  }
  for (const auto& [name, share] : kQuantiles) {
    step["latency_seconds"][name] = report.latency.Quantile(share);
  }
  for (const auto& [name, part] : kParts) {
    step["mean_seconds"][name] = Mean(report, report.split_sum.*part);
  }
  return step;
}

// Rows are printed as they are measured, so the columns have a fixed width.
void PrintRow(const std::vector<std::string>& cells) {
  for (const std::string& cell : cells) std::cout << absl::StrFormat(" %7s", cell);
  std::cout << '\n' << std::flush;
}

void PrintTitles(bool has_rate) {
  std::vector<std::string> cells = {has_rate ? "RATE" : "CALLERS", "CALLS/S"};
  for (const auto& [name, share] : kQuantiles) cells.push_back(absl::AsciiStrToUpper(name));
  for (const auto& [name, part] : std::span(kParts).subspan(has_rate ? 0 : 1)) {
    cells.push_back(absl::AsciiStrToUpper(name));
  }
  cells.insert(cells.end(), {"BATCH", "FAILED"});
  if (has_rate) cells.emplace_back("UNSENT");
  std::cout
      << "Times are in microseconds: percentiles of the latency, then the means of its parts.\n\n";
  PrintRow(cells);
}

void PrintStep(const load::Load& load, const load::Report& report) {
  const bool has_rate = load.rate > 0;
  const auto time = [&](double seconds) -> std::string {
    if (report.latency.count() == 0) return "-";
    return absl::StrFormat("%.*f", seconds < 1e-4 ? 1 : 0, seconds * 1e6);
  };
  std::vector<std::string> cells = {absl::StrCat(has_rate ? load.rate : load.callers),
                                    absl::StrFormat("%.0f", report.calls_per_second())};
  for (const auto& [name, share] : kQuantiles)
    cells.push_back(time(report.latency.Quantile(share)));
  for (const auto& [name, part] : std::span(kParts).subspan(has_rate ? 0 : 1)) {
    cells.push_back(time(Mean(report, report.split_sum.*part)));
  }
  cells.push_back(absl::StrFormat("%.1f", Mean(report, report.batch_calls_sum)));
  cells.push_back(absl::StrCat(FailureCount(report)));
  if (has_rate) cells.push_back(absl::StrCat(report.unsent));
  PrintRow(cells);
}

}  // namespace

absl::Status Bench(const client::Client& client, const BenchArguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<load::Load> sweep, PlanSweep(arguments));
  CatchInterrupts();
  const bool is_temporary = arguments.weight.empty();
  ABSL_ASSIGN_OR_RETURN(const client::Weight weight, is_temporary
                                                         ? PutRandom(client, arguments)
                                                         : FindWeight(client, arguments.weight));
  const absl::Cleanup remove = [&] {
    if (is_temporary) client.Delete(weight).IgnoreError();
  };
  ABSL_ASSIGN_OR_RETURN(const Tensor x, RandomRows(arguments.rows, weight.k, 0));
  const client::Matrix matrix = client::WeightRef(weight);
  const auto call = [&](int /*caller*/) -> absl::StatusOr<client::RunInfo> {
    if (arguments.top_k > 0) {
      ABSL_ASSIGN_OR_RETURN(client::TopKReply reply, client.TopK(x, matrix, arguments.top_k));
      return std::move(reply.run);
    }
    ABSL_ASSIGN_OR_RETURN(client::TensorReply reply, client.Gemm(x, matrix));
    return std::move(reply.run);
  };

  ABSL_ASSIGN_OR_RETURN(const client::RunInfo first, call(0));
  if (!arguments.json) {
    std::cout << "x is " << x.Describe() << ", and W is " << Describe(weight.scheme) << ' '
              << ShapeText({{weight.n, weight.k}}) << ", with " << Printable(first.kernel) << " on "
              << Printable(first.device) << ".\n";
    PrintTitles(!arguments.rates.empty());
  }
  absl::Status failure;
  for (const load::Load& load : sweep) {
    if (interrupted) break;
    load::Report report;
    load::Run(load, call, report);
    if (arguments.json) {
      std::cout << ToJson(load, report) << '\n' << std::flush;
    } else {
      PrintStep(load, report);
    }
    failure.Update(report.first_failure);
  }
  return interrupted ? absl::CancelledError("interrupted")
                     : Prefixed("some calls failed; the first: ", failure);
}

}  // namespace quantd::cli
