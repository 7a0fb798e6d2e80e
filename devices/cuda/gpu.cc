#include "devices/cuda/gpu.h"

#include "formats/status.h"

namespace quantd::cuda {

absl::StatusOr<Gpu> Gpu::Open(int ordinal, int force_capability, bool uses_memory_pools) {
  Gpu gpu;
  ABSL_ASSIGN_OR_RETURN(gpu.caps, GpuCaps::Of(ordinal, force_capability));
  ABSL_ASSIGN_OR_RETURN(gpu.context,
                        Context::Create(ordinal, uses_memory_pools && gpu.caps.has_memory_pools));
  ABSL_ASSIGN_OR_RETURN(gpu.counter_memory, gpu.context->AllocateZeros(gpu.caps.counter_bytes()));
  return gpu;
}

absl::StatusOr<Gpu> Gpu::NewStream() const {
  Gpu stream{.caps = caps};
  ABSL_ASSIGN_OR_RETURN(stream.context, context->NewStream());
  ABSL_ASSIGN_OR_RETURN(stream.counter_memory, stream.context->AllocateZeros(caps.counter_bytes()));
  return stream;
}

}  // namespace quantd::cuda
