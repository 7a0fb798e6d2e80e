#include "server/engine/engine.h"

#include <array>
#include <mutex>
#include <utility>

#include "absl/strings/str_split.h"
#include "formats/experts.h"
#include "formats/presets.h"
#include "formats/stack.h"
#include "formats/status.h"
#include "ops/list_call.h"
#include "ops/quantize_experts.h"
#include "ops/ranking.h"
#include "server/engine/batcher.h"
#include "server/engine/fan_out.h"
#include "server/engine/random_id.h"
#include "server/engine/weights.h"

namespace quantd::engine {
namespace {

// What the codes of a plan take at the least. Block sparsity may keep no block at all.
absl::StatusOr<int64_t> LeastCodeBytes(std::span<const Tensor> sources, const SchemeSpec& scheme) {
  ABSL_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(scheme.name));
  if (scheme.sparsity == Sparsity::kBlock) return 0;
  int64_t weights = 0;
  for (const Tensor& source : sources) weights += source.size();
  return weights / (scheme.sparsity == Sparsity::kTwoOfFour ? 2 : 1) * CodeBits(preset) / 8;
}

// Those of what StackRows makes of blocks.
struct StackedExtents {
  void Add(const Shape& block) {
    if (block.size() == 3) {
      experts += block[0];
      n = block[1];
    } else {
      n += block[0];
    }
  }

  int64_t experts = 0;
  int64_t n = 0;
};

int64_t SizeBytes(std::span<const Quantized> blocks) {
  int64_t bytes = 0;
  for (const Quantized& block : blocks) bytes += block.size_bytes();
  return bytes;
}

// Adds `rows` uses of each weight of `matrix`, or of one of its experts, to the call's work.
void Count(const Quantized& matrix, int64_t rows, Call& call) {
  RunInfo& run = call.run();
  if (run.scheme.empty()) run.scheme = Name(matrix.scheme.preset);
  run.work += static_cast<double>(rows) * static_cast<double>(matrix.n * matrix.k);
}

void CountWhole(const Quantized& matrix, Call& call) { Count(matrix, MatrixCount(matrix), call); }

absl::Status AdmitResult(const Limits& limits, std::string_view field, DType dtype,
                         const Shape& shape, bool with_indices, Call& call) {
  ABSL_ASSIGN_OR_RETURN(int64_t bytes, ByteSize(dtype, shape));
  int64_t elements = bytes / SizeOf(dtype);
  if (with_indices) {
    bytes += elements * SizeOf(DType::kInt64);
    elements *= 2;
  }
  if (bytes > std::min(limits.max_tensor_bytes, limits.max_output_bytes)) {
    const std::string what = absl::StrCat(field, ", ", Name(dtype), " ", ShapeText(shape),
                                          with_indices ? " with its indices," : ",");
    ABSL_RETURN_IF_ERROR(limits.CheckTensor(what, bytes));
    return limits.CheckOutput(what, bytes);
  }
  return call.ExpectResult(elements, bytes);
}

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
absl::StatusOr<ChainCall> CheckAndAdmit(const Limits& limits, std::span<const LayerOptions> layers,
                                        const Tensor& x, int64_t top_k, const RowOptions& rows,
                                        bool is_final, Call& call) {
  ABSL_ASSIGN_OR_RETURN(ChainCall plan, MakeChainCall(layers, x, top_k, rows));
  if (is_final) {
    ABSL_RETURN_IF_ERROR(
        AdmitResult(limits, "y", plan.params.out_dtype, plan.y_shape, top_k > 0, call));
  }
  ABSL_RETURN_IF_ERROR(AdmitLayers(limits, plan));
  call.run().work = 0;
  for (const ChainProduct& product : plan.products) {
    Count(*product.matrix, plan.m() * plan.params.Passes(), call);
  }
  return plan;
}

absl::StatusOr<ChainResult> NoRows(const ChainCall& plan) {
  ChainResult result;
  ABSL_ASSIGN_OR_RETURN(result.y, Tensor::Zeros(plan.params.out_dtype, plan.y_shape));
  if (plan.params.top_k > 0) {
    ABSL_ASSIGN_OR_RETURN(result.indices, Tensor::Zeros(DType::kInt64, plan.y_shape));
  }
  return result;
}

// The layout's name enters the trace, and so the metrics, only once it has proved to be one.
template <typename Codec>
auto RunCodec(std::string_view verb, std::string_view layout, Call& call, const Codec& codec) {
  const Clock::time_point start = Clock::now();
  const PlacementScope scope(call.placement());
  auto result = codec();
  if (result.ok()) {
    call.run().device = "host";
    call.run().trace = {.kernel = absl::StrCat(verb, layout),
                        .kernel_seconds = SecondsSince(start)};
  }
  return result;
}

}  // namespace

