#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace quantd {

// The number of threads that ParallelFor spreads over: the CPUs that the process may run on.
int HostThreadCount();

// Calls body(begin, end) on disjoint ranges that cover [0, count), and returns when all are done.
// `cost_per_item` is roughly the number of elements that one item touches: little work stays on
// the calling thread. Safe to call from several threads at once, and from within a body.
void ParallelFor(int64_t count, int64_t cost_per_item,
                 absl::FunctionRef<void(int64_t begin, int64_t end)> body);

}  // namespace quantd
