// The parts of quantctl that are modules of the Python package, since their libraries are Python's.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/checkpoint.h"

namespace quantd::cli {

// Opens a path. If there is none and `source` is OWNER/MODEL, huggingface_hub fetches that first.
absl::StatusOr<checkpoint::Checkpoint> OpenSource(const std::string& source);

}  // namespace quantd::cli
