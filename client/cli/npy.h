// NumPy's file of one array, in which embeddings usually come.

#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "formats/tensor.h"

namespace quantd::cli {

// By its extension.
bool IsNpy(std::string_view path);

// An array of floats, in either byte order and either order of axes. float64 becomes float32.
absl::StatusOr<Tensor> ReadNpy(const std::string& path);

}  // namespace quantd::cli
