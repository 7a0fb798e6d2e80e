#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace quantd::bench {

inline constexpr int kReplays = 7;

// How many copies of a weight of this size a timing must walk over to find none of them in L2.
int ColdCopies(int64_t size_bytes);

// Microseconds for one launch(copy). One graph walks over all copies, in at least 24 launches (6 if
// they are long), each after the last has ended. The figure is the median of `replays` replays with
// idle gaps between them, so it shows a burst and not the power limit.
absl::StatusOr<double> TimeLaunches(cudaStream_t stream, int copies, int replays,
                                    absl::FunctionRef<absl::Status(int copy)> launch);

// Quicker and rougher, for sweeps: one replay of a few launches, each of about `microseconds`. They
// go on through the copies from `next_copy`.
absl::StatusOr<double> TimeBriefly(cudaStream_t stream, int copies, int& next_copy,
                                   double microseconds,
                                   absl::FunctionRef<absl::Status(int)> launch);

}  // namespace quantd::bench