// In the order in which they depend on one another.
struct Engine::Parts {
  static absl::StatusOr<std::unique_ptr<Parts>> Open(std::vector<std::unique_ptr<Device>> devices,
                                                     const EngineOptions& options) {
    auto parts = std::make_unique<Parts>(std::move(devices), options);
    const auto drop = [&residency = parts->residency](const Entry& entry) {
      residency.Drop(entry.info.id);
    };
    ABSL_ASSIGN_OR_RETURN(
        std::unique_ptr<Catalog> catalog,
        options.store.empty()
            ? MakeMemoryCatalog(options.limits, drop)
            : OpenStoreCatalog(options.store, options.store_refresh, options.limits, drop));
    parts->weights.emplace(std::move(catalog), parts->residency, parts->pool, options.limits);
    return parts;
  }

  Parts(std::vector<std::unique_ptr<Device>> devices, const EngineOptions& options)
      : pool(std::move(devices), options.limits, options.on_fault),
        residency(pool, options.limits.max_queue),
        batcher(residency, options.max_batch_rows),
        has_store(!options.store.empty()) {}

  // Returns work(device, trace) from the least loaded device, with size(device) bytes reserved.
  template <typename Result, typename Size, typename Work>
  absl::StatusOr<Result> Convert(Call& call, const Size& size, const Work& work) {
    PoolDevice& device = pool.LeastLoaded(&PoolDevice::bulk);
    Device& handle = device.bulk.handle;
    call.run().device = device.name();
    TurnQueue::Ticket turn(device.bulk);
    ABSL_RETURN_IF_ERROR(turn.Await(call));
    absl::StatusOr<Result> result;
    ABSL_RETURN_IF_ERROR(residency.Operate(device, size(handle), call, [&](Budget::Reservation&) {
      result = work(handle, call.run().trace);
      return result.status();
    }));
    return result;
  }

  absl::StatusOr<std::vector<QuantizeResult>> Quantize(const QuantizePlan& plan, Call& call) {
    const auto quantize = [&](const QuantizeCall& part) {
      return Convert<std::vector<QuantizeResult>>(
          call, [&](Device& device) { return device.QuantizeBytes(part); },
          [&](Device& device, Trace& trace) { return device.Quantize(part, trace); });
    };
    ABSL_ASSIGN_OR_RETURN(std::vector<QuantizeResult> results, plan.Run(quantize));
    for (const QuantizeResult& result : results) CountWhole(result.matrix, call);
    return results;
  }

  absl::StatusOr<ChainResult> Multiply(const GemmWork& work, Call& call) {
    call.run().device = work.lease.device->name();
    if (work.plan.m() == 0) return NoRows(work.plan);
    ABSL_ASSIGN_OR_RETURN(ChainResult result, batcher.Run(work, call));
    const Shape& shape = work.plan.y_shape;
    if (result.y.shape() == shape) return result;
    result.y = result.y.Reshaped(shape);
    if (result.indices) result.indices = result.indices->Reshaped(shape);
    return result;
  }

