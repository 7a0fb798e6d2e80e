#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/loss.h"
#include "formats/quantized.h"
#include "formats/unique_fd.h"

namespace quantd::checkpoint {

// A layer once it is quantized.
struct Rounded {
  Quantized matrix;
  QuantizeLoss loss;
  std::optional<double> output_error;
  std::vector<std::string> notes;
};

// The layers that calibration has finished, in a hidden folder beside the target, where a later run
// finds them. Its const members are thread-safe.
class Journal {
 public:
  Journal() = default;
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  // Leaves no folder without a layer behind.
  ~Journal();

  // Fails if another process has the journal of the same target.
  absl::Status Open(const std::string& target, bool durable);
  // From now on it has the layers of runs with these very settings. Those of others stay on disk.
  absl::Status Select(std::string_view settings);

  bool Has(const std::string& layer) const;
  absl::StatusOr<Rounded> Get(const std::string& layer) const;
  absl::Status Put(const std::string& layer, const Rounded& rounded) const;

  // For when the target is written.
  void Remove() const;

 private:
  std::string PathOf(const std::string& layer) const;

  std::filesystem::path root_;
  std::filesystem::path selected_;
  UniqueFd lock_;
  bool durable_ = true;
};

}  // namespace quantd::checkpoint
