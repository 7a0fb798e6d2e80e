// The operations of the service, free of gRPC and protobuf.

#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "devices/device.h"
#include "formats/layouts/layout.h"
#include "server/engine/buffer_table.h"
#include "server/engine/call.h"
#include "server/engine/limits.h"
#include "server/engine/weight.h"

namespace quantd::engine {

struct EngineOptions {
  Limits limits;
  // Waiting Gemm calls are merged up to this many rows, or as many as the device allows; 0 for not
  // at all.
  int64_t max_batch_rows = 32;
  // The directory that keeps the weights. If empty, they live in memory and are never evicted.
  std::string store;
  // What another daemon replaces or deletes in the store takes effect here within this time.
  std::chrono::duration<double> store_refresh = std::chrono::seconds(1);
  // Called once, on any thread, when a device is lost. It must not block. From then on, every call
  // that needs a device is Unavailable.
  std::function<void(const absl::Status&)> on_fault;
};

inline constexpr int kMaxRankedWeights = 256;

// One layer of a chain; ops/chain_call.h has its meaning.
struct Layer {
  absl::InlinedVector<WeightKey, 1> weights;
  GemmOptions options;
  Nonlinearity nonlinearity = Nonlinearity::kNone;
};

// A chain that is yet to run. Different threads may use it, one after the other. The base class
// leaves all to Finish, which calls `run`.
class PendingChain {
 public:
  using Run = std::function<absl::StatusOr<ChainResult>()>;

  explicit PendingChain(Run run = nullptr) : run_(std::move(run)) {}
  virtual ~PendingChain() = default;

  // Joins its device's queue, and is true if it has to wait there. It needs no thread for that:
  // `on_due` is called, on any thread and perhaps late, when Finish has something to do. It must
  // not block. Finish must follow in any case, and within kGiveUpPoll to notice a caller who gives
  // up.
  virtual bool Join(std::function<void()>&& /*on_due*/) { return false; }
  // Whether Finish will not block.
  virtual bool is_done() const { return false; }
  virtual absl::StatusOr<ChainResult> Finish() { return run_(); }

 private:
  const Run run_;
};

struct DeviceStats {
  const DeviceInfo* info = nullptr;
  int queue_depth = 0;  // Calls that run or wait.
  int64_t memory_used_bytes = 0;
  int64_t budget_bytes = 0;  // For weights.
  int64_t budget_used_bytes = 0;
  bool healthy = true;
};

struct Stats {
  int64_t weights = 0;       // With a store, its files.
  int64_t weight_bytes = 0;  // Plain forms in host memory. A store keeps none for long.
  int64_t buffers = 0;
  int64_t buffer_bytes = 0;
  // Counted since the start.
  int64_t weight_misses = 0;  // Loads for a call, however many calls waited for each.
  int64_t weight_evictions = 0;
  int64_t store_errors = 0;
  int64_t buffers_expired = 0;
  std::vector<DeviceStats> devices;
};

// Checks each request against the limits, runs it on a device, and records in the call where and
// how long. Every method blocks, and an idle device runs the call on the thread that brought it.
// Matrices must have passed Validate; everything else is checked here, before memory is taken.
// Weights keep no memory of the inputs, but the results of Pack and Unpack may share it. Those of
// Quantize and Chain must not outlive the engine. Thread-safe.
class Engine {
 public:
  static absl::StatusOr<std::unique_ptr<Engine>> Open(std::vector<std::unique_ptr<Device>> devices,
                                                      const EngineOptions& options);
  // Without a store, which cannot fail.
  Engine(std::vector<std::unique_ptr<Device>> devices, const Limits& limits);
  ~Engine();

  // Brings stored weights onto devices. It fails if one is absent, or if they do not all fit.
  absl::Status Preload(std::span<const std::string> names);

  absl::StatusOr<std::vector<QuantizeResult>> Quantize(std::vector<Tensor> sources,
                                                       const QuantizeOptions& options, Call& call);
  absl::StatusOr<Tensor> Dequantize(const Quantized& matrix, std::optional<DType> dtype,
                                    Call& call);

  // Layout codecs run on the host, and wait for no device.
  static absl::StatusOr<Packed> Pack(const Quantized& matrix, std::string_view layout, Call& call);
  static absl::StatusOr<Unpacked> Unpack(const TensorMap& tensors, std::string_view layout,
                                         const Shape& shape, const SchemeSpec& scheme, Call& call);

  // Runs on one device, to which weights from others are copied. `top_k` is 0 for none. With it,
  // the last layer may have up to kMaxRankedWeights, and each is ranked where it lies.
  absl::StatusOr<ChainResult> Chain(std::span<const Layer> layers, const Tensor& x, int64_t top_k,
                                    Call& call, const RowOptions& rows = {});
  // The same in two steps. `call`, the keys' text and the tensors' memory must outlive the result.
  absl::StatusOr<std::unique_ptr<PendingChain>> BeginChain(std::span<const Layer> layers,
                                                           const Tensor& x, int64_t top_k,
                                                           Call& call, const RowOptions& rows = {});
  // The same as Chain for one layer whose matrix is loaded for this call alone.
  absl::StatusOr<ChainResult> Chain(const Quantized& matrix, const Tensor& x,
                                    const GemmOptions& options, int64_t top_k, Call& call,
                                    const RowOptions& rows = {});

  // Both return once the weight is on its devices and, with a store, durable.
  absl::StatusOr<Weight> CreateWeight(std::span<const Quantized> blocks,
                                      const WeightOptions& options, Call& call);
  // Quantizes, and makes the results the row blocks of a new weight.
  absl::StatusOr<Weight> QuantizeAndKeep(std::vector<Tensor> sources,
                                         const QuantizeOptions& options, const WeightOptions& keep,
                                         Call& call);
  // The live weight that an earlier create with this request id made.
  absl::StatusOr<std::optional<Weight>> FindRepeated(const std::string& request_id, Call& call);

  absl::StatusOr<Weight> GetWeight(WeightKey key, Call& call);
  // With its description, since a name may have another holder a moment later.
  absl::StatusOr<std::pair<Weight, WeightTensors>> GetTensors(WeightKey key, Call& call);
  // For a process with that DeviceInfo::sharing_key. The weight is loaded on its device if need be.
  absl::StatusOr<Mapping> Map(WeightKey key, std::string_view sharing_key, Call& call);
  // Up to `size` weights in the order of their ids. `token` is empty, or that of the page before.
  absl::StatusOr<WeightPage> ListWeights(std::string_view token, size_t size, Call& call);
  // Calls that hold the weight finish normally.
  absl::Status DeleteWeight(WeightKey key, Call& call);

  const Limits& limits() const { return limits_; }
  bool has_store() const;
  // Random, so that no two engines have the same.
  const std::string& instance_id() const { return instance_id_; }
  BufferTable& buffers() { return buffers_; }
  Stats stats() const;
  // Waits for no store, and so may lag behind other daemons' changes by half a minute.
  WeightUsage WeightUsageOf(const Tenant& tenant) const;

 private:
  struct Parts;

  Engine(std::unique_ptr<Parts> parts, const Limits& limits);

  const Limits limits_;
  const std::string instance_id_;
  const std::unique_ptr<Parts> parts_;
  BufferTable buffers_;
};

}  // namespace quantd::engine
