// Joining the matrices of a block's experts into the two weights that Moe takes.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/stored.h"
#include "formats/quantized.h"

namespace quantd::checkpoint {

// One matrix of one expert.
struct ExpertMatrix {
  std::string experts;  // The block's, such as "layers.3.mlp.experts"; empty if it is no expert's.
  int64_t expert = 0;
  std::string part;  // Such as "up_proj". "gate_up_proj" has both, and "w13" has them by turns.
  int64_t n = 0;
  int64_t k = 0;
  bool has_bias = false;
  const StoredLayer* stored = nullptr;  // Null for floats.
};

// One weight: for each expert, the members whose rows it has, with the gate first.
struct Projection {
  std::string experts;
  std::string part;  // "gate_up_proj", "up_proj" or "down_proj".
  bool is_interleaved = false;
  std::vector<std::vector<size_t>> members;
};

struct Joining {
  std::vector<Projection> projections;  // For each block that can be joined: up, and then down.
  std::vector<std::string> notes;       // Why the others cannot.
};

absl::StatusOr<Joining> PlanJoining(const Checkpoint& source,
                                    std::span<const ExpertMatrix> members);

// One expert's rows of weights or biases from those of its members, with the gates first.
absl::StatusOr<Tensor> JoinRows(const Projection& projection, std::span<const Tensor> members);
absl::StatusOr<Quantized> JoinRows(const Projection& projection, std::vector<Quantized> members);

}  // namespace quantd::checkpoint
