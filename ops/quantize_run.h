// Quantize as all devices share it: everything but the rounding of the rows.

#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "ops/gptq.h"
#include "ops/quantize_call.h"
#include "ops/quantize_job.h"

namespace quantd {

// Does a job whose pointers are all into host memory.
using Rounder = absl::FunctionRef<absl::Status(const RoundingJob&)>;

// At most what a job writes for each row of that source.
int64_t RoundedRowBytes(const QuantizeSource& source);

// With a calibration, the rows are rounded by `gptq`, and by `round` only if that has to give up.
absl::StatusOr<std::vector<QuantizeResult>> RunQuantize(const QuantizeCall& call, Rounder round,
                                                        Gptq&& gptq);

}  // namespace quantd
