// The measurements. Each starts what it needs, checks every timed result, and prints its rows.

#pragma once

#include "absl/status/status.h"
#include "bench/calls/rig.h"

namespace quantd::bench {

absl::Status MeasureLatency(const Rig& rig);
absl::Status MeasureBatching(const Rig& rig);
absl::Status MeasureChain(const Rig& rig);
absl::Status MeasureTopK(const Rig& rig);
absl::Status MeasureUpload(const Rig& rig);

}  // namespace quantd::bench
