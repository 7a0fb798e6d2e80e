#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "ops/quantize_call.h"
#include "ops/quantize_job.h"

namespace quantd {

// GPTQ (Frantar et al., 2022) on one device, for one request. It fits the scales to the source, and
// then lets each input make up for what those before it lost.
class Gptq {
 public:
  struct Prepared {
    bool ready = false;  // False if the Hessian is all zero, or can never be factored.
    std::string note;    // For the caller, if it is not ready or the damping was raised.
  };

  virtual ~Gptq() = default;

  // Raises the damping until the Hessian can be factored. Call it once.
  absl::StatusOr<Prepared> Prepare(const Calibration& calibration);

  // Once it is ready, does a job whose pointers are all into host memory.
  virtual absl::Status Round(const RoundingJob& job) = 0;

 private:
  // Factors `unit` times the Hessian, with `damping` added to its diagonal. False if it cannot.
  virtual absl::StatusOr<bool> Factor(const Calibration& calibration, double unit,
                                      double damping) = 0;
};

}  // namespace quantd
