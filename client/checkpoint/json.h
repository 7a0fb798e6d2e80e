// The JSON files of a model folder.

#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace quantd::checkpoint {

// It keeps the order of keys, so that a rewritten file differs only where it must. Looking one up
// is a linear search, so walk a large object, and fill one with AddMember.
using Json = nlohmann::ordered_json;

// The text of a small file. Errors name it, also one that says it is a Git LFS pointer.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path);

// The text may hold Python's NaN and Infinity. An error reads on from the name of its source.
absl::StatusOr<Json> ParseJsonObject(std::string_view text);
// Errors name the file.
absl::StatusOr<Json> ReadJsonObject(const std::string& path);

// The file of each tensor, from a model.safetensors.index.json.
using WeightMap = std::map<std::string, std::string>;
absl::StatusOr<WeightMap> ReadWeightMap(const std::string& path);
std::string IndexText(const WeightMap& weight_map, int64_t total_bytes);

// Indented, with a final newline. What ReadJsonObject read as NaN or Infinity is that again.
std::string JsonText(const Json& json);

// The value of `key`; null if there is none, or `json` is no object.
const Json& Member(const Json& json, std::string_view key);
// The same in lower case; empty unless it is a string.
std::string Word(const Json& json, std::string_view key);
// `object` is null or an object that lacks `key`.
void AddMember(Json& object, std::string key, Json value);

}  // namespace quantd::checkpoint
