// Conversion between the plain form and the layouts of other tools.

#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/presets.h"
#include "formats/quantized.h"

namespace quantd {

namespace layouts {
struct Capacity;
}  // namespace layouts

using TensorMap = std::map<std::string, Tensor, std::less<>>;

// The results may share memory with the inputs. `notes` are sentences for the caller.
struct Packed {
  TensorMap tensors;
  std::vector<std::string> notes;
};
struct Unpacked {
  Quantized matrix;
  std::vector<std::string> notes;
};

// Never changes a value: where `layout` cannot hold `matrix` exactly, the error names one that can.
// With experts, every tensor gets their axis in front.
absl::StatusOr<Packed> Pack(const Quantized& matrix, std::string_view layout);

// `tensors` are untrusted; the result has passed Validate. `shape` is empty, [N, K], or
// [E, N, K] for tensors that have a leading axis of experts. What `shape` and `scheme` set settles
// ambiguities and is checked against the tensors.
absl::StatusOr<Unpacked> Unpack(const TensorMap& tensors, std::string_view layout,
                                const Shape& shape, const SchemeSpec& scheme);

// The layouts that can hold some matrices of `preset`.
std::vector<std::string_view> LayoutsOf(Preset preset);
// Which of them `layout` holds; null if none.
const layouts::Capacity* CapacityOf(std::string_view layout, Preset preset);

}  // namespace quantd
