// One weight as a safetensors file. docs/store.md specifies the format.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/store/weight.h"

namespace quantd::store {

// The latest version. Every earlier one is read, and a file gets the first that can hold it, so
// that older daemons can share the store.
inline constexpr int kFormatVersion = 2;

// The whole file appears durably at `path`, or nothing does.
absl::Status WriteWeightFile(const std::string& path, const WeightInfo& info,
                             const WeightTensors& tensors);

// Both give DataLoss for a torn or corrupt file, Unimplemented for a newer format, and
// otherwise the file system's errors. The first reads the header alone.
absl::StatusOr<WeightInfo> ReadWeightInfo(const std::string& path);
// The matrix has passed Validate.
absl::StatusOr<WeightTensors> ReadWeightTensors(const std::string& path);

}  // namespace quantd::store
