// The JSON header of a safetensors file. Offsets here count from the start of the data.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "formats/safetensors.h"

namespace quantd {

inline constexpr uint64_t kMaxSafetensorsHeaderBytes = 100'000'000;
// A file starts with the length of its header, in this many bytes.
inline constexpr int64_t kSafetensorsLengthBytes = sizeof(uint64_t);
inline constexpr std::string_view kSafetensorsMetadataKey = "__metadata__";

struct SafetensorsHeader {
  SafetensorsMetadata metadata;
  SafetensorsEntries entries;
};

std::string_view SafetensorsTypeName(DType dtype);
// The width of an element; 0 for a type that is unknown.
int SafetensorsTypeBits(std::string_view type);

// Checks that the tensors cover exactly `data_bytes`. An error reads on from the file's name.
absl::StatusOr<SafetensorsHeader> ParseSafetensorsHeader(std::string_view text, int64_t data_bytes);

// Padded to a multiple of 8 bytes.
absl::StatusOr<std::string> FormatSafetensorsHeader(const SafetensorsHeader& header);

}  // namespace quantd
