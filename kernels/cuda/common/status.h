#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "absl/status/status.h"

namespace quantd::cuda {

// ResourceExhausted for a full device, Unavailable for an error that sticks to the process, and
// otherwise Internal. `doing` is such as "copying x".
absl::Status ToStatus(cudaError_t error, std::string_view doing);

}  // namespace quantd::cuda
