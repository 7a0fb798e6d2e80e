#include "server/engine/chains.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "formats/status.h"
#include "ops/list_call.h"
#include "ops/ranking.h"
#include "server/engine/admission.h"
#include "server/engine/fan_out.h"

namespace quantd::engine {
namespace {

// Of the layer `index`.
absl::Status CheckLayerSize(const Layer& layer, size_t index, size_t most) {
  if (!layer.weights.empty() && layer.weights.size() <= most) return absl::OkStatus();
  return InvalidArgument("layers[", index, "].weights has ", layer.weights.size(),
                         " entries; give 1 to ", most);
}

// What a layer's products take before its activation, which may halve it. Top-k never holds its
// products whole.
absl::Status AdmitLayers(const Limits& limits, const ChainCall& plan) {
  for (size_t i = 0; i < plan.params.layers.size(); ++i) {
    const ChainLayer& layer = plan.params.layers[i];
    if (plan.params.Ranks(layer)) continue;
    int64_t columns = 0;
    for (const ProductParams& product : layer.products) columns += product.n;
    const std::array shape = {plan.m() * plan.params.Passes(), columns};
    ABSL_ASSIGN_OR_RETURN(const int64_t bytes, ByteSize(layer.dtype(), shape));
    if (bytes <= std::min(limits.max_tensor_bytes, limits.max_output_bytes)) continue;
    const std::string what = absl::StrCat("the output of layers[", i, "], ", Name(layer.dtype()),
                                          " ", ShapeText(shape), ",");
    ABSL_RETURN_IF_ERROR(limits.CheckTensor(what, bytes));
    return limits.CheckOutput(what, bytes);
  }
  return absl::OkStatus();
}

// `is_final` is false if the caller will not get this result.
absl::Status Admit(const Limits& limits, const ChainCall& plan, bool is_final, Call& call) {
  if (is_final) {
    ABSL_RETURN_IF_ERROR(
        AdmitResult(limits, "y", plan.params.out_dtype, plan.y_shape, plan.params.top_k > 0, call));
  }
  ABSL_RETURN_IF_ERROR(AdmitLayers(limits, plan));
  call.run().work = 0;
  for (const ChainProduct& product : plan.products) {
    Count(*product.matrix, plan.m() * plan.params.Passes(), call);
  }
  return absl::OkStatus();
}

absl::StatusOr<ChainResult> NoRows(const ChainCall& plan) {
  ChainResult result;
  ABSL_ASSIGN_OR_RETURN(result.y, Tensor::Zeros(plan.params.out_dtype, plan.y_shape));
  if (plan.params.top_k > 0) {
    ABSL_ASSIGN_OR_RETURN(result.indices, Tensor::Zeros(DType::kInt64, plan.y_shape));
  }
  return result;
}

class QueuedChain final : public PendingChain {
 public:
  QueuedChain(Batcher& batcher, Lease lease, ChainCall plan, Placement* placement, Call& call)
      : lease_(std::move(lease)), plan_(std::move(plan)) {
    call.run().device = lease_.device->name();
    if (plan_.m() > 0) job_.emplace(batcher, GemmWork{lease_, plan_, placement}, call);
  }

  bool Join(std::function<void()>&& on_due) override {
    return job_ && job_->Join(std::move(on_due));
  }
  bool is_done() const override { return !job_ || job_->is_done(); }

  absl::StatusOr<ChainResult> Finish() override {
    if (!job_) return NoRows(plan_);
    ABSL_ASSIGN_OR_RETURN(ChainResult result, job_->Finish());
    if (result.y.shape() == plan_.y_shape) return result;
    result.y = result.y.Reshaped(plan_.y_shape);
    if (result.indices) result.indices = result.indices->Reshaped(plan_.y_shape);
    return result;
  }

