// What a command does to a checkpoint: the jobs, and the rows of the report that they fill in.

#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/checkpoint.h"
#include "client/checkpoint/dialects.h"
#include "client/checkpoint/float_view.h"
#include "client/checkpoint/journal.h"
#include "client/checkpoint/loaders.h"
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
  int64_t group_size = 0;      // As it was planned, if that may differ from the work's.
  std::optional<client::QuantizeLoss> loss;
  std::optional<double> output_error;  // On the data of --calibrate.
  std::vector<std::string> notes;
};

// Matrices to quantize in one call, so that they share a tensor scale.
struct Rounding {
  std::vector<Matrix> matrices;
  client::QuantizeOptions options;
  Form form;  // Of the first.
};

// What the keys or the values of one attention module are divided by, to be cached in e4m3.
struct CacheScale {
  std::string name;
  std::string beside;  // A tensor of the model in floats, whose shard it shares.
  float value = 1;
};

// What --calibrate found out about the whole model.
struct Calibrated {
  int64_t tokens = 0;
  int64_t resumed_layers = 0;  // Those that an interrupted run had finished.
  int64_t kept_back_tokens = 0;
  std::optional<double> divergence;  // Its mean on those.
  double bits = 0;                   // As MeanBits.
  std::vector<CacheScale> cache_scales;
};

// Its jobs point at its rows and at the checkpoint, which must outlive it.
struct Work {
  Work() = default;
  Work(Work&&) noexcept = default;
  Work& operator=(Work&&) = default;

  // Adds the job of copying a tensor as it is.
  void Keep(const Checkpoint& source, const std::string& name, std::string reason);
  // Adds the job of writing one of `floats` out. With a reason, it counts as a tensor that stays.
  void Expand(const Expansion& expansion, std::string reason);
  // Adds the job of writing it.
  absl::Status Add(const CacheScale& scale);

  // Notes in the metadata that these experts are written apart, for dequantize.
  void RecordSplit(const Stack& stack);
  // Notes in the metadata that a layer is mxfp4afp8, unless the config will say so.
  void RecordInputs(const Checkpoint& source, const std::string& layer, const Scheme& scheme);
  // What its rows make of the layers.
  Offer MakeOffer(const Checkpoint& source) const;
  // Fills in `verdicts`, or fails as Judge does.
  absl::Status AskLoaders(const Checkpoint& source);

  std::unique_ptr<const FloatView> floats;  // Of the source, unless it is converted.
  std::string layout;                       // Empty if the output is not quantized.
  int64_t group_size = 0;  // As it was asked for; a narrow layer's may have become per channel.
  std::deque<Row> rows;
  std::vector<Job> jobs;
  std::vector<std::string> notes;
  std::vector<std::string> replaced;  // The files of the target that go.
  SafetensorsMetadata metadata;       // For each file, besides the source's.
  bool needs_daemon = true;
  bool scales_cache = false;      // As in Request.
  std::optional<Loader> loader;   // None if it is for all of them.
  std::vector<Verdict> verdicts;  // For a quantized folder.
  std::set<std::string, std::less<>> split_experts;
  std::vector<Rounding> roundings;  // What the jobs of quantize would have the daemon do.
  std::optional<Calibrated> calibrated;
};

// What is known from running the model. At most one is set, and it must outlive the work.
struct Evidence {
  const Statistics* statistics = nullptr;
  const Journal* journal = nullptr;
};
// The work of a request that calibrates is only a plan until there is a journal.
absl::StatusOr<Work> PrepareQuantize(const Checkpoint& source, const Request& request,
                                     const Evidence& evidence);

// `from` is the layout of the source, if it is not to be recognised.
absl::StatusOr<Work> PrepareConvert(const Checkpoint& source, const std::string& from,
                                    const std::string& layout, std::optional<Loader> loader);
// By default `dtype` is the model's.
absl::StatusOr<Work> PrepareDequantize(const Checkpoint& source, const std::string& from,
                                       std::optional<DType> dtype);

// For Job::header_bytes: the most that the tensors of a layer take, in any layout.
int64_t LayerHeaderBytes(std::string_view layer);

// Adds the outputs of a matrix, and fills in its row.
absl::Status AddPacked(const std::string& layer, const Quantized& matrix, const Dialect& dialect,
                       Row& row, std::vector<Output>& outputs);

// Tensors that stay, each with the reason.
using Kept = std::vector<std::pair<std::string, std::string>>;
// For the plain tensors of a quantized checkpoint, as far as their names and shapes tell.
Kept WithReasons(const Checkpoint& source, const std::vector<std::string>& names);
// Adds their jobs, once the other rows of `work` are there. If the work is for transformers, it
// stacks the experts that would otherwise be dropped.
void KeepAll(const Checkpoint& source, const Kept& kept, Work& work);

// The stacks that RecordSplit noted in the files of a checkpoint.
std::vector<Stack> RecordedStacks(const Checkpoint& source);

}  // namespace quantd::checkpoint
