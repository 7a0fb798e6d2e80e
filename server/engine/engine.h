// The operations of the service, free of gRPC and protobuf.

#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/layouts/layout.h"
#include "kernels/device.h"
#include "server/engine/buffer_table.h"
#include "server/engine/call.h"
#include "server/engine/device_pool.h"
#include "server/engine/limits.h"
#include "server/engine/weight_table.h"

namespace quantd::engine {

// As the caller spelled them; quantd.v1.WeightOptions documents the fields.
struct WeightOptions {
  std::string name;
  std::optional<Tensor> bias;
  std::string request_id;
};

// Checks each request against the limits, runs it on a device, and records in the call where and
// how long. Matrices must have passed Validate; everything else is checked here, before memory is
// taken. Weights keep no memory of the inputs, but the results of Pack and Unpack may share it.
// Thread-safe. It must outlive every lease on its weights.
class Engine {
 public:
  Engine(std::vector<std::unique_ptr<Device>> devices, const Limits& limits);

  absl::StatusOr<std::vector<QuantizeResult>> Quantize(std::vector<Tensor> sources,
                                                       const QuantizeOptions& options, Call& call);
  // Quantizes, and makes the results the row blocks of a new weight.
  absl::StatusOr<WeightLease> QuantizeAndKeep(std::vector<Tensor> sources,
                                              const QuantizeOptions& options,
                                              const WeightOptions& keep, Call& call);
  absl::StatusOr<WeightLease> CreateWeight(std::span<const Quantized> blocks,
                                           const WeightOptions& options, Call& call);

  absl::StatusOr<Tensor> Dequantize(const Quantized& matrix, std::optional<DType> dtype,
                                    Call& call);

  absl::StatusOr<Tensor> Gemm(const Weight& weight, const Tensor& x, const GemmOptions& options,
                              Call& call);
  // Loads `matrix` for this call alone.
  absl::StatusOr<Tensor> Gemm(const Quantized& matrix, const Tensor& x, const GemmOptions& options,
                              Call& call);

  // Layout codecs run on the host, and wait for no device.
  static absl::StatusOr<Packed> Pack(const Quantized& matrix, std::string_view layout, Call& call);
  static absl::StatusOr<Unpacked> Unpack(const TensorMap& tensors, std::string_view layout,
                                         const Shape& shape, const SchemeSpec& scheme, Call& call);

  const Limits& limits() const { return limits_; }
  const DevicePool& pool() const { return pool_; }
  WeightTable& weights() { return weights_; }
  const WeightTable& weights() const { return weights_; }
  BufferTable& buffers() { return buffers_; }
  const BufferTable& buffers() const { return buffers_; }

 private:
  absl::Status AdmitResult(std::string_view field, DType dtype, const Shape& shape,
                           Call& call) const;
  // Runs on `resident`, or if that is null loads `matrix` first.
  absl::StatusOr<Tensor> Multiply(DeviceQueue& queue, const Quantized& matrix,
                                  const ResidentWeight* resident, const Tensor& x,
                                  const GemmOptions& options, Call& call) const;
  absl::StatusOr<WeightLease> Publish(Weight weight, const WeightOptions& options, Call& call);

  const Limits limits_;
  DevicePool pool_;  // Before the weights, which must go first.
  WeightTable weights_;
  BufferTable buffers_;
};

}  // namespace quantd::engine
