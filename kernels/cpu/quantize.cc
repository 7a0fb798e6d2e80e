#include "kernels/cpu/quantize.h"

#include "formats/parallel.h"
#include "kernels/cpu/row_rounder.h"

namespace quantd::cpu {

void Round(const RoundingJob& job) {
  ParallelFor(job.n, job.k, [&](int64_t begin, int64_t end) {
    RowRounder rounder(job);
    for (int64_t row = begin; row < end; ++row) rounder.Round(row);
  });
}

}  // namespace quantd::cpu
