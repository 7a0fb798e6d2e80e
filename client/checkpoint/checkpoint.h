// A checkpoint on disk: one .safetensors file, or a Hugging Face model folder.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/folder.h"
#include "client/checkpoint/json.h"
#include "client/checkpoint/matrices.h"
#include "formats/safetensors.h"

namespace quantd::checkpoint {

// What a file says in its metadata, where its tensors leave that open.
inline constexpr std::string_view kOwnKeyPrefix = "quantd.";
inline constexpr const char* kInputsKeyPrefix = "quantd.inputs.";  // K of a layer in bsr.
// Scheme::input_group_size of a layer in mxfp4afp8, where no config says so.
inline constexpr const char* kE4m3InputsKeyPrefix = "quantd.e4m3_inputs.";
inline constexpr const char* kLayoutKey = "quantd.layout";
inline constexpr const char* kModelTypeKey = "quantd.model_type";
inline constexpr std::string_view kStackKeyPrefix = "quantd.stack.";  // Of experts that were split.

// In config.json: the former values of settings that were changed for a loader; null for none.
inline constexpr const char* kFormerSettingsKey = "quantd_former_settings";

// Where the config of a multimodal model has that of its language model.
inline constexpr const char* kInnerConfigKeys[] = {"text_config", "llm_config", "language_config",
                                                   "thinker_config"};

struct Shard {
  std::string path;
  SafetensorsReader reader;
  // It lies beside the model's own files with further tensors, as model_mtp.safetensors does.
  bool is_extra = false;
};

// Opening it checks every shard. Thread-safe.
class Checkpoint {
 public:
  // A failure names the file at fault.
  static absl::StatusOr<Checkpoint> Open(const std::string& path);

  const std::string& path() const { return path_; }
  bool is_folder() const { return is_folder_; }

  // Of all shards.
  const SafetensorsEntries& entries() const { return entries_; }
  const std::vector<Shard>& shards() const { return shards_; }
  // "model", or what diffusers calls its files.
  const std::string& stem() const { return stem_; }
  // These two take a name from entries().
  size_t ShardOf(std::string_view name) const { return shard_of_.find(name)->second; }
  const SafetensorsReader& ReaderOf(std::string_view name) const {
    return shards_[ShardOf(name)].reader;
  }

  // The object in config.json, with its former settings back in place; empty if there is none.
  const Json& config() const { return *config_; }
  // Its quantization_config, or that of an older file beside it; or null.
  const Json& quantization() const { return *quantization_; }
  const Architecture& architecture() const { return *architecture_; }
  // The type in which the config has the model compute.
  std::optional<DType> dtype() const;

  // Rows of one of ListMatrices(entries(), ...), as [count, K] however the matrix is stored.
  absl::StatusOr<Tensor> ReadRows(const Matrix& matrix, int64_t first, int64_t count) const;

  absl::StatusOr<SideFiles> ListSideFiles() const;

 private:
  absl::Status OpenFolder();
  absl::Status OpenIndex(const std::string& index_path, const WeightMap& weight_map);
  absl::Status OpenModel(const std::vector<std::string>& names);
  absl::Status OpenOthers(const std::vector<std::string>& names);
  absl::Status OpenOnlyShard(const std::string& path);
  void AddShard(Shard shard);
  ModelSettings ReadSettings() const;

  std::string path_;
  bool is_folder_ = false;
  std::string stem_ = "model";
  std::vector<Shard> shards_;
  std::vector<std::string> second_copies_;
  SafetensorsEntries entries_;
  std::map<std::string, size_t, std::less<>> shard_of_;
  std::shared_ptr<const Json> config_;
  std::shared_ptr<const Json> quantization_;
  std::shared_ptr<const Architecture> architecture_;
};

}  // namespace quantd::checkpoint
