// Carries out the work on a checkpoint, and writes the result.

#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/checkpoint/work.h"
#include "client/cpp/options.h"

namespace quantd::checkpoint {

struct RewriteOptions {
  std::string target;
  std::vector<std::string> other_inputs;  // Files besides the source that must not be replaced.
  bool force = false;
  bool dry_run = false;  // Makes every check that needs no daemon, and writes nothing.
  bool durable = true;
  int workers = 0;           // 0 goes by the cores and the daemon's devices.
  int64_t memory_bytes = 0;  // For the tensors in flight; 0 is the default.
  std::string server;        // Empty starts a private daemon, if the work needs one.
  client::ClientOptions client;
  // As in PipelineOptions.
  std::function<absl::Status(int64_t done_bytes, int64_t total_bytes)> progress;
};

// The daemon that the options name, or a private one, whose GPUs do not multiply.
absl::StatusOr<client::Client> ConnectToDaemon(const RewriteOptions& options);

// The target appears whole or not at all. Fills in the rows of `work`, and adds to its notes.
absl::Status Rewrite(const Checkpoint& source, Work& work, const RewriteOptions& options);

}  // namespace quantd::checkpoint
