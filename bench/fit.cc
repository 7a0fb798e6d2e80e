// Fits the constants of the cost model to sweeps of quantd_bench, and tests it on others. Needs no
// GPU.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <fstream>
#include <iostream>
#include <map>
#include <numeric>

#include "absl/strings/str_format.h"
#include "bench/cases.h"
#include "bench/plan_json.h"
#include "devices/host/host_device.h"
#include "kernels/cuda/plan/cost_model.h"
#include "kernels/cuda/weight.h"
#include "kernels/reference/random.h"

namespace quantd::bench {
namespace {

using Constants = std::array<double, sizeof(cuda::Costs) / sizeof(double)>;

struct Sweep {
  std::string name;
  cuda::SlabMatrix w;
  int64_t m;
  cuda::GpuLimits limits;
  std::vector<PlanTime> times;
};

// That of a small matrix.
cuda::SlabMatrix SlabsOf(const std::string& name, int capability) {
  Trace trace;
  const Tensor source = reference::RandomTensor(DType::kFloat16, {128, 256}, 0).value();
  const QuantizeCall call = MakeQuantizeCall({source}, CaseNamed(name).options).value();
  const Quantized matrix = MakeCpuDevice()->Quantize(call, trace).value().front().matrix;
  cuda::GpuCaps caps;
  caps.kernel_capability = capability;
  return cuda::PlanWeight(caps, matrix, false).value().layout.slabs;
}

std::vector<Sweep> ReadSweeps(const std::vector<std::string>& paths) {
  std::vector<Sweep> sweeps;
  std::map<std::string, cuda::SlabMatrix> weights;
  for (const std::string& path : paths) {
    const nlohmann::json report = nlohmann::json::parse(std::ifstream(path));
    for (const nlohmann::json& cell : report.at("cells")) {
      if (!cell.contains("sweep")) continue;
      const std::string name = cell.at("kernel");
      const std::string key = name + cell.at("case").get<std::string>();
      if (!weights.contains(key))
        weights[key] = SlabsOf(cell.at("case"), report.at("kernel_capability"));
      Sweep sweep{name,
                  weights[key],
                  cell.at("m"),
                  {report.at("multiprocessors"), report.at("block_shared_bytes")}};
      sweep.limits.memory_bytes_per_microsecond = report.at("memory_bytes_per_microsecond");
      sweep.w.n = cell.at("n");
      sweep.w.k_slabs = cell.at("key").at(2);
      sweep.w.slabs_per_panel = cell.at("slabs_per_panel");
      for (const nlohmann::json& entry : cell.at("sweep")) {
        sweep.times.push_back({entry.at("plan"), entry.at("gemm_us")});
      }
      sweeps.push_back(std::move(sweep));
    }
  }
  return sweeps;
}

struct Score {
  double regret = 0;  // The logarithm of the chosen plan's time over the best one's.
  double loss = 0;
};

// The loss is a regret in which plans with near estimates share the choice, which makes it smooth,
// plus the estimates' own error, which keeps the constants to their meaning.
Score ScoreOf(const Sweep& sweep, const Constants& constants) {
  constexpr double kSoftness = 0.015;
  constexpr double kErrorWeight = 1;
  const auto costs = std::bit_cast<cuda::Costs>(constants);
  cuda::GpuLimits limits = sweep.limits;
  limits.costs = &costs;
  std::vector<double> estimates;
  estimates.reserve(sweep.times.size());
  for (const PlanTime& time : sweep.times) {
    estimates.push_back(cuda::EstimateMicroseconds(sweep.w, sweep.m, time.plan, limits));
  }
  const auto chosen = std::ranges::min_element(estimates);
  const double best = std::ranges::min(sweep.times, {}, &PlanTime::microseconds).microseconds;
  double shares = 0;
  double regrets = 0;
  double errors = 0;
  for (size_t i = 0; i < estimates.size(); ++i) {
    const double time = sweep.times[i].microseconds;
    const double share = std::exp((1 - estimates[i] / *chosen) / kSoftness);
    shares += share;
    regrets += share * (time / best - 1);
    errors += std::pow(std::log(estimates[i] / time), 2);
  }
  return {std::log(sweep.times[chosen - estimates.begin()].microseconds / best),
          regrets / shares + kErrorWeight * errors / static_cast<double>(estimates.size())};
}

double LossOf(const std::vector<Sweep>& sweeps, const Constants& constants) {
  double loss = 0;
  for (const Sweep& sweep : sweeps) loss += ScoreOf(sweep, constants).loss;
  return loss;
}

// Changes one constant at a time by a factor, which grows while that helps and else shrinks.
Constants Fit(const std::vector<Sweep>& sweeps, Constants constants, int rounds) {
  Constants steps;
  steps.fill(0.2);
  double loss = LossOf(sweeps, constants);
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < constants.size(); ++i) {
      Constants tried = constants;
      tried.at(i) *= std::exp(steps.at(i));
      const double new_loss = LossOf(sweeps, tried);
      steps.at(i) = std::clamp(steps.at(i) * (new_loss < loss ? 1.5 : -0.7), -0.7, 0.7);
      if (new_loss >= loss) continue;
      constants = tried;
      loss = new_loss;
    }
  }
  return constants;
}

