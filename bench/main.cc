// Times the GEMM kernels beside cuBLAS float16 and a streaming read. docs/performance.md has the
// method.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <fstream>
#include <iostream>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "bench/experts.h"
#include "bench/layers.h"
#include "bench/measure.h"
#include "bench/report.h"
#include "devices/cuda/discovery.h"
#include "formats/status.h"

namespace quantd::bench {
namespace {

struct Flags {
  std::vector<std::string> cases;
  std::vector<std::string> shapes;
  std::vector<int64_t> token_counts;
  bool large = false;
  std::vector<uint64_t> seeds;
  int draws = 8;
  std::vector<std::string> expert_models;
  std::string json = "bench.json";
  std::string cublas;
  int gpu = 0;
  int force_capability = 0;
  bool brief = false;
  bool beside_fp8 = false;
  bool layers = false;
  bool sweep = false;
  int swept_plans = 16;
};

absl::StatusOr<std::pair<int, int>> ParseShape(std::string_view text) {
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits('x', 1));
  int n = 0;
  int k = 0;
  if (!absl::SimpleAtoi(parts.first, &n) || !absl::SimpleAtoi(parts.second, &k) || n < 1 || k < 1) {
    return InvalidArgument("--shapes holds ", Quoted(text), "; write NxK, such as 14336x4096");
  }
  return std::pair(n, k);
}

absl::StatusOr<std::vector<Size>> SizesOf(const Flags& flags) {
  std::vector<Size> sizes = flags.large ? LargeLayers() : RealLayers();
  const std::vector<int64_t> token_counts = sizes.front().token_counts;
  if (!flags.seeds.empty() || !flags.shapes.empty()) sizes.clear();
  for (const uint64_t seed : flags.seeds) {
    std::ranges::move(DrawLayers(seed, flags.draws), std::back_inserter(sizes));
  }
  for (const std::string& text : flags.shapes) {
    ABSL_ASSIGN_OR_RETURN(const auto shape, ParseShape(text));
    sizes.push_back({shape.first, shape.second, token_counts});
  }
  for (Size& size : sizes) {
    if (!flags.token_counts.empty()) size.token_counts = flags.token_counts;
  }
  return sizes;
}

absl::Status Run(const Flags& flags) {
  Workload workload{.cases = AllCases(),
                    .swept_plans = flags.sweep ? flags.swept_plans : 0,
                    .times_gemm_alone = flags.brief,
                    .baseline = flags.beside_fp8 ? DType::kE4m3 : DType::kFloat16};
  std::erase_if(workload.cases,
                [&](const Case& one) { return std::ranges::count(flags.cases, one.name) == 0; });
  ABSL_ASSIGN_OR_RETURN(const std::vector<Size> sizes, SizesOf(flags));
  ABSL_ASSIGN_OR_RETURN(const int gpus, cuda::CountGpus());
  if (flags.gpu >= gpus) {
    return InvalidArgument("--gpu is ", flags.gpu, ", but ", gpus,
                           " GPUs were found; the benchmark needs one");
  }
  ABSL_ASSIGN_OR_RETURN(cuda::Gpu gpu, cuda::Gpu::Open(flags.gpu, flags.force_capability));
  if (!flags.expert_models.empty()) {
    return MeasureExperts(gpu, flags.expert_models, workload, flags.token_counts, std::cout);
  }
  ABSL_ASSIGN_OR_RETURN(const auto cublas, Cublas::Load(*gpu.context, flags.cublas));
  if (flags.sweep) gpu.caps.limits.tuned = {};  // A sweep is held against the cost model.
  if (flags.layers) {
    ABSL_ASSIGN_OR_RETURN(const std::string report, MeasureLayers(gpu, *cublas));
    std::cout << report;
    return absl::OkStatus();
  }

  std::ofstream json(flags.json);
  if (!json) return InvalidArgument("--json is ", Quoted(flags.json), ", which cannot be written");
  std::vector<Cell> cells;
  for (const Size& size : sizes) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Cell> more, Measure(gpu, *cublas, workload, size));
    std::cout << CellTable(more) << '\n' << std::flush;
    cells.insert(cells.end(), more.begin(), more.end());
  }
  std::cout << gpu.caps.model << ": time of cuBLAS " << cublas->version() << " "
            << Name(workload.baseline) << " over ours, geometric mean of " << sizes.size()
            << " shapes\n\n"
            << SummaryTable(cells, &Cell::gemm);
  if (!flags.brief) {
    std::cout << "\nThe same for chained launches\n\n"
              << SummaryTable(cells, &Cell::chained)
              << "\nThe same with the quantizing, splitting or checking of activations\n\n"
              << SummaryTable(cells, &Cell::call);
  }
  json << Json(gpu.caps, cublas->version(), cells) << std::flush;
  return json ? absl::OkStatus() : absl::DataLossError("writing the JSON report failed");
}

int Main(int argc, char** argv) {
  Flags flags;
  for (const Case& one : AllCases()) flags.cases.push_back(one.name);
  CLI::App app("Times quantd's GEMM kernels beside cuBLAS float16, checking every result.");
  app.option_defaults()->always_capture_default()->delimiter(',');
  app.add_option("--cases", flags.cases, "Schemes to time")->check(CLI::IsMember(flags.cases));
  app.add_option("--shapes", flags.shapes, "Weights, as NxK (outputs by inputs)");
  app.add_option("--m", flags.token_counts, "Numbers of tokens")->check(CLI::Range(1, 1 << 20));
  app.add_flag("--large", flags.large, "Time five large layers instead of eight real ones");
  app.add_option("--seed", flags.seeds, "Draw the layers and the numbers of tokens from this seed");
  app.add_option("--draws", flags.draws, "How many layers a seed draws")->check(CLI::Range(1, 100));
  app.add_option("--experts", flags.expert_models, "Time these models' layers of experts instead")
      ->check(CLI::IsMember(ExpertModels()));
  app.add_flag("--brief", flags.brief, "Leave out chained launches and the preparing of x");
  app.add_flag("--beside-fp8", flags.beside_fp8, "Time cuBLAS in FP8 instead of float16");
  app.add_flag("--layers", flags.layers, "Time a model of four w4a8 layers instead");
  app.add_flag("--sweep", flags.sweep, "Also time other plans than the cost model's");
  app.add_option("--plans", flags.swept_plans, "How many a sweep times above 32 tokens")
      ->check(CLI::PositiveNumber);
  app.add_option("--gpu", flags.gpu, "The GPU's number")->check(CLI::NonNegativeNumber);
  app.add_option("--force-arch", flags.force_capability,
                 "Use the kernels and limits of an older GPU")
      ->transform(CLI::CheckedTransformer(
          std::map<std::string, int>{{"sm80", 80}, {"sm86", 86}, {"sm89", 89}}));
  app.option_defaults()->delimiter('\0');
  app.add_option("--json", flags.json, "Where to write every figure");
  app.add_option("--cublas", flags.cublas, "The cuBLAS library to load");
  CLI11_PARSE(app, argc, argv);

  const absl::Status status = Run(flags);
  if (!status.ok()) std::cerr << "quantd_bench: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace quantd::bench

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws here only if the options above clash.
int main(int argc, char** argv) { return quantd::bench::Main(argc, argv); }
