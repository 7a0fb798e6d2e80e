#include "client/cpp/replies.h"

#include <algorithm>

#include "formats/status.h"
#include "wire/wire.h"

namespace quantd::client {

std::vector<QuantizeLoss> LossesOf(const v1::QuantizeResponse& reply) {
  std::vector<QuantizeLoss> losses;
  for (const v1::QuantizeResult& result : reply.results()) {
    const v1::QuantizeLoss& loss = result.loss();
    losses.push_back({loss.relative_rms_error(), loss.max_abs_error(), loss.dropped_nonzeros(),
                      loss.source_norm()});
  }
  return losses;
}

absl::StatusOr<Weight> FromProto(const v1::Weight& message) {
  const int rank = message.shape_size();
  if (rank != 2 && rank != 3) return absl::InternalError("the reply's weight has no [N, K]");
  Weight weight{.id = message.id(),
                .name = message.name(),
                .n = message.shape(rank - 2),
                .k = message.shape(rank - 1),
                .has_bias = message.has_bias(),
                .size_bytes = static_cast<int64_t>(message.size_bytes()),
                .devices = ToVector(message.devices()),
                .replicas = std::max(message.replicas(), 1),
                .experts = rank == 3 ? message.shape(0) : 0};
  weight.create_time += std::chrono::seconds(message.create_time().seconds()) +
                        std::chrono::microseconds(message.create_time().nanos() / 1000);
  ABSL_ASSIGN_OR_RETURN(const SchemeSpec spec, wire::FromProto(message.scheme()));
  ABSL_ASSIGN_OR_RETURN(weight.scheme, ResolveScheme(spec, weight.n, weight.k));
  return weight;
}

ServerInfo FromProto(const v1::GetServerInfoResponse& reply) {
  const v1::Limits& limits = reply.limits();
  ServerInfo info{.version = reply.version(),
                  .max_message_bytes = static_cast<int64_t>(limits.max_message_bytes()),
                  .max_tensor_bytes = static_cast<int64_t>(limits.max_tensor_bytes()),
                  .max_buffer_bytes = static_cast<int64_t>(limits.max_buffer_bytes()),
                  .max_name_bytes = limits.max_name_bytes(),
                  .max_output_bytes = static_cast<int64_t>(limits.max_output_bytes()),
                  .buffer_lease_seconds = limits.buffer_lease_seconds(),
                  .has_store = reply.has_store(),
                  .instance_id = reply.instance_id()};
  for (const v1::DeviceInfo& device : reply.devices()) {
    info.devices.push_back(
        {device.name(), device.model(), device.compute_capability(), device.kernel_capability(),
         static_cast<int64_t>(device.memory_total_bytes()),
         static_cast<int64_t>(device.memory_used_bytes()), ToVector(device.disabled_kernels()),
         static_cast<int64_t>(device.memory_budget_bytes())});
  }
  for (const v1::SchemeInfo& scheme : reply.schemes()) {
    std::vector<Sparsity> sparsities;
    for (int i = 0; i < scheme.sparsities_size(); ++i) {
      const absl::StatusOr<Sparsity> sparsity = wire::FromProto(scheme.sparsities(i));
      if (sparsity.ok()) sparsities.push_back(*sparsity);
    }
    info.schemes.push_back({scheme.name(), scheme.codes(), scheme.activations(),
                            ToVector(scheme.group_sizes()), sparsities, ToVector(scheme.rules()),
                            ToVector(scheme.layouts())});
  }
  for (const v1::KernelSupport& kernel : reply.kernels()) {
    const absl::StatusOr<Sparsity> sparsity = wire::FromProto(kernel.sparsity());
    if (!sparsity.ok()) continue;
    info.kernels.push_back({kernel.scheme(), *sparsity, kernel.compute_capability(),
                            kernel.kernel(), kernel.native(), kernel.run_on_hardware()});
  }
  return info;
}

}  // namespace quantd::client
