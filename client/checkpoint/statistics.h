#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/checkpoint/checkpoint.h"
#include "formats/safetensors.h"

namespace quantd::checkpoint {

// Whether one int8 scale for all tokens would lose too much. `typical` is the geometric mean, over
// the tokens, of their largest magnitudes.
bool HasOutliers(float largest, float typical);

// What `python -m quantd.calibrate` gathered about the inputs of each layer. Thread-safe.
class Statistics {
 public:
  // Refuses a file that says it is of another model. `source` must outlive it.
  static absl::StatusOr<Statistics> Open(const std::string& path, const Checkpoint& source);

  // Whether the file is known to be of this model, and yet has nothing on the matrix.
  bool Skips(const Matrix& matrix) const;
  // Fails, with the remedy, unless the two below can serve the matrix.
  absl::Status Check(const Matrix& matrix, bool needs_hessian) const;

  absl::StatusOr<Tensor> Hessian(const Matrix& matrix) const;
  absl::StatusOr<float> InputAbsmax(const Matrix& matrix) const;
  // False if the file does not say.
  bool HasOutliers(const Matrix& matrix) const;

 private:
  absl::StatusOr<float> ReadFloat(const std::string& name) const;
  absl::Status ReadOrigins(const Checkpoint& source);
  // The name of a matrix's tensor in the file, whether or not it is there.
  std::string NameOf(const Matrix& matrix, std::string_view part) const;

  const Architecture* architecture_ = nullptr;
  std::string path_;
  SafetensorsReader reader_;
  std::map<std::string, std::string> layers_;  // From the names that checkpoints may use.
  // From the model's tensors, if the file names them. In a stack, "*" is the number of an expert.
  std::map<std::string, std::string> origins_;
};

}  // namespace quantd::checkpoint
