// What to do with each tensor of a checkpoint. Pure functions of its names, types and shapes.

#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/loaders.h"
#include "client/checkpoint/matrices.h"
#include "client/cpp/types.h"
#include "formats/safetensors.h"

namespace quantd::checkpoint {

// Another scheme for the layers that match a pattern.
struct Override {
  std::string pattern;
  std::string scheme;
  int group_size = 0;  // 0 has one chosen.
  bool adds_zero_points = false;

  auto operator<=>(const Override&) const = default;
};

// What the user asked for.
struct Request {
  client::QuantizeOptions options;
  std::string layout;
  // If there are any, only what they match is quantized. One that ends in the very name of a layer
  // that is kept by default, such as "lm_head", takes that too.
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  std::vector<Override> overrides;  // The last one that matches holds.
  double bits = 0;                  // For each weight on average; 0 is no budget.
  std::map<std::string, Override>
      choices;  // What the budget buys, by tensor. Overrides come first.
  bool static_inputs = false;
  bool scales_cache = false;  // The key-value cache is to be in e4m3.
  bool has_statistics = false;
  bool calibrates = false;
  // Whether either has seen a matrix's inputs. If this is empty, they have seen all.
  std::function<bool(const Matrix&)> is_reached;
  // For a matrix that is reached and that CanScaleByToken: as HasOutliers.
  std::function<bool(const Matrix&)> has_outliers;
  bool is_whole_model = false;   // A lone file may hold any tensors.
  std::optional<Loader> loader;  // None for all of them.

  bool has_data() const { return has_statistics || calibrates; }
};

// What becomes of a tensor: it stays, or its matrices are quantized.
struct Step {
  std::string tensor;
  std::string reason_to_keep;
  std::vector<Matrix> matrices;
  std::optional<Stack> stack;  // If it holds the experts of a block.
  client::QuantizeOptions options;
  Form form;  // Of each of its matrices, once quantized.

  bool stays() const { return !reason_to_keep.empty(); }
};

struct Plan {
  std::string layout;
  int64_t group_size = 0;  // Of the layers without an override.
  bool static_inputs = false;
  std::vector<Step> steps;         // With layer 2 before layer 10.
  std::vector<std::string> notes;  // Choices that the user may not expect.
};

// Whether a static scale for its inputs may give way to one for each token. Floats need none, and
// loaders take all experts by one scheme.
bool CanScaleByToken(const Form& form, const Matrix& matrix);

// Settles what the request leaves open: the layout, the method, the group size, the type of the
// scales and the zero points. Fails if the layout cannot hold the scheme, statistics are needed and
// absent, a pattern matches nothing, or little or nothing would be quantized.
absl::StatusOr<Plan> MakePlan(const SafetensorsEntries& entries, const Architecture& architecture,
                              const Request& request);

}  // namespace quantd::checkpoint
