// Runs the jobs of a checkpoint side by side, so that reading, transfers, the devices' work and
// writing overlap, in bounded memory and with the same bytes as if they had run one by one.

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/json.h"
#include "client/cpp/client.h"
#include "formats/safetensors/stream.h"

namespace quantd::checkpoint {

// A tensor to write. `fill` is called once it has its place, and may produce it piece by piece.
struct Output {
  std::string name;
  SafetensorsEntry entry;
  std::function<absl::Status(const SafetensorsStream::Slot&)> fill;
};
SafetensorsEntry EntryOf(const Tensor& tensor);
Output OutputOf(std::string name, const Tensor& tensor);

// A worker's two ways to one daemon.
struct Clients {
  client::Client own;     // A connection of its own, for small pieces.
  client::Client shared;  // Several, for a large tensor that must travel whole.
};

struct Job {
  std::string label;  // What a failure's message starts with.
  size_t shard = 0;   // Of the source. Each that has jobs gives one shard of the output.
  int64_t source_bytes = 0;
  int64_t memory_bytes = 0;  // The most that it holds at a time.
  int64_t header_bytes = 0;  // The most that its outputs add to a header.
  // Called on any thread. `Clients` outlive the outputs, and are null if no job needs a daemon.
  std::function<absl::StatusOr<std::vector<Output>>(const Clients*)> run;
};

struct PipelineOptions {
  std::map<size_t, std::string> paths;  // For each shard of the source that has jobs.
  std::function<SafetensorsMetadata(size_t source_shard)> metadata;
  // Jobs start while their memory_bytes add up to no more. One that needs more runs alone.
  int64_t memory_bytes = 0;
  bool durable = true;
  // Called on the caller's thread, ten times a second. A failure stops the work.
  std::function<absl::Status(int64_t done_bytes, int64_t total_bytes)> progress;
};

struct Written {
  WeightMap weight_map;
  std::map<std::string, int64_t> tensor_bytes;  // For each file.
};

// Puts jobs in the order in which to run them. A file takes one writer at a time, so a few shards
// advance side by side. The jobs of each keep their order.
void InterleaveShards(std::vector<Job>& jobs);

// There is one worker for each of `clients`.
absl::StatusOr<Written> RunPipeline(std::span<const Job> jobs,
                                    std::span<const Clients* const> clients,
                                    const PipelineOptions& options);

}  // namespace quantd::checkpoint
