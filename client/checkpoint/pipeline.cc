#include "client/checkpoint/pipeline.h"

#include <chrono>
#include <condition_variable>
#include <exception>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "formats/safetensors/header.h"
#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

using Slots = std::vector<SafetensorsStream::Slot>;

// Jobs start in order, as memory allows, and take their places in the files in that order too. So
// the oldest one running never waits for another, and there can be no deadlock.
class Pipeline {
 public:
  Pipeline(std::span<const Job> jobs, const PipelineOptions& options)
      : jobs_(jobs), options_(options) {
    for (const Job& job : jobs) {
      Shard& shard = shards_[job.shard];
      shard.header_bytes += job.header_bytes;
      ++shard.jobs_left;
      total_bytes_ += job.source_bytes;
    }
    for (auto& [source, shard] : shards_) shard.path = options.paths.at(source);
  }

  absl::StatusOr<Written> Run(std::span<const Clients* const> clients) {
    {
      std::vector<std::jthread> workers;
      try {
        for (const Clients* one : clients) workers.emplace_back([this, one] { Work(one); });
      } catch (const std::system_error& error) {
        if (workers.empty()) return absl::ResourceExhaustedError(error.what());
      }
      Watch();
    }
    ABSL_RETURN_IF_ERROR(status_);
    return std::move(written_);
  }

 private:
  struct Shard {
    std::string path;
    int64_t header_bytes = 0;
    int64_t jobs_left = 0;
    std::optional<SafetensorsStream> stream;  // From its first job to its last.
  };

  void Watch() {
    constexpr std::chrono::milliseconds kPeriod(100);
    std::unique_lock lock(mutex_);
    const auto is_over = [&] { return finished_ == jobs_.size() || !status_.ok(); };
    while (!changed_.wait_for(lock, kPeriod, is_over)) {
      const int64_t done_bytes = done_bytes_;
      lock.unlock();
      const absl::Status status = options_.progress(done_bytes, total_bytes_);
      lock.lock();
      status_.Update(status);
    }
    changed_.notify_all();
  }

  void Work(const Clients* clients) {
    while (const std::optional<size_t> index = Start()) {
      const Job& job = jobs_[*index];
      absl::Status status;
      try {
        status = Prefixed(job.label, Produce(*index, clients));
        if (status.ok()) status = Finish(job);
      } catch (const std::exception& error) {  // No memory, or no thread.
        status = absl::ResourceExhaustedError(
            absl::StrCat(job.label, error.what(), "; lower --max-memory or --jobs"));
      }
      const std::scoped_lock lock(mutex_);
      status_.Update(status);
      ++finished_;
      changed_.notify_all();
    }
  }

  std::optional<size_t> Start() {
    std::unique_lock lock(mutex_);
    const auto is_over = [&] { return started_ == jobs_.size() || !status_.ok(); };
    changed_.wait(lock, [&] {
      return is_over() || memory_bytes_ == 0 ||
             memory_bytes_ + jobs_[started_].memory_bytes <= options_.memory_bytes;
    });
    if (is_over()) return std::nullopt;
    memory_bytes_ += jobs_[started_].memory_bytes;
    changed_.notify_all();  // The next may be smaller.
    return started_++;
  }

  absl::Status Produce(size_t index, const Clients* clients) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Output> outputs, jobs_[index].run(clients));
    ABSL_ASSIGN_OR_RETURN(const Slots slots, Place(index, outputs));
    for (size_t i = 0; i < slots.size(); ++i) ABSL_RETURN_IF_ERROR(outputs[i].fill(slots[i]));
    return absl::OkStatus();
  }

  absl::StatusOr<Slots> Place(size_t index, const std::vector<Output>& outputs) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return placed_ == index || !status_.ok(); });
    ABSL_RETURN_IF_ERROR(status_);
    const size_t source = jobs_[index].shard;
    Shard& shard = shards_.at(source);
    if (!shard.stream) {
      ABSL_ASSIGN_OR_RETURN(shard.stream,
                            SafetensorsStream::Create(shard.path, options_.metadata(source),
                                                      shard.header_bytes, options_.durable));
    }
    const std::string file = std::filesystem::path(shard.path).filename();
    Slots slots;
    for (const Output& output : outputs) {
      if (!written_.weight_map.emplace(output.name, file).second) {
        return InvalidArgument("the output would have two tensors named ", Quoted(output.name),
                               "; remove that one from the input, or --exclude its layer");
      }
      ABSL_ASSIGN_OR_RETURN(slots.emplace_back(), shard.stream->Reserve(output.name, output.entry));
      written_.tensor_bytes[file] += output.entry.size_bytes;
    }
    ++placed_;
    changed_.notify_all();
    return slots;
  }

  absl::Status Finish(const Job& job) {
    std::optional<SafetensorsStream> full;
    {
      const std::scoped_lock lock(mutex_);
      memory_bytes_ -= job.memory_bytes;
      done_bytes_ += job.source_bytes;
      Shard& shard = shards_.at(job.shard);
      if (--shard.jobs_left == 0) full.swap(shard.stream);
      changed_.notify_all();
    }
    return full ? full->Commit() : absl::OkStatus();
  }

  const std::span<const Job> jobs_;
  const PipelineOptions& options_;
  int64_t total_bytes_ = 0;

  std::mutex mutex_;  // Guards all below.
  std::condition_variable changed_;
  std::map<size_t, Shard> shards_;
  size_t started_ = 0;
  size_t placed_ = 0;
  size_t finished_ = 0;
  int64_t memory_bytes_ = 0;
  int64_t done_bytes_ = 0;
  absl::Status status_;
  Written written_;
};

}  // namespace

SafetensorsEntry EntryOf(const Tensor& tensor) {
  return {.type = std::string(SafetensorsTypeName(tensor.dtype())),
          .shape = tensor.shape(),
          .size_bytes = tensor.size_bytes()};
}

Output OutputOf(std::string name, const Tensor& tensor) {
  return {std::move(name), EntryOf(tensor),
          [tensor](const SafetensorsStream::Slot& slot) { return slot.Write(0, tensor.bytes()); }};
}

void InterleaveShards(std::vector<Job>& jobs) {
  constexpr size_t kShardsAtOnce = 4;
  std::map<size_t, std::vector<Job>> shards;
  for (Job& job : jobs) shards[job.shard].push_back(std::move(job));
  // By the group of its shard, and the share of that shard which comes before it.
  std::multimap<std::pair<size_t, double>, Job> ordered;
  for (size_t rank = 0; auto& [shard, own] : shards) {
    double total = 1;
    for (const Job& job : own) total += static_cast<double>(job.source_bytes);
    double before = 0;
    for (Job& job : own) {
      const std::pair place(rank / kShardsAtOnce, before / total);
      before += static_cast<double>(job.source_bytes);
      ordered.emplace(place, std::move(job));
    }
    ++rank;
  }
  jobs.clear();
  for (auto& [place, job] : ordered) jobs.push_back(std::move(job));
}

absl::StatusOr<Written> RunPipeline(std::span<const Job> jobs,
                                    std::span<const Clients* const> clients,
                                    const PipelineOptions& options) {
  return Pipeline(jobs, options).Run(clients);
}

}  // namespace quantd::checkpoint
