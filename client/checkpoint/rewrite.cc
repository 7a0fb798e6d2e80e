#include "client/checkpoint/rewrite.h"

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/str_format.h"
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

// Thousands of bands and messages are allocated and freed. By default their pages would go back to
// the system each time, and touching fresh ones takes longer than reading a file into them.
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
    mallopt(M_ARENA_MAX, 1);  // Each further malloc arena takes 64 MiB of address space.
  }
  return asked > 0 ? asked : bytes;
}

size_t WorkerCount(const RewriteOptions& options, size_t device_count, size_t job_count) {
  const size_t usual =
      std::max<size_t>(std::clamp(HostThreadCount(), kMinWorkers, kMaxWorkers), 2 * device_count);
  return std::min<size_t>(options.workers > 0 ? options.workers : usual, job_count);
}

absl::StatusOr<std::vector<Clients>> ConnectWorkers(const client::Client& shared,
                                                    const RewriteOptions& options,
                                                    size_t job_count) {
  ABSL_ASSIGN_OR_RETURN(const client::ServerInfo info, shared.GetServerInfo());
  client::ClientOptions single = options.client;
  if (options.server.empty()) single = {.timeout = options.client.timeout, .retries = 2};
  single.connections = 1;
  single.local_socket = shared.local_socket();
  std::vector<Clients> clients;
  while (clients.size() < WorkerCount(options, info.devices.size(), job_count)) {
    ABSL_ASSIGN_OR_RETURN(client::Client own, client::Client::Connect(shared.address(), single));
    clients.push_back({std::move(own), shared});
  }
  return clients;
}

SafetensorsMetadata MetadataOf(const Checkpoint& source, size_t shard, const Work& work) {
  SafetensorsMetadata metadata = source.shards()[shard].reader.metadata();
  std::erase_if(metadata, [](const auto& item) { return item.first.starts_with(kOwnKeyPrefix); });
  metadata.insert(work.metadata.begin(), work.metadata.end());
  // The names and types of compressed-tensors leave nothing open.
  if (!work.layout.empty() && work.layout != "compressed_tensors")
    metadata[kLayoutKey] = work.layout;
  if (source.is_folder()) metadata.emplace("format", "pt");
  return metadata;
}

std::string FileNameOf(const Shard& shard) { return std::filesystem::path(shard.path).filename(); }

// Each shard that has jobs gives one. Those of the model itself are numbered anew.
std::map<size_t, std::string> ShardPaths(const Checkpoint& source, const Work& work,
                                         const std::filesystem::path& draft) {
  if (!source.is_folder()) return {{0, draft}};
  std::map<size_t, std::string> paths;
  for (const Job& job : work.jobs) paths[job.shard];
  const auto count = std::ranges::count_if(
      paths, [&](const auto& item) { return !source.shards()[item.first].is_extra; });
  int number = 0;
  for (auto& [index, path] : paths) {
    const Shard& shard = source.shards()[index];
    const std::string place = count == 1 ? "" : absl::StrFormat("-%05d-of-%05d", ++number, count);
    path = draft / (shard.is_extra ? FileNameOf(shard) : source.stem() + place + ".safetensors");
  }
  return paths;
}

absl::StatusOr<Written> WriteTensors(const Checkpoint& source, Work& work,
                                     const Destination& destination,
                                     const RewriteOptions& options) {
  const PipelineOptions pipeline{
      .paths = ShardPaths(source, work, destination.draft()),
      .metadata = [&](size_t shard) { return MetadataOf(source, shard, work); },
      .memory_bytes = FitToLimits(options.memory_bytes),
      .durable = options.durable,
      .progress = options.progress};
  KeepFreedMemory();
  InterleaveShards(work.jobs);
  if (!work.needs_daemon) {
    const std::vector<const Clients*> none(WorkerCount(options, 0, work.jobs.size()));
    return RunPipeline(work.jobs, none, pipeline);
  }
  // It outlives the workers' connections, for which a private daemon would wait as it stops.
  ABSL_ASSIGN_OR_RETURN(const client::Client shared, ConnectToDaemon(options));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Clients> clients,
                        ConnectWorkers(shared, options, work.jobs.size()));
  std::vector<const Clients*> workers;
  workers.reserve(clients.size());
  for (const Clients& one : clients) workers.push_back(&one);
  return RunPipeline(work.jobs, workers, pipeline);
}

