#pragma once

#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "bench/measure.h"

namespace quantd::bench {

std::vector<std::string> ExpertModels();

// Times whole layers of experts in bfloat16, from the sorting of routes to their weighted sum, with
// even and with skewed routes. Without `token_counts` it takes 1 to 4096. A wrong result is an
// error.
absl::Status MeasureExperts(cuda::Gpu& gpu, std::span<const std::string> models,
                            const Workload& workload, std::vector<int64_t> token_counts,
                            std::ostream& report);

}  // namespace quantd::bench
