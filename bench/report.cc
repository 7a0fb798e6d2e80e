#include "bench/report.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_format.h"
#include "bench/plan_json.h"
#include "kernels/cuda/plan/plan.h"

namespace quantd::bench {

std::string CellTable(std::span<const Cell> cells) {
  std::string text = absl::StrFormat("%-15s %-21s %8s %6s %5s %9s %9s %6s %8s %10s %8s\n", "case",
                                     "kernel", "N", "K", "M", "gemm us", "cuBLAS us", "ratio",
                                     "read us", "chained us", "call us");
  for (const Cell& cell : cells) {
    absl::StrAppendFormat(&text, "%-15s %-21s %8d %6d %5d %9.2f %9.2f %6.2f %8.2f %10.2f %8.2f",
                          cell.name, cell.kernel, cell.n, cell.k, cell.m, cell.gemm, cell.cublas,
                          cell.cublas / cell.gemm, cell.read, cell.chained, cell.call);
    if (!cell.sweep.empty()) {
      const auto [plan, time] = std::ranges::min(cell.sweep, {}, &PlanTime::microseconds);
      absl::StrAppendFormat(&text, "  best %.2f: %s", time, Describe(plan));
    }
    text += "\n";
  }
  return text;
}

std::string SummaryTable(std::span<const Cell> cells, double Cell::* time) {
  struct Mean {
    double log_sum = 0;
    int count = 0;
  };
  std::vector<std::string> names;
  std::map<std::string, std::map<int64_t, Mean>> means;
  for (const Cell& cell : cells) {
    if (!means.contains(cell.name)) names.push_back(cell.name);
    Mean& mean = means[cell.name][cell.m];
    mean.log_sum += std::log(cell.cublas / cell.*time);
    ++mean.count;
  }
  std::string text = absl::StrFormat("| %-15s |", "case");
  std::string rule = "|-----------------|";
  for (const auto& [m, mean] : means[names.front()]) {
    absl::StrAppendFormat(&text, " M=%-4d |", m);
    rule += "-------:|";
  }
  text += "\n" + rule + "\n";
  for (const std::string& name : names) {
    absl::StrAppendFormat(&text, "| %-15s |", name);
    for (const auto& [m, mean] : means[name]) {
      absl::StrAppendFormat(&text, " %6.2f |", std::exp(mean.log_sum / mean.count));
    }
    text += "\n";
  }
  return text;
}

std::string Json(const cuda::GpuCaps& gpu, const std::string& cublas_version,
                 std::span<const Cell> cells) {
  nlohmann::json report = {
      {"gpu", gpu.model},
      {"compute_capability", gpu.compute_capability},
      {"kernel_capability", gpu.kernel_capability},
      {"multiprocessors", gpu.limits.multiprocessors},
      {"memory_bytes_per_microsecond", gpu.limits.memory_bytes_per_microsecond},
      {"block_shared_bytes", gpu.limits.block_shared_bytes},
      {"cublas", cublas_version}};
  for (const Cell& cell : cells) {
    nlohmann::json entry = {
        {"case", cell.name},
        {"kernel", cell.kernel},
        {"m", cell.m},
        {"n", cell.n},
        {"k", cell.k},
        {"weight_bytes", cell.weight_bytes},
        {"gemm_us", cell.gemm},
        {"call_us", cell.call},
        {"cublas_us", cell.cublas},
        {"read_us", cell.read},
        {"chained_us", cell.chained},
        {"prepare_us", cell.prepare},
        {"copy_us", cell.copy},
        {"key", {cell.key.slab_bytes, cell.key.panels, cell.key.k_slabs, cell.key.tokens}},
        {"slabs_per_panel", cell.slabs_per_panel},
        {"plan", cell.plan}};
    for (const auto& [plan, time] : cell.sweep) {
      entry["sweep"].push_back({{"plan", plan}, {"gemm_us", time}});
    }
    report["cells"].push_back(std::move(entry));
  }
  return report.dump() + "\n";
}

}  // namespace quantd::bench