 private:
  const Lease lease_;
  const ChainCall plan_;
  std::optional<Batcher::Job> job_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<PendingChain>> Chains::BeginOnOneDevice(
    std::span<const Layer> layers, const Tensor& x, int64_t top_k, const RowOptions& rows,
    bool is_final, Call& call) {
  absl::InlinedVector<WeightKey, 1> keys;
  for (size_t i = 0; i < layers.size(); ++i) {
    ABSL_RETURN_IF_ERROR(CheckLayerSize(layers[i], i, kMaxLayerWeights));
    keys.insert(keys.end(), layers[i].weights.begin(), layers[i].weights.end());
  }
  ABSL_ASSIGN_OR_RETURN(Lease lease, weights_.Acquire(keys, call));

  absl::InlinedVector<LayerOptions, 1> options;
  options.reserve(layers.size());
  auto replica = lease.replicas.begin();
  for (const Layer& layer : layers) {
    options.push_back({.options = layer.options, .nonlinearity = layer.nonlinearity});
    for (size_t i = 0; i < layer.weights.size(); ++i) {
      options.back().matrices.push_back(&(*replica++)->outline);
    }
  }
  ABSL_ASSIGN_OR_RETURN(ChainCall plan, MakeChainCall(options, x, top_k, rows));
  ABSL_RETURN_IF_ERROR(Admit(limits_, plan, is_final, call));
  return std::make_unique<QueuedChain>(batcher_, std::move(lease), std::move(plan),
                                       is_final ? call.placement() : nullptr, call);
}

absl::StatusOr<ChainResult> Chains::RankList(const Layer& layer, const Tensor& x, int64_t top_k,
                                             const RowOptions& rows, Call& call) {
  std::vector<std::string> ids = std::move(call.run().weight_ids);
  std::vector<Lease> leases;
  LayerOptions options{.options = layer.options, .nonlinearity = layer.nonlinearity};
  for (const WeightKey& key : layer.weights) {
    ABSL_ASSIGN_OR_RETURN(leases.emplace_back(), weights_.Acquire({&key, 1}, call));
    ids.push_back(call.run().weight_ids.front());
    options.matrices.push_back(&leases.back().replicas.front()->outline);
  }
  call.run().weight_ids = std::move(ids);
  ABSL_ASSIGN_OR_RETURN(const ListCall list, MakeListCall(options, x, top_k, rows));
  ABSL_RETURN_IF_ERROR(
      AdmitResult(limits_, "y", list.out_dtype, list.y_shape, /*with_indices=*/true, call));
  const int64_t m = list.parts.front().call.m();
  for (const Quantized* matrix : options.matrices) Count(*matrix, m, call);

  ABSL_ASSIGN_OR_RETURN(Ranking ranking, Ranking::Make(m, top_k));
  std::mutex merging;
  ABSL_RETURN_IF_ERROR(FanOut(leases, call, [&](size_t i, Call& own) -> absl::Status {
    const ListCall::Part& part = list.parts[i];
    own.run().work = static_cast<double>(m) * part.call.params.RowWork();
    ABSL_ASSIGN_OR_RETURN(const ChainResult best,
                          QueuedChain(batcher_, leases[i], part.call, nullptr, own).Finish());
    const std::scoped_lock lock(merging);
    ranking.Merge(best, part.first_row);
    return absl::OkStatus();
  }));
  ABSL_ASSIGN_OR_RETURN(const ChainResult best, std::move(ranking).Finish(list.out_dtype));
  return ChainResult{best.y.Reshaped(list.y_shape), best.indices->Reshaped(list.y_shape)};
}

absl::StatusOr<std::unique_ptr<PendingChain>> Chains::Begin(std::span<const Layer> layers,
                                                            const Tensor& x, int64_t top_k,
                                                            const RowOptions& rows, Call& call) {
  // MakeChainCall knows these limits too, but only runs once the weights are loaded.
  if (layers.empty() || layers.size() > kMaxLayers) {
    return InvalidArgument("layers has ", layers.size(), " entries; give 1 to ", kMaxLayers);
  }
  if (top_k == 0 || layers.back().weights.size() <= 1) {
    return BeginOnOneDevice(layers, x, top_k, rows, /*is_final=*/true, call);
  }
  return std::make_unique<PendingChain>(
      [=, this, layers = std::vector(layers.begin(), layers.end()), &call] {
        return RunEndingInList(layers, x, top_k, rows, call);
      });
}

absl::StatusOr<ChainResult> Chains::RunEndingInList(std::span<const Layer> layers, const Tensor& x,
                                                    int64_t top_k, const RowOptions& rows,
                                                    Call& call) {
  const size_t last = layers.size() - 1;
  ABSL_RETURN_IF_ERROR(CheckLayerSize(layers[last], last, kMaxRankedWeights));
  ChainResult queries{x};
  call.run().weight_ids.clear();
  call.run().work = 0;
  if (last > 0) {
    ABSL_ASSIGN_OR_RETURN(const auto earlier, BeginOnOneDevice(layers.first(last), x, /*top_k=*/0,
                                                               {}, /*is_final=*/false, call));
    ABSL_ASSIGN_OR_RETURN(queries, earlier->Finish());
  }
  return RankList(layers[last], queries.y, top_k, rows, call);
}

absl::StatusOr<ChainResult> Chains::Run(const Quantized& matrix, const Tensor& x,
                                        const GemmOptions& options, int64_t top_k,
                                        const RowOptions& rows, Call& call) {
  const LayerOptions layer{{&matrix}, options};
  ABSL_ASSIGN_OR_RETURN(ChainCall plan, MakeChainCall({&layer, 1}, x, top_k, rows));
  ABSL_RETURN_IF_ERROR(Admit(limits_, plan, /*is_final=*/true, call));
  Lease lease{&pool_.LeastLoaded(&PoolDevice::quick)};
  if (plan.m() > 0) {
    ABSL_ASSIGN_OR_RETURN(lease, residency_.Borrow(*lease.device, matrix, call));
  }
  return QueuedChain(batcher_, std::move(lease), std::move(plan), call.placement(), call).Finish();
}

}  // namespace quantd::engine