  // On one device.
  absl::StatusOr<ChainResult> Chain(const Limits& limits, std::span<const Layer> layers,
                                    const Tensor& x, int64_t top_k, const RowOptions& rows,
                                    bool is_final, Call& call) {
    std::vector<WeightKey> keys;
    for (size_t i = 0; i < layers.size(); ++i) {
      ABSL_RETURN_IF_ERROR(CheckLayerSize(layers[i], i, kMaxLayerWeights));
      keys.insert(keys.end(), layers[i].weights.begin(), layers[i].weights.end());
    }
    ABSL_ASSIGN_OR_RETURN(const Lease lease, weights->Acquire(keys, call));

    std::vector<LayerOptions> options;
    options.reserve(layers.size());
    auto replica = lease.replicas.begin();
    for (const Layer& layer : layers) {
      options.push_back({.options = layer.options, .nonlinearity = layer.nonlinearity});
      for (size_t i = 0; i < layer.weights.size(); ++i) {
        options.back().matrices.push_back(&(*replica++)->outline);
      }
    }
    ABSL_ASSIGN_OR_RETURN(const ChainCall plan,
                          CheckAndAdmit(limits, options, x, top_k, rows, is_final, call));
    return Multiply({lease, plan, is_final ? call.placement() : nullptr}, call);
  }

  // Top-k over the weights of `layer`, each on a device that holds it.
  absl::StatusOr<ChainResult> RankList(const Limits& limits, const Layer& layer, const Tensor& x,
                                       int64_t top_k, const RowOptions& rows, Call& call) {
    std::vector<std::string> ids = std::move(call.run().weight_ids);
    std::vector<Lease> leases;
    LayerOptions options{.options = layer.options, .nonlinearity = layer.nonlinearity};
    for (const WeightKey& key : layer.weights) {
      ABSL_ASSIGN_OR_RETURN(leases.emplace_back(), weights->Acquire({&key, 1}, call));
      ids.push_back(call.run().weight_ids.front());
      options.matrices.push_back(&leases.back().replicas.front()->outline);
    }
    call.run().weight_ids = std::move(ids);
    ABSL_ASSIGN_OR_RETURN(const ListCall list, MakeListCall(options, x, top_k, rows));
    ABSL_RETURN_IF_ERROR(
        AdmitResult(limits, "y", list.out_dtype, list.y_shape, /*with_indices=*/true, call));
    const int64_t m = list.parts.front().call.m();
    for (const Quantized* matrix : options.matrices) Count(*matrix, m, call);

    ABSL_ASSIGN_OR_RETURN(Ranking ranking, Ranking::Make(m, top_k));
    std::mutex merging;
    ABSL_RETURN_IF_ERROR(FanOut(leases, call, [&](size_t i, Call& own) -> absl::Status {
      const ListCall::Part& part = list.parts[i];
      own.run().work = static_cast<double>(m) * part.call.params.RowWork();
      ABSL_ASSIGN_OR_RETURN(const ChainResult best, Multiply({leases[i], part.call}, own));
      const std::scoped_lock lock(merging);
      ranking.Merge(best, part.first_row);
      return absl::OkStatus();
    }));
    ABSL_ASSIGN_OR_RETURN(const ChainResult best, std::move(ranking).Finish(list.out_dtype));
    return ChainResult{best.y.Reshaped(list.y_shape), best.indices->Reshaped(list.y_shape)};
  }

  DevicePool pool;
  Residency residency;
  Batcher batcher;
  const bool has_store;
  std::optional<Weights> weights;
};

absl::StatusOr<std::unique_ptr<Engine>> Engine::Open(std::vector<std::unique_ptr<Device>> devices,
                                                     const EngineOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Parts> parts, Parts::Open(std::move(devices), options));
  return std::unique_ptr<Engine>(new Engine(std::move(parts), options.limits));
}

Engine::Engine(std::vector<std::unique_ptr<Device>> devices, const Limits& limits)
    : Engine(Parts::Open(std::move(devices), {.limits = limits}).value(), limits) {}

