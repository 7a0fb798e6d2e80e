#include "kernels/cpu/quantize.h"

#include <algorithm>

#include "formats/parallel.h"
#include "kernels/cpu/row_rounder.h"

namespace quantd::cpu {

void Round(const RoundingJob& job) {
  ParallelFor(job.n, job.k, [&](int64_t begin, int64_t end) {
    RowRounder rounder(job);
    for (int64_t row = begin; row < end; ++row) rounder.Round(row);
  });
}

void Dequantize(const QuantizedView& w, Tensor& out) {
  ParallelFor(w.n, w.k, [&](int64_t begin, int64_t end) {
    RowDecoder decoder(w);
    Chunk weights;
    for (int64_t n = begin; n < end; ++n) {
      for (int64_t k = 0; k < w.k; k += kChunkSize) {
        const int64_t count = std::min(kChunkSize, w.k - k);
        decoder.Decode(n, k, count, weights.data());
        Narrow(weights.data(), count, out.dtype(), out.mutable_data(), n * w.k + k);
      }
    }
  });
}

}  // namespace quantd::cpu
