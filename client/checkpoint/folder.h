// What the files of a model folder are.

#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd::checkpoint {

inline constexpr std::string_view kIndexSuffix = ".index.json";
// Where tools kept their settings before config.json had a quantization_config.
inline constexpr std::string_view kOlderConfigs[] = {"hf_quant_config.json", "quantize_config.json",
                                                     "quant_config.json",
                                                     "quantization_config.json"};

// A link counts even if it leads nowhere, so that opening it says so.
bool IsListed(const std::filesystem::path& path);

// In order, and without the hidden ones unless they are asked for.
absl::StatusOr<std::vector<std::string>> NamesIn(const std::filesystem::path& folder,
                                                 bool with_hidden = false);

// Whether it is STEM.safetensors, a numbered shard of that, or their index.
bool IsShardName(std::string_view name, std::string_view stem);

// Whether loaders read a file of this name with a model: its configs and its tokenizer.
bool IsSettingsName(std::string_view name);

// The error for a folder whose files are `names`, none of them safetensors.
absl::Status NoSafetensors(const std::filesystem::path& folder,
                           const std::vector<std::string>& names);

// The files of a folder that hold neither its tensors nor its config, relative to it.
struct SideFiles {
  std::vector<std::string> copied;    // The tokenizer, the licence and the like.
  std::vector<std::string> left_out;  // Second copies of the weights.
};
// Passes over the safetensors files of `folder` itself.
absl::StatusOr<SideFiles> FindSideFiles(const std::filesystem::path& folder,
                                        std::string_view model_type);

// Such as "a", "b" and 3 more.
std::string NamesText(const std::vector<std::string>& names);

}  // namespace quantd::checkpoint
