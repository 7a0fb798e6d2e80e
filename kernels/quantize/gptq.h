#pragma once

#include <cstdint>

#include "kernels/quantize/feedback.h"
#include "kernels/quantize/job.h"

namespace quantd {

// Does a job in host memory by GPTQ (Frantar et al., 2022): it fits the scales to the source, and
// then lets each input make up for what those before it lost. `feedback` is not empty.
void RoundWithFeedback(const RoundingJob& job, const Feedback& feedback);

// At most the memory that this and a Feedback take, for `n` rows of `k` inputs.
int64_t GptqScratchBytes(int64_t n, int64_t k);

}  // namespace quantd