Engine::Engine(std::unique_ptr<Parts> parts, const Limits& limits)
    : limits_(limits),
      instance_id_(RandomId()),
      parts_(std::move(parts)),
      buffers_(limits.max_buffer_bytes, limits.buffer_lease, limits.max_buffers) {}

Engine::~Engine() = default;

bool Engine::has_store() const { return parts_->has_store; }

absl::Status Engine::Preload(std::span<const std::string> names) {
  for (const std::string& name : names) {
    Call call;
    const WeightKey key{WeightKey::Kind::kName, name};
    ABSL_RETURN_IF_ERROR(Prefixed(absl::StrCat("cannot preload ", Quoted(name), ": "),
                                  parts_->weights->Acquire({&key, 1}, call).status()));
    if (parts_->residency.evictions() > 0) {
      return absl::ResourceExhaustedError(
          absl::StrCat("cannot preload ", Quoted(name),
                       " beside the weights before it; name fewer, or raise --device-budget"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<QuantizeResult>> Engine::Quantize(std::vector<Tensor> sources,
                                                             const QuantizeOptions& options,
                                                             Call& call) {
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, LeastCodeBytes(sources, options.scheme));
  ABSL_RETURN_IF_ERROR(limits_.CheckOutput("the result", bytes));
  ABSL_ASSIGN_OR_RETURN(const QuantizePlan plan, QuantizePlan::Make(std::move(sources), options));
  ABSL_RETURN_IF_ERROR(call.ExpectResult(/*elements=*/bytes / 2, bytes));
  const PlacementScope scope(call.placement());
  return parts_->Quantize(plan, call);
}

absl::StatusOr<Tensor> Engine::Dequantize(const Quantized& matrix, std::optional<DType> dtype,
                                          Call& call) {
  ABSL_ASSIGN_OR_RETURN(const DType planned, ChooseDequantizedType(matrix, dtype));
  ABSL_RETURN_IF_ERROR(AdmitResult(limits_, "the result", planned, ShapeOf(matrix),
                                   /*with_indices=*/false, call));
  CountWhole(matrix, call);
  const PlacementScope scope(call.placement());
  return DequantizeEach(matrix, planned, [&](const Quantized& one) {
    return parts_->Convert<Tensor>(
        call, [&](Device& device) { return device.DequantizeBytes(one, planned); },
        [&](Device& device, Trace& trace) { return device.Dequantize(one, planned, trace); });
  });
}

absl::StatusOr<Packed> Engine::Pack(const Quantized& matrix, std::string_view layout, Call& call) {
  CountWhole(matrix, call);
  return RunCodec("pack_", layout, call, [&] { return quantd::Pack(matrix, layout); });
}

absl::StatusOr<Unpacked> Engine::Unpack(const TensorMap& tensors, std::string_view layout,
                                        const Shape& shape, const SchemeSpec& scheme, Call& call) {
  absl::StatusOr<Unpacked> unpacked = RunCodec(
      "unpack_", layout, call, [&] { return quantd::Unpack(tensors, layout, shape, scheme); });
  if (unpacked.ok()) CountWhole(unpacked->matrix, call);
  return unpacked;
}

absl::StatusOr<ChainResult> Engine::Chain(std::span<const Layer> layers, const Tensor& x,
                                          int64_t top_k, Call& call, const RowOptions& rows) {
  // MakeChainCall knows these limits too, but only runs once the weights are loaded.
  if (layers.empty() || layers.size() > kMaxLayers) {
    return InvalidArgument("layers has ", layers.size(), " entries; give 1 to ", kMaxLayers);
  }
  if (top_k == 0 || layers.back().weights.size() <= 1) {
    return parts_->Chain(limits_, layers, x, top_k, rows, /*is_final=*/true, call);
  }
  const size_t last = layers.size() - 1;
  ABSL_RETURN_IF_ERROR(CheckLayerSize(layers[last], last, kMaxRankedWeights));
  ChainResult queries{x};
  call.run().weight_ids.clear();
  call.run().work = 0;
  if (last > 0) {
    ABSL_ASSIGN_OR_RETURN(queries, parts_->Chain(limits_, layers.first(last), x, /*top_k=*/0, {},
                                                 /*is_final=*/false, call));
  }
  return parts_->RankList(limits_, layers[last], queries.y, top_k, rows, call);
}

absl::StatusOr<ChainResult> Engine::Chain(const Quantized& matrix, const Tensor& x,
                                          const GemmOptions& options, int64_t top_k, Call& call,
                                          const RowOptions& rows) {
  const LayerOptions layer{{&matrix}, options};
  ABSL_ASSIGN_OR_RETURN(const ChainCall plan, CheckAndAdmit(limits_, {&layer, 1}, x, top_k, rows,
                                                            /*is_final=*/true, call));
  Lease lease{&parts_->pool.LeastLoaded(&PoolDevice::quick)};
  if (plan.m() > 0) {
    ABSL_ASSIGN_OR_RETURN(lease, parts_->residency.Borrow(*lease.device, matrix, call));
  }
  return parts_->Multiply({lease, plan, call.placement()}, call);
}

absl::StatusOr<Weight> Engine::CreateWeight(std::span<const Quantized> blocks,
                                            const WeightOptions& options, Call& call) {
  if (blocks.empty()) return InvalidArgument("blocks is empty; give at least one matrix");
  StackedExtents stacked;
  int64_t code_bytes = 0;
  for (const Quantized& block : blocks) {
    stacked.Add(ShapeOf(block));
    code_bytes += block.codes.size_bytes();
    CountWhole(block, call);
  }
  ABSL_RETURN_IF_ERROR(limits_.CheckTensor("the weight", code_bytes));
  ABSL_RETURN_IF_ERROR(
      parts_->weights->Check(options, "options.", stacked.experts, stacked.n, code_bytes, call));
  return parts_->weights->Create(
      options, SizeBytes(blocks), [&] { return StackRows(blocks); }, /*losses=*/{}, call);
}

absl::StatusOr<Weight> Engine::QuantizeAndKeep(std::vector<Tensor> sources,
                                               const QuantizeOptions& options,
                                               const WeightOptions& keep, Call& call) {
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, LeastCodeBytes(sources, options.scheme));
  ABSL_RETURN_IF_ERROR(limits_.CheckTensor("the weight", bytes));
  ABSL_ASSIGN_OR_RETURN(const QuantizePlan plan, QuantizePlan::Make(sources, options));
  StackedExtents stacked;
  for (size_t i = 0; i < sources.size(); ++i) {
    const Shape& shape = sources[i].shape();
    const Shape& first = sources.front().shape();
    if (!std::equal(shape.begin() + 1, shape.end(), first.begin() + 1)) {
      const bool has_experts = first.size() == 3;
      return InvalidArgument(
          "sources[", i, "].shape is ", ShapeText(shape), ", but keep stacks the sources by ",
          has_experts ? "experts" : "rows", "; give them all ",
          has_experts ? absl::StrCat("N = ", first[1], " and ") : "", "K = ", first.back());
    }
    stacked.Add(shape);
  }
  ABSL_RETURN_IF_ERROR(
      parts_->weights->Check(keep, "keep.", stacked.experts, stacked.n, bytes, call));

  std::vector<Quantized> blocks;
  std::vector<QuantizeLoss> losses;
  std::string note;
  {
    // Holds the place of the result until its exact size is known.
    ABSL_ASSIGN_OR_RETURN(const auto share, parts_->weights->ReserveAwaited(bytes, call));
    ABSL_ASSIGN_OR_RETURN(std::vector<QuantizeResult> results, parts_->Quantize(plan, call));
    for (QuantizeResult& result : results) {
      blocks.push_back(std::move(result.matrix));
      losses.push_back(result.loss);
      note = result.note;
    }
  }
  const auto stack = [&]() -> absl::StatusOr<Quantized> {
    const std::vector<Quantized> parts = std::move(blocks);
    return parts.size() == 1 ? parts.front() : StackRows(parts);
  };
  const std::string kernel = call.run().trace.kernel;
  absl::StatusOr<Weight> weight =
      parts_->weights->Create(keep, SizeBytes(blocks), stack, std::move(losses), call);
  call.run().trace.kernel = kernel;
  if (weight.ok()) weight->note = note;
  return weight;
}

absl::StatusOr<std::optional<Weight>> Engine::FindRepeated(const std::string& request_id,
                                                           Call& call) {
  if (request_id.empty()) return std::nullopt;
  ABSL_ASSIGN_OR_RETURN(const std::optional<WeightInfo> info,
                        parts_->weights->FindRepeated(request_id, call));
  if (!info) return std::nullopt;
  Weight weight = parts_->weights->Describe(*info);
  call.run().device = weight.devices.empty() ? "host" : weight.devices.front();
  return weight;
}

absl::StatusOr<Weight> Engine::GetWeight(WeightKey key, Call& call) {
  ABSL_ASSIGN_OR_RETURN(const EntryRef entry, parts_->weights->Find(key, call));
  return parts_->weights->Describe(entry->info);
}

absl::StatusOr<std::pair<Weight, WeightTensors>> Engine::GetTensors(WeightKey key, Call& call) {
  return parts_->weights->Read(key, call);
}

absl::StatusOr<Mapping> Engine::Map(WeightKey key, std::string_view sharing_key, Call& call) {
  return parts_->weights->Map(key, sharing_key, call);
}

// A token is the id after which to go on, a dot, and the engine that gave it.
absl::StatusOr<WeightPage> Engine::ListWeights(std::string_view token, size_t size, Call& call) {
  const auto [id, giver] = std::pair<std::string, std::string_view>(absl::StrSplit(token, '.'));
  if (!token.empty() && !store::IsId(id)) {
    return InvalidArgument("page_token is ", Quoted(token),
                           "; use the next_page_token of the previous page, or leave it empty");
  }
  ABSL_ASSIGN_OR_RETURN(std::vector<WeightInfo> infos,
                        parts_->weights->ListAfter(id, size + 1, giver == instance_id_, call));
  WeightPage page;
  if (infos.size() > size) {
    infos.pop_back();
    page.next_token = absl::StrCat(store::LastIdOf(infos.back()), ".", instance_id_);
  }
  page.weights.reserve(infos.size());
  for (const WeightInfo& info : infos) page.weights.push_back(parts_->weights->Describe(info));
  return page;
}

absl::Status Engine::DeleteWeight(WeightKey key, Call& call) {
  return parts_->weights->Delete(key, call);
}

WeightUsage Engine::WeightUsageOf(const Tenant& tenant) const {
  return parts_->weights->catalog().ledger().UsageOf(tenant.owner);
}

Stats Engine::stats() const {
  const Catalog& catalog = parts_->weights->catalog();
  Stats stats{.weights = catalog.count(),
              .weight_bytes = catalog.host_bytes(),
              .buffers = static_cast<int64_t>(buffers_.count()),
              .buffer_bytes = static_cast<int64_t>(buffers_.used_bytes()),
              .weight_misses = parts_->weights->misses(),
              .weight_evictions = parts_->residency.evictions(),
              .store_errors = catalog.store_errors(),
              .buffers_expired = buffers_.expired()};
  for (const PoolDevice& device : parts_->pool.devices()) {
    stats.devices.push_back({.info = &device.device->info(),
                             .queue_depth = device.depth(),
                             .memory_used_bytes = device.device->memory_used_bytes(),
                             .budget_bytes = static_cast<int64_t>(device.weights.capacity()),
                             .budget_used_bytes = static_cast<int64_t>(device.weights.used()),
                             .healthy = device.healthy});
  }
  return stats;
}

}  // namespace quantd::engine
