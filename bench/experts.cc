#include "bench/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "absl/strings/str_format.h"
#include "bench/copies.h"
#include "devices/cuda/quantize.h"
#include "devices/host/host_device.h"
#include "formats/experts.h"
#include "kernels/cuda/chain.h"
#include "kernels/cuda/plan/cost_model.h"
#include "kernels/reference/random.h"

namespace quantd::bench {
namespace {

constexpr DType kType = DType::kBFloat16;
constexpr int kDistinctExperts = 3;  // The others repeat them.

struct ExpertShape {
  int experts;
  int top;
  int64_t hidden;
  int64_t inner;
};

std::map<std::string, ExpertShape> ExpertShapes() {
  return {{"qwen3_30b", {128, 8, 2048, 768}},
          {"mixtral", {8, 2, 4096, 14336}},
          {"dsv3_shard", {32, 8, 7168, 2048}},
          {"gpt_oss_20b", {32, 4, 2880, 2880}},
          {"512_experts", {512, 10, 2048, 512}}};
}

enum class Skew : uint8_t { kNone, kHalfToATenth, kAllToOne };

// Several routings, each [tokens, top]. Those of one token cover all experts.
std::vector<std::vector<int32_t>> DrawRoutes(const ExpertShape& model, int64_t tokens, Skew skew) {
  std::mt19937 random(tokens);
  std::vector<int32_t> experts(model.experts);
  std::iota(experts.begin(), experts.end(), 0);
  const int few = tokens < 512 ? 4 : 1;
  std::vector<std::vector<int32_t>> routings(tokens == 1 ? model.experts / model.top : few);
  for (int index = 0; std::vector<int32_t>& ids : routings) {
    for (int64_t token = 0; token < tokens; ++token) {
      if (tokens > 1 || index == 0) std::ranges::shuffle(experts, random);
      std::copy_n(experts.begin() + (tokens == 1 ? index * model.top : 0), model.top,
                  std::back_inserter(ids));
    }
    const int tenth = CeilDiv(model.experts, 10);
    for (int32_t& id : ids) {
      if (skew == Skew::kAllToOne) id = index;
      if (skew == Skew::kHalfToATenth && random() % 2 == 0) id %= tenth;
    }
    ++index;
  }
  return routings;
}

// One of a layer's two weights.
struct Projection {
  static absl::StatusOr<Projection> Of(cuda::Gpu& gpu, const Case& one, int experts, int64_t n,
                                       int64_t k) {
    std::vector<Tensor> sources(kDistinctExperts);
    for (int i = 0; i < kDistinctExperts; ++i) {
      const float deviation = 1 / std::sqrt(static_cast<float>(k));
      ABSL_ASSIGN_OR_RETURN(sources[i], reference::RandomTensor(kType, {n, k}, n + i, deviation));
    }
    Trace trace;
    ABSL_ASSIGN_OR_RETURN(const QuantizeCall call, MakeQuantizeCall(sources, one.options));
    ABSL_ASSIGN_OR_RETURN(const auto results, cuda::Quantize(*gpu.context, call, trace));
    std::vector<Quantized> all;
    all.reserve(experts);
    for (int i = 0; i < experts; ++i) all.push_back(results[i % kDistinctExperts].matrix);
    Projection projection;
    ABSL_ASSIGN_OR_RETURN(projection.matrix, StackExperts(all));
    ABSL_ASSIGN_OR_RETURN(projection.copies, Copies::Of(gpu, projection.matrix, 2));
    return projection;
  }

  Quantized matrix;
  Copies copies;
};

// One number of tokens under one kind of routing.
class LayerTimer {
 public:
  LayerTimer(cuda::Gpu& gpu, const ExpertShape& model, const Projection& up, const Projection& down)
      : gpu_(gpu), model_(model), projections_{&up, &down} {}

