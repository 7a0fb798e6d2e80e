// What to do with each tensor of a checkpoint. Pure functions of its names, types and shapes.

#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/types.h"
#include "formats/safetensors.h"

namespace quantd::checkpoint {

// Why the tensor should stay as it is, whatever the scheme; empty for the weight of a linear layer.
std::string ReasonToKeep(std::string_view name, const SafetensorsEntry& entry);

// "a.b." for "a.b.weight": what the names of a layer's tensors start with.
std::string_view LayerPrefix(std::string_view weight_name);

struct Step {
  std::string name;
  std::string reason_to_keep;       // Empty if it is to be quantized,
  client::QuantizeOptions options;  // and then how.
};

struct Plan {
  std::string layout;
  std::vector<Step> steps;         // One for each tensor, with layer 2 before layer 10.
  std::vector<std::string> notes;  // Choices that the user may not expect.
};

// Settles what `asked` and `layout` leave open: the layout, the group size, the type of the scales
// and the zero points. Fails if the layout cannot hold the scheme, or nothing would be quantized.
absl::StatusOr<Plan> MakePlan(const SafetensorsEntries& entries,
                              const client::QuantizeOptions& asked, std::string_view layout);

}  // namespace quantd::checkpoint
