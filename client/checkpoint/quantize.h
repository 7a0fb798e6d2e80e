// Carrying out a plan through a daemon.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/plan.h"
#include "client/cpp/client.h"
#include "formats/safetensors.h"

namespace quantd::checkpoint {

// What became of a tensor that was quantized.
struct Outcome {
  Scheme scheme;
  int64_t size_bytes = 0;  // Of all that took its place.
  client::QuantizeLoss loss;
  std::vector<std::string> notes;
};

// Adds the tensors that `layout` has for the step's matrix to `target`, as "<layer>.<name>".
absl::StatusOr<Outcome> QuantizeTensor(const client::Client& client,
                                       const SafetensorsReader& source, const Step& step,
                                       const std::string& layout, SafetensorsWriter& target);

}  // namespace quantd::checkpoint
