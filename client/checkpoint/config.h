// The quantization configs of other tools: reading what one declares, and writing one.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/json.h"

namespace quantd::checkpoint {

class Checkpoint;
struct Work;

struct Declared {
  std::string layout;      // Empty if there is no config, or it leaves that to each layer.
  int64_t group_size = 0;  // 0 unless the tensors could leave it open.
  int packed_bits = 0;     // Those of all packed integer codes; 0 if they differ or are not said.
  int byte_bits = 0;       // Those of weight-only codes that have a byte each; 0 if there are none.
  bool act_order = false;
  // Whether layers in AWQ's layout may lie beside those in `layout`.
  bool has_awq = false;
  bool scales_cache = false;  // The key-value cache is quantized too.
  // For a layer of MXFP4 whose inputs are rounded to e4m3, its Scheme::input_group_size. May be
  // empty.
  std::function<std::optional<int>(const std::string& layer)> e4m3_inputs;
  std::vector<std::string> notes;
};

// Refuses a config under which the tensors mean something else than quantd would take them to.
absl::StatusOr<Declared> ReadDeclared(const Json& quantization);

struct ConfigFiles {
  std::map<std::string, std::string> texts;  // By the names of the files.
  std::vector<std::string> notes;
};

// config.json for the folder that `work` makes of `source`, and any file that older loaders want
// beside it. Fails if the layout's config cannot describe all of the layers.
absl::StatusOr<ConfigFiles> MakeConfigFiles(const Checkpoint& source, const Work& work);

}  // namespace quantd::checkpoint