  absl::Status Open(int64_t tokens, Skew skew) {
    cuda::Context& context = *gpu_.context;
    const auto routings = DrawRoutes(model_, tokens, skew);
    const Shape routes = {tokens, model_.top};
    ABSL_ASSIGN_OR_RETURN(const Tensor x,
                          reference::RandomTensor(kType, {tokens, model_.hidden}, 1));
    ABSL_ASSIGN_OR_RETURN(const Tensor weights,
                          reference::RandomTensor(DType::kFloat32, routes, 2));
    ABSL_ASSIGN_OR_RETURN(
        const Tensor ids,
        Tensor::Wrap(DType::kInt32, routes, std::as_bytes(std::span(routings.front())), nullptr));
    ABSL_ASSIGN_OR_RETURN(call_, CallFor(x, ids, weights));
    ABSL_ASSIGN_OR_RETURN(
        const ChainCall last,
        CallFor(x.Rows(tokens - 1, 1), ids.Rows(tokens - 1, 1), weights.Rows(tokens - 1, 1)));
    ABSL_ASSIGN_OR_RETURN(expected_, OnCpu(last));

    pointers_.biases = {nullptr, nullptr};
    ABSL_ASSIGN_OR_RETURN(pointers_.x, memory_.Keep(context.Upload(x.bytes())));
    ABSL_ASSIGN_OR_RETURN(pointers_.y, memory_.Keep(context.Allocate(x.size_bytes())));
    ABSL_ASSIGN_OR_RETURN(void* factors, memory_.Keep(context.Upload(weights.bytes())));
    pointers_.expert_weights = Strided::RowMajor(factors, DType::kFloat32, tokens, model_.top);
    for (const std::vector<int32_t>& routing : routings) {
      ABSL_ASSIGN_OR_RETURN(void* own,
                            memory_.Keep(context.Upload(std::as_bytes(std::span(routing)))));
      ids_.push_back(Strided::RowMajor(own, DType::kInt32, tokens, model_.top));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<cuda::ChainLaunch> Plan(std::span<const cuda::TilePlan> plans = {}) const {
    return cuda::PlanChain(gpu_.caps, WeightsOf(0), call_.params, call_.m(), plans);
  }

  absl::StatusOr<double> Time(const cuda::ChainLaunch& launch, int replays) const {
    cuda::Context& context = *gpu_.context;
    ABSL_ASSIGN_OR_RETURN(const cuda::DeviceMemory scratch, context.Allocate(launch.scratch_bytes));
    const int routings = static_cast<int>(ids_.size());
    const auto enqueue = [&](int item) {
      cuda::ChainPointers pointers = pointers_;
      pointers.expert_ids = ids_[item % routings];
      return cuda::Enqueue(launch, WeightsOf(item / routings), call_.params, pointers,
                           {scratch.get(), gpu_.counters()}, cuda::Pdl::kAllButFirst,
                           context.stream(), [](double) { return absl::OkStatus(); });
    };
    ABSL_ASSIGN_OR_RETURN(const double time,
                          TimeLaunches(context.stream(), 2 * routings, replays, enqueue));
    ABSL_RETURN_IF_ERROR(enqueue(0));
    ABSL_RETURN_IF_ERROR(Check());
    return time;
  }

 private:
  std::array<const cuda::PackedWeight*, 2> WeightsOf(int copy) const {
    return {&projections_[0]->copies.weights[copy], &projections_[1]->copies.weights[copy]};
  }

  absl::StatusOr<ChainCall> CallFor(const Tensor& x, const Tensor& ids,
                                    const Tensor& weights) const {
    const std::array layers = {LayerOptions{.matrices = {&projections_[0]->matrix},
                                            .nonlinearity = Nonlinearity::kGatedSilu},
                               LayerOptions{.matrices = {&projections_[1]->matrix}}};
    return MakeChainCall(layers, x, 0, {.expert_ids = ids, .expert_weights = weights});
  }

  absl::StatusOr<Tensor> OnCpu(const ChainCall& call) const {
    const std::unique_ptr<Device> cpu = MakeCpuDevice();
    Trace trace;
    ABSL_ASSIGN_OR_RETURN(const auto up, cpu->Load(projections_[0]->matrix, std::nullopt, trace));
    ABSL_ASSIGN_OR_RETURN(const auto down, cpu->Load(projections_[1]->matrix, std::nullopt, trace));
    const std::array<const ResidentWeight*, 2> weights = {up.get(), down.get()};
    ABSL_ASSIGN_OR_RETURN(const ChainResult result,
                          cpu->Chain(weights, call, absl::OkStatus, trace));
    return result.y;
  }

  // Of the last token. Where the two devices round an activation apart, it may get another code.
  absl::Status Check() const {
    constexpr double kLargestError = 0.02;
    auto* last = static_cast<uint16_t*>(pointers_.y) + (call_.m() - 1) * model_.hidden;
    ABSL_ASSIGN_OR_RETURN(const Tensor y, gpu_.context->Download(last, kType, {model_.hidden}));
    cudaMemsetAsync(last, 0xFF, y.size_bytes(), gpu_.context->stream());
    double error = 0;
    double norm = 0;
    for (int64_t i = 0; i < y.size(); ++i) {
      error = std::hypot(error, y.FloatAt(i) - expected_.FloatAt(i));
      norm = std::hypot(norm, expected_.FloatAt(i));
    }
    if (error <= kLargestError * norm) return absl::OkStatus();
    return absl::InternalError(absl::StrCat("the layer is off by a relative ", error / norm));
  }

  cuda::Gpu& gpu_;
  ExpertShape model_;
  std::array<const Projection*, 2> projections_;
  ChainCall call_;
  Tensor expected_;
  cuda::Arena memory_;
  cuda::ChainPointers pointers_;
  std::vector<Strided> ids_;
};

// The layer under other plans for each GEMM in turn: those that the cost model expects most of.
absl::Status Sweep(cuda::Gpu& gpu, const LayerTimer& timer, const cuda::ChainLaunch& chosen,
                   std::array<const Projection*, 2> projections, int most, std::ostream& report) {
  for (size_t i = 0; i < projections.size(); ++i) {
    const cuda::GemmLaunch& gemm = chosen.gemms[i];
    const cuda::SlabMatrix& w = projections.at(i)->copies.weights[0].slabs;
    const auto estimate = [&](const cuda::TilePlan& plan) {
      return cuda::EstimateMicroseconds(w, gemm.routing, plan, gpu.caps.limits);
    };
    std::vector candidates = cuda::GroupedPlans(*gemm.kernel, w, gemm.routing, gpu.caps.limits);
    std::ranges::stable_sort(candidates, {}, estimate);
    candidates.resize(std::min<size_t>(candidates.size(), most));
    for (const cuda::TilePlan& plan : candidates) {
      std::array plans = {chosen.gemms[0].plan, chosen.gemms[1].plan};
      plans.at(i) = plan;
      ABSL_ASSIGN_OR_RETURN(const cuda::ChainLaunch launch, timer.Plan(plans));
      ABSL_ASSIGN_OR_RETURN(const double time, timer.Time(launch, /*replays=*/1),
                            _ << " under the plan " << Describe(plan));
      report << absl::StrFormat("  %s%-4s %8.1f us, of which %8.1f expected: %s\n",
                                plan == gemm.plan ? "*" : " ", i == 0 ? "up" : "down", time,
                                estimate(plan), Describe(plan));
    }
  }
  return absl::OkStatus();
}

absl::Status MeasureCase(cuda::Gpu& gpu, const std::string& name, const Case& one, int swept_plans,
                         std::span<const int64_t> token_counts, std::ostream& report) {
  const ExpertShape model = ExpertShapes().at(name);
  ABSL_ASSIGN_OR_RETURN(const Projection up,
                        Projection::Of(gpu, one, model.experts, 2 * model.inner, model.hidden));
  ABSL_ASSIGN_OR_RETURN(const Projection down,
                        Projection::Of(gpu, one, model.experts, model.hidden, model.inner));
  for (const int64_t tokens : token_counts) {
    report << absl::StrFormat("%-12s %-15s %6d", name, one.name, tokens);
    for (const Skew skew : {Skew::kHalfToATenth, Skew::kAllToOne, Skew::kNone}) {
      LayerTimer timer(gpu, model, up, down);
      ABSL_RETURN_IF_ERROR(timer.Open(tokens, skew));
      ABSL_ASSIGN_OR_RETURN(const cuda::ChainLaunch launch, timer.Plan());
      ABSL_ASSIGN_OR_RETURN(const double time,
                            timer.Time(launch, skew == Skew::kNone ? kReplays : 3));
      report << absl::StrFormat(" %10.1f", time);
      if (skew != Skew::kNone) continue;
      report << '\n' << std::flush;
      ABSL_RETURN_IF_ERROR(Sweep(gpu, timer, launch, {&up, &down}, swept_plans, report));
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> ExpertModels() {
  std::vector<std::string> names;
  for (const auto& [name, model] : ExpertShapes()) names.push_back(name);
  return names;
}

absl::Status MeasureExperts(cuda::Gpu& gpu, std::span<const std::string> models,
                            const Workload& workload, std::vector<int64_t> token_counts,
                            std::ostream& report) {
  if (token_counts.empty()) token_counts = {1, 16, 128, 1024, 4096};
  report << gpu.caps.model << ": microseconds for a layer, by its routes\n"
         << "model        case            tokens  to a tenth     to one       even\n";
  for (const std::string& name : models) {
    for (const Case& one : workload.cases) {
      if (one.options.scheme.sparsity != Sparsity::kDense) continue;
      ABSL_RETURN_IF_ERROR(
          Prefixed(absl::StrCat(name, " in ", one.name, ": "),
                   MeasureCase(gpu, name, one, workload.swept_plans, token_counts, report)));
    }
  }
  return absl::OkStatus();
}

}  // namespace quantd::bench
