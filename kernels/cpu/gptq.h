#pragma once

#include <cstdint>

#include "kernels/cpu/feedback.h"
#include "ops/gptq.h"

namespace quantd {

class HostGptq final : public Gptq {
 public:
  absl::Status Round(const RoundingJob& job) override;

 private:
  absl::StatusOr<bool> Factor(const Calibration& calibration, double unit,
                              double damping) override {
    return feedback_.Factor(calibration, unit, damping);
  }

  Feedback feedback_;
};

// At most the memory that a HostGptq takes, for `n` rows of `k` inputs.
int64_t GptqScratchBytes(int64_t n, int64_t k);

}  // namespace quantd
