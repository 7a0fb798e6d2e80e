// One layout: what it holds, and the two directions. Each family's file fills in its rows.

#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/layouts/arrangement.h"
#include "formats/layouts/capacity.h"
#include "formats/layouts/layout.h"

namespace quantd::layouts {

class Source;

struct Codec {
  std::string_view name;
  std::vector<Capacity> holds;
  // The matrix has been through Fit.
  absl::Status (*pack)(const Quantized& matrix, TensorMap& out);
  // The caller makes the result canonical, and validates it.
  absl::StatusOr<Quantized> (*unpack)(Source& in);

  // Null if the layout does not hold `preset`.
  const Capacity* CapacityFor(Preset preset) const;
};

std::vector<Codec> AwqAndGptqCodecs();
std::vector<Codec> CompressedTensorsCodecs();
std::vector<Codec> MarlinCodecs();
std::vector<Codec> FastDeployCodecs();
std::vector<Codec> Fp8Codecs();
std::vector<Codec> Mxfp4Codecs();
std::vector<Codec> Nvfp4Codecs();
std::vector<Codec> SparseCodecs();

// Adds a tensor to a packed set.
absl::Status Put(const Arrangement& arrangement, const Tensor& plain, TensorMap& out);
absl::Status PutScalar(std::string_view name, Shape shape, float value, TensorMap& out);

}  // namespace quantd::layouts
