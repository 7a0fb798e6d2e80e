// Quantize as all devices share it: everything but the rounding of the rows.

#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/quantize/job.h"
#include "kernels/quantize/plan.h"

namespace quantd {

// Does one RoundingJob after another on some device. By default the device's memory is the host's.
class Rounder {
 public:
  virtual ~Rounder() = default;

  // Where the next job is to read a tensor, and where it is to write one.
  virtual const void* Input(const Tensor& tensor) { return tensor.data(); }
  virtual void* Output(Tensor& tensor) { return tensor.mutable_data(); }

  // Returns once the tensors given to Output hold their results.
  virtual absl::Status Round(const RoundingJob& job) = 0;
};

// At most what a job writes for each row of that source.
int64_t RoundedRowBytes(const SourcePlan& plan);

absl::StatusOr<std::vector<QuantizeResult>> RunQuantize(const QuantizePlan& plan, Rounder& rounder);

}  // namespace quantd
