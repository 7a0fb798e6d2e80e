// What to do with each tensor of a checkpoint. Pure functions of its names, types and shapes.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/family.h"
#include "client/cpp/types.h"
#include "formats/safetensors.h"

namespace quantd::checkpoint {

// Why a tensor stays as it is by default, whatever the scheme; empty for linear layers.
std::string ReasonToKeep(std::string_view name, const Matrices& found);

// Whether a shell pattern matches a run of the dotted parts of `name`: "q_proj", "layers.0" and
// "layers.*.mlp" all match something of "model.layers.0.mlp.q_proj.weight".
bool Matches(std::string_view pattern, std::string_view name);

// What the user asked for.
struct Request {
  client::QuantizeOptions options;
  std::string layout;
  // If there are any, only what they match is quantized. One that ends in the very name of a layer
  // that is kept by default, such as "lm_head", takes that too.
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  bool static_inputs = false;
  bool has_statistics = false;
};

// A tensor to keep, or matrices to quantize in one call so that they share a tensor scale.
struct Step {
  std::string tensor;
  std::string reason_to_keep;
  std::vector<Matrix> matrices;
  client::QuantizeOptions options;
};

struct Plan {
  std::string layout;
  int64_t group_size = 0;
  bool static_inputs = false;
  std::vector<Step> steps;         // With layer 2 before layer 10.
  std::vector<std::string> notes;  // Choices that the user may not expect.
};

// Settles what the request leaves open: the layout, the method, the group size, the type of the
// scales and the zero points. Fails if the layout cannot hold the scheme, statistics are needed and
// absent, a pattern matches nothing, or nothing would be quantized.
absl::StatusOr<Plan> MakePlan(const SafetensorsEntries& entries, const Architecture& architecture,
                              const Request& request);

}  // namespace quantd::checkpoint