void Report(std::string_view title, const std::vector<Sweep>& sweeps, const Constants& constants) {
  std::map<std::string, std::vector<double>> regrets;
  for (const Sweep& sweep : sweeps) {
    const double regret = ScoreOf(sweep, constants).regret;
    regrets[sweep.name].push_back(regret);
    regrets["all"].push_back(regret);
  }
  std::cout << title << ": the chosen plan's time over that of the best\n";
  for (auto& [name, logs] : regrets) {
    std::ranges::sort(logs);
    const double mean = std::reduce(logs.begin(), logs.end()) / static_cast<double>(logs.size());
    std::cout << absl::StrFormat("  %-22s %4d cells, mean %.3f, 9 of 10 within %.3f, worst %.3f\n",
                                 name, logs.size(), std::exp(mean),
                                 std::exp(logs[logs.size() * 9 / 10]), std::exp(logs.back()));
  }
}

// Keeps the file's comment and names.
bool Rewrite(const std::string& path, const Constants& constants) {
  std::ifstream in(path);
  std::string text;
  size_t next = 0;
  for (std::string line; std::getline(in, line); text += line + "\n") {
    if (!line.starts_with('.') || !line.ends_with(',') || next == constants.size()) continue;
    line = absl::StrFormat("%s= %.3g,", line.substr(0, line.find('=')), constants.at(next++));
  }
  return next == constants.size() && (std::ofstream(path) << text << std::flush);
}

int Main(int argc, char** argv) {
  std::vector<std::string> fitted;
  std::vector<std::string> tested;
  std::string output;
  int rounds = 40;
  CLI::App app("Fits the cost model to reports of quantd_bench --sweep.");
  app.add_option("reports", fitted, "To fit it to")->check(CLI::ExistingFile);
  app.add_option("--test", tested, "Reports to test it on")->check(CLI::ExistingFile);
  app.add_option("--rounds", rounds, "Of the search")->check(CLI::NonNegativeNumber);
  app.add_option("--output", output, "costs.inc, to rewrite")->check(CLI::ExistingFile);
  CLI11_PARSE(app, argc, argv);

  const std::vector<Sweep> sweeps = ReadSweeps(fitted);
  const Constants constants = Fit(sweeps, std::bit_cast<Constants>(cuda::CostsOf({})), rounds);
  Report("Fitted", sweeps, constants);
  if (!tested.empty()) Report("Tested", ReadSweeps(tested), constants);
  if (output.empty() || Rewrite(output, constants)) return 0;
  std::cerr << "quantd_fit: cannot rewrite " << output << "\n";
  return 1;
}

}  // namespace
}  // namespace quantd::bench

int main(int argc, char** argv) try {
  return quantd::bench::Main(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "quantd_fit: " << error.what() << "\n";
  return 1;
}
