#include "formats/layouts/codec.h"

#include <algorithm>
#include <utility>

#include "formats/status.h"

namespace quantd::layouts {

const Capacity* Codec::CapacityFor(Preset preset) const {
  const auto found = std::ranges::find(holds, preset, &Capacity::preset);
  return found == holds.end() ? nullptr : &*found;
}

absl::Status Put(const Arrangement& arrangement, const Tensor& plain, TensorMap& out) {
  ABSL_ASSIGN_OR_RETURN(out[std::string(arrangement.name)], Scatter(arrangement, plain));
  return absl::OkStatus();
}

absl::Status PutScalar(std::string_view name, Shape shape, float value, TensorMap& out) {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Zeros(DType::kFloat32, std::move(shape)));
  *tensor.mutable_data<float>() = value;
  out.emplace(name, std::move(tensor));
  return absl::OkStatus();
}

}  // namespace quantd::layouts
