// What stands behind a quantd_weight, on either kind of device.

#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "formats/quantized.h"
#include "ops/chain_call.h"
#include "ops/strided.h"
#include "wire/packets.h"

namespace quantd::library {

class Weight;

// A checked quantd_gemm_args or quantd_moe_args. The elements of chain.x must not be read, and the
// chain has none of the other tensors.
struct Call {
  absl::InlinedVector<const Weight*, 2> weights;  // One for each layer, all of one device.
  absl::InlinedVector<LayerOptions, 2> layers;
  ChainCall chain;
  Strided x;
  Strided y;
  std::optional<Strided> bias;  // Only with one layer.
  std::optional<Strided> indices;
  std::optional<Strided> expert_ids;
  std::optional<Strided> expert_weights;
  std::optional<Strided> mask;
  std::span<std::byte> workspace;
  void* stream = nullptr;
};

using WeightRef = std::shared_ptr<const Weight>;

// Immutable.
class Weight {
 public:
  Weight(Quantized outline, int device, std::string kernel)
      : outline_(std::move(outline)), device_(device), kernel_(std::move(kernel)) {}
  virtual ~Weight() = default;

  // Its tensors must not be read.
  const Quantized& outline() const { return outline_; }
  int device() const { return device_; }
  const std::string& kernel() const { return kernel_; }

  // `call` has at least one row, and this is its first weight.
  virtual absl::StatusOr<int64_t> WorkspaceBytes(const Call& /*call*/) const { return 0; }
  virtual absl::Status Run(const Call& call) const = 0;
  virtual absl::Status Wait() const { return absl::OkStatus(); }

 private:
  Quantized outline_;
  int device_;
  std::string kernel_;
};

// `matrix` is valid, and `bias` comes from WidenBias. Neither is used afterwards.
absl::StatusOr<WeightRef> LoadOnCpu(const Quantized& matrix, const std::optional<Tensor>& bias);
absl::StatusOr<WeightRef> LoadOnGpu(int ordinal, const Quantized& matrix,
                                    const std::optional<Tensor>& bias);

// `parts` are of that device, and agree in scheme, K and input scale. `outline` is the stack's.
absl::StatusOr<WeightRef> StackOnCpu(std::span<const WeightRef> parts, const Quantized& outline);
absl::StatusOr<WeightRef> StackOnGpu(std::span<const WeightRef> parts, const Quantized& outline);

struct MapRequest {
  std::string local_socket;
  std::string token;
  std::string weight_id;
  wire::Deadline deadline;
};
absl::StatusOr<WeightRef> MapOnGpu(int ordinal, const MapRequest& request);

int UsableGpuCount();

}  // namespace quantd::library
