#pragma once

#include "kernels/quantize/job.h"

namespace quantd::cpu {

// Does a job in host memory. Each thread takes scratch for a few rows.
void Round(const RoundingJob& job);

}  // namespace quantd::cpu
