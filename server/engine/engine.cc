#include "server/engine/engine.h"

#include <utility>

#include "absl/strings/str_split.h"
#include "formats/experts.h"
#include "formats/presets.h"
#include "formats/stack.h"
#include "formats/status.h"
#include "ops/quantize_experts.h"
#include "server/engine/admission.h"
#include "server/engine/chains.h"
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

void CountWhole(const Quantized& matrix, Call& call) { Count(matrix, MatrixCount(matrix), call); }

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
    parts->chains.emplace(*parts->weights, parts->residency, parts->pool, options);
    return parts;
  }

  Parts(std::vector<std::unique_ptr<Device>> devices, const EngineOptions& options)
      : pool(std::move(devices), options.limits, options.on_fault),
        residency(pool, options.limits.max_queue),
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

  DevicePool pool;
  Residency residency;
  const bool has_store;
  std::optional<Weights> weights;
  std::optional<Chains> chains;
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
  // What one device has pinned, all can reach.
  Placement* own = call.placement();
  const PlacementScope scope(own != nullptr ? own : &parts_->pool.devices().front().results);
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

absl::StatusOr<std::unique_ptr<PendingChain>> Engine::BeginChain(std::span<const Layer> layers,
                                                                 const Tensor& x, int64_t top_k,
                                                                 Call& call,
                                                                 const RowOptions& rows) {
  return parts_->chains->Begin(layers, x, top_k, rows, call);
}

absl::StatusOr<ChainResult> Engine::Chain(std::span<const Layer> layers, const Tensor& x,
                                          int64_t top_k, Call& call, const RowOptions& rows) {
  ABSL_ASSIGN_OR_RETURN(const auto pending, BeginChain(layers, x, top_k, call, rows));
  return pending->Finish();
}

absl::StatusOr<ChainResult> Engine::Chain(const Quantized& matrix, const Tensor& x,
                                          const GemmOptions& options, int64_t top_k, Call& call,
                                          const RowOptions& rows) {
  return parts_->chains->Run(matrix, x, options, top_k, rows, call);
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
