#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/checkpoint/architecture.h"
#include "formats/safetensors.h"

namespace quantd::checkpoint {

// What `python -m quantd.calibrate` gathered about the inputs of each layer. Thread-safe.
class Statistics {
 public:
  // `architecture` must outlive it.
  static absl::StatusOr<Statistics> Open(const std::string& path, const Architecture& architecture);

  // Fails, with the remedy, unless the two below can serve a layer with `k` inputs.
  absl::Status Check(const std::string& layer, int64_t k, bool needs_hessian) const;

  absl::StatusOr<Tensor> Hessian(const std::string& layer) const;
  absl::StatusOr<float> InputAbsmax(const std::string& layer) const;

 private:
  // The name of a layer's tensor in the file, whether or not it is there.
  std::string NameOf(const std::string& layer, std::string_view part) const;

  const Architecture* architecture_ = nullptr;
  std::string path_;
  SafetensorsReader reader_;
  std::map<std::string, std::string> layers_;  // From the names that checkpoints may use.
};

}  // namespace quantd::checkpoint
