// The parts of quantctl that are modules of the Python package, since their libraries are Python's.

#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/checkpoint/channel.h"
#include "client/checkpoint/checkpoint.h"
#include "client/cli/commands.h"

namespace quantd::cli {

// Opens a path. If there is none and `source` is OWNER/MODEL, huggingface_hub fetches that first.
absl::StatusOr<checkpoint::Checkpoint> OpenSource(const std::string& source);

// Starts a daemon and the process that runs the model, for as long as `session` talks to them.
using ModelSession =
    absl::FunctionRef<absl::Status(const checkpoint::Channel&, const client::Client&)>;
absl::Status RunModel(const checkpoint::Checkpoint& source, const RewriteArguments& arguments,
                      ModelSession session);

}  // namespace quantd::cli
