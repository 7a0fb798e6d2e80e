// What a command does to a checkpoint: the jobs, and the rows of the report that they fill in.

#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/checkpoint.h"
#include "client/checkpoint/pipeline.h"
#include "client/checkpoint/plan.h"
#include "client/checkpoint/statistics.h"
#include "client/checkpoint/stored.h"

namespace quantd::checkpoint {

// What becomes of a tensor or a layer. Until its job has run, `form` is what is expected.
struct Row {
  std::string name;
  Shape shape;
  int64_t bytes_before = 0;
  int64_t bytes_after = 0;
  std::string reason_to_keep;  // Empty for one that changes,
  std::optional<Form> form;    // which has this instead.
  std::optional<client::QuantizeLoss> loss;
  std::vector<std::string> notes;
};

// Its jobs point at its rows and at the checkpoint, which must outlive it.
struct Work {
  Work() = default;
  Work(Work&&) noexcept = default;
  Work& operator=(Work&&) = default;

  // Adds the job of copying a tensor as it is.
  void Keep(const Checkpoint& source, const std::string& name, std::string reason);

  std::string layout;      // Empty if the output is not quantized.
  int64_t group_size = 0;  // As it was asked for; a narrow layer's may have become per channel.
  std::deque<Row> rows;
  std::vector<Job> jobs;
  std::vector<std::string> notes;
  std::vector<std::string> replaced;  // The files of the target that go.
  SafetensorsMetadata metadata;       // For each file, besides the source's.
};

// `statistics` may be null, and must outlive the work.
absl::StatusOr<Work> PrepareQuantize(const Checkpoint& source, const Request& request,
                                     const Statistics* statistics);

// `from` is the layout of the source, if it is not to be recognised.
absl::StatusOr<Work> PrepareConvert(const Checkpoint& source, const std::string& from,
                                    const std::string& layout);
// By default `dtype` is the model's.
absl::StatusOr<Work> PrepareDequantize(const Checkpoint& source, const std::string& from,
                                       std::optional<DType> dtype);

// For Job::header_bytes: the most that the tensors of a layer take, in any layout.
int64_t LayerHeaderBytes(std::string_view layer);

// The outputs for a matrix that has been packed, with its row filled in.
void AddPacked(const std::string& layer, const Quantized& matrix, const TensorMap& tensors,
               Row& row, std::vector<Output>& outputs);

// Why a tensor that is not quantized is not, as far as its name and shape tell.
std::string WhyPlain(const Checkpoint& source, const Architecture& architecture,
                     const std::string& name);

}  // namespace quantd::checkpoint
