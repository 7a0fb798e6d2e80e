#include "client/checkpoint/rewrite.h"

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/checkpoint/config.h"
#include "client/checkpoint/destination.h"
#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

constexpr int64_t kDefaultMemoryBytes = 768 << 20;
// A worker mostly waits, so a few keep even one core busy; past the upper number the bus is full.
constexpr int kMinWorkers = 4;
constexpr int kMaxWorkers = 16;

// Bands and messages come and go by the thousand. By default their pages would go back to the
// system each time, and touching fresh ones takes longer than reading a file into them.
void KeepFreedMemory() {
  constexpr int kLargestKeptBytes = 12 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargestKeptBytes);
  mallopt(M_TRIM_THRESHOLD, 2 * kLargestKeptBytes);
}

// The budget for tensors. Under `ulimit -v` or `-d` it leaves room for threads and libraries.
int64_t FitToLimits(int64_t asked) {
  int64_t bytes = kDefaultMemoryBytes;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    bytes = std::min(bytes, static_cast<int64_t>(limit.rlim_cur / 5));
    mallopt(M_ARENA_MAX, 1);  // Each further one takes 64 MiB of addresses.
  }
  return asked > 0 ? asked : bytes;
}

absl::StatusOr<std::vector<Clients>> ConnectWorkers(const client::Client& shared,
                                                    const RewriteOptions& options,
                                                    size_t job_count) {
  ABSL_ASSIGN_OR_RETURN(const client::ServerInfo info, shared.GetServerInfo());
  size_t count = options.workers;
  if (count == 0) {
    count = std::max<size_t>(std::clamp(HostThreadCount(), kMinWorkers, kMaxWorkers),
                             2 * info.devices.size());
  }
  client::ClientOptions single = options.client;
  if (options.server.empty()) single = {.timeout = options.client.timeout, .retries = 2};
  single.connections = 1;
  single.local_socket.clear();
  std::vector<Clients> clients;
  while (clients.size() < std::min(count, job_count)) {
    ABSL_ASSIGN_OR_RETURN(client::Client own, client::Client::Connect(shared.address(), single));
    clients.push_back({std::move(own), shared});
  }
  return clients;
}

SafetensorsMetadata MetadataOf(const Checkpoint& source, size_t shard, const Work& work) {
  SafetensorsMetadata metadata = source.shards()[shard].metadata();
  std::erase_if(metadata, [](const auto& item) { return item.first.starts_with(kOwnKeyPrefix); });
  metadata.insert(work.metadata.begin(), work.metadata.end());
  // The names and types of compressed-tensors leave nothing open.
  if (!work.layout.empty() && work.layout != "compressed_tensors")
    metadata[kLayoutKey] = work.layout;
  if (source.is_folder()) metadata.emplace("format", "pt");
  return metadata;
}

absl::StatusOr<Written> WriteTensors(const Checkpoint& source, Work& work,
                                     const Destination& destination,
                                     const RewriteOptions& options) {
  const auto path = [&](size_t index, size_t count) -> std::string {
    if (!source.is_folder()) return destination.draft();
    return destination.draft() /
           (count == 1 ? "model.safetensors"
                       : absl::StrFormat("model-%05d-of-%05d.safetensors", index + 1, count));
  };
  const PipelineOptions pipeline{
      .path = path,
      .metadata = [&](size_t shard) { return MetadataOf(source, shard, work); },
      .memory_bytes = FitToLimits(options.memory_bytes),
      .durable = options.durable,
      .progress = options.progress};
  KeepFreedMemory();
  std::ranges::stable_sort(work.jobs, {}, &Job::shard);
  // It outlives the workers' connections, for which a private daemon would wait as it stops.
  ABSL_ASSIGN_OR_RETURN(const client::Client shared,
                        options.server.empty()
                            ? client::Client::StartLocal({.client = options.client})
                            : client::Client::Connect(options.server, options.client));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Clients> clients,
                        ConnectWorkers(shared, options, work.jobs.size()));
  return RunPipeline(work.jobs, clients, pipeline);
}

void AddNotes(const ConfigFiles& configs, const SideFiles& side_files, Work& work) {
  work.notes.insert(work.notes.end(), configs.notes.begin(), configs.notes.end());
  if (side_files.left_out.empty()) return;
  work.notes.push_back(absl::StrCat(
      "these belong to the input's weights, and were not copied: ",
      absl::StrJoin(side_files.left_out, ", ",
                    [](std::string* out, const std::string& name) { *out += Quoted(name); })));
}

}  // namespace

absl::Status Rewrite(const Checkpoint& source, Work& work, const RewriteOptions& options) {
  const bool is_folder = source.is_folder();
  ABSL_RETURN_IF_ERROR(CheckTarget(options.target, source.path(), is_folder, options.force));
  ABSL_ASSIGN_OR_RETURN(const SideFiles side_files, source.ListSideFiles());
  ConfigFiles configs;
  if (is_folder) {  // From what the rows expect, so that a refusal comes before the work.
    ABSL_ASSIGN_OR_RETURN(configs, MakeConfigFiles(source, work));
  }
  if (options.dry_run) {
    AddNotes(configs, side_files, work);
    return absl::OkStatus();
  }

  ABSL_ASSIGN_OR_RETURN(const auto destination,
                        Destination::Create(options.target, source.path(),
                                            {is_folder, options.force, options.durable}));
  for (const std::string& name : side_files.copied) {
    ABSL_RETURN_IF_ERROR(destination->Copy(name, std::filesystem::path(source.path()) / name));
  }
  ABSL_ASSIGN_OR_RETURN(const Written written, WriteTensors(source, work, *destination, options));
  if (is_folder) {
    ABSL_ASSIGN_OR_RETURN(configs, MakeConfigFiles(source, work));
    if (written.shards > 1) {
      configs.texts["model.safetensors.index.json"] =
          IndexText(written.weight_map, written.size_bytes);
    }
    for (const auto& [name, text] : configs.texts) {
      ABSL_RETURN_IF_ERROR(destination->Write(name, text));
    }
  }
  AddNotes(configs, side_files, work);
  ABSL_RETURN_IF_ERROR(options.progress(1, 1));
  return destination->Publish();
}

}  // namespace quantd::checkpoint
