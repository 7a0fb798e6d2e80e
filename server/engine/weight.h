// Weights as callers name them and see them.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "devices/device.h"
#include "formats/tensor.h"
#include "server/store/weight.h"

namespace quantd::engine {

using store::WeightInfo;
using store::WeightTensors;

struct WeightKey {
  enum class Kind : uint8_t { kId, kName };
  Kind kind;
  std::string_view text;
};

// As the caller spelled them; quantd.v1.WeightOptions documents the fields.
struct WeightOptions {
  std::string name;
  std::optional<Tensor> bias;
  std::string request_id;
  int64_t replicas = 0;
  std::optional<std::string> replaces;
};

// A description, as of the moment when it was asked for.
struct Weight : WeightInfo {
  std::vector<std::string> devices;  // Empty if it is only in the store.
  std::string note;                  // From the QuantizeAndKeep that made it, as in QuantizeResult.
};

// A weight for another process. The device keeps it, and counts it, as long as `hold` lives, which
// must not be longer than the engine.
struct Mapping {
  ExportedWeight exported;
  std::shared_ptr<const void> hold;
};

// What some weights take together.
struct WeightUsage {
  int64_t weights = 0;
  int64_t bytes = 0;         // Of their plain forms.
  int64_t device_bytes = 0;  // The same, once for each replica.
};

struct WeightPage {
  std::vector<Weight> weights;
  std::string next_token;  // Empty on the last page.
};

}  // namespace quantd::engine
