// The GPU's part of weight.h for a build without CUDA.

#include "formats/status.h"
#include "library/weight.h"

namespace quantd::library {
namespace {

absl::Status NoCuda(int ordinal) {
  return absl::FailedPreconditionError(
      absl::StrCat("device is GPU ", ordinal,
                   ", but this library was built without CUDA; use the CPU, or another build"));
}

}  // namespace

int UsableGpuCount() { return 0; }

absl::StatusOr<WeightRef> LoadOnGpu(int ordinal, const Quantized& /*matrix*/,
                                    const std::optional<Tensor>& /*bias*/) {
  return NoCuda(ordinal);
}

absl::StatusOr<WeightRef> MapOnGpu(int ordinal, const MapRequest& /*request*/) {
  return NoCuda(ordinal);
}

absl::StatusOr<WeightRef> StackOnGpu(std::span<const WeightRef> parts,
                                     const Quantized& /*outline*/) {
  return NoCuda(parts.front()->device());
}

}  // namespace quantd::library
