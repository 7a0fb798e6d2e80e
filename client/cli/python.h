// The parts of quantctl that are modules of the Python package, since their libraries are Python's.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/checkpoint.h"
#include "client/cli/commands.h"

namespace quantd::cli {

// Opens a path. If there is none and `source` is OWNER/MODEL, huggingface_hub fetches that first.
absl::StatusOr<checkpoint::Checkpoint> OpenSource(const std::string& source);

// Runs the model beside a daemon, until `journal` has every layer of `plan` that the data reaches.
absl::StatusOr<checkpoint::Calibrated> Calibrate(const checkpoint::Checkpoint& source,
                                                 const checkpoint::Work& plan,
                                                 const RewriteArguments& arguments,
                                                 checkpoint::Journal& journal);

}  // namespace quantd::cli