// It lists the model's own shards, as the source's did.
void AddIndex(const Target& target, Written written, ConfigFiles& configs) {
  for (const std::string& extra : target.extras) written.tensor_bytes.erase(extra);
  if (written.tensor_bytes.size() < 2) return;
  std::erase_if(written.weight_map,
                [&](const auto& item) { return !written.tensor_bytes.contains(item.second); });
  int64_t total_bytes = 0;
  for (const auto& [file, bytes] : written.tensor_bytes) total_bytes += bytes;
  configs.texts[absl::StrCat(target.stem, ".safetensors", kIndexSuffix)] =
      IndexText(written.weight_map, total_bytes);
}

void AddNotes(const ConfigFiles& configs, const SideFiles& side_files, Work& work) {
  work.notes.insert(work.notes.end(), configs.notes.begin(), configs.notes.end());
  if (side_files.left_out.empty()) return;
  work.notes.push_back("these belong to the input's weights, and were not copied: " +
                       NamesText(side_files.left_out));
}

absl::StatusOr<Target> TargetOf(const Checkpoint& source, const SideFiles& side_files,
                                const RewriteOptions& options) {
  Target target{.path = options.target,
                .is_folder = source.is_folder(),
                .force = options.force,
                .source = source.path(),
                .stem = source.stem(),
                .inputs = options.other_inputs};
  for (const Shard& shard : source.shards()) {
    target.shards.push_back(shard.path);
    target.inputs.push_back(shard.path);
    if (shard.is_extra) target.extras.push_back(FileNameOf(shard));
  }
  if (!source.is_folder()) return target;
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> names, NamesIn(source.path()));
  names.insert(names.end(), side_files.copied.begin(), side_files.copied.end());
  for (const std::string& name : names) {
    const std::filesystem::path path = std::filesystem::path(source.path()) / name;
    std::error_code error;
    if (!std::filesystem::is_directory(path, error)) target.inputs.push_back(path);
  }
  return target;
}

}  // namespace

absl::StatusOr<client::Client> ConnectToDaemon(const RewriteOptions& options) {
  return options.server.empty()
             ? client::Client::StartLocal({.flags = {"--quantize-only"}, .client = options.client})
             : client::Client::Connect(options.server, options.client);
}

absl::Status Rewrite(const Checkpoint& source, Work& work, const RewriteOptions& options) {
  const bool is_folder = source.is_folder();
  ABSL_ASSIGN_OR_RETURN(const SideFiles side_files, source.ListSideFiles());
  ABSL_ASSIGN_OR_RETURN(const Target target, TargetOf(source, side_files, options));
  ABSL_ASSIGN_OR_RETURN(work.replaced, CheckTarget(target));
  ConfigFiles configs;
  if (is_folder) {  // From what the rows expect, so that a refusal comes before the work.
    ABSL_ASSIGN_OR_RETURN(configs, MakeConfigFiles(source, work));
  }
  if (options.dry_run) {
    AddNotes(configs, side_files, work);
    return absl::OkStatus();
  }

  ABSL_ASSIGN_OR_RETURN(const auto destination, Destination::Create(target, options.durable));
  for (const std::string& name : side_files.copied) {
    ABSL_RETURN_IF_ERROR(destination->Copy(name, std::filesystem::path(source.path()) / name));
  }
  ABSL_ASSIGN_OR_RETURN(const Written written, WriteTensors(source, work, *destination, options));
  if (is_folder) {
    ABSL_ASSIGN_OR_RETURN(configs, MakeConfigFiles(source, work));
    AddIndex(target, written, configs);
    for (const auto& [name, text] : configs.texts) {
      ABSL_RETURN_IF_ERROR(destination->Write(name, text));
    }
  }
  AddNotes(configs, side_files, work);
  ABSL_RETURN_IF_ERROR(options.progress(1, 1));
  return destination->Publish();
}

}  // namespace quantd::checkpoint
