#include "kernels/cpu/cpu_device.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "formats/parallel.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/host_kernels.h"
#include "kernels/cpu/quantize.h"
#include "kernels/cpu/row_decoder.h"
#include "kernels/cpu/simd.h"

namespace quantd {
namespace {

void Dequantize(const QuantizedView& w, Tensor& out) {
  ParallelFor(w.n, w.k, [&](int64_t begin, int64_t end) {
    cpu::RowDecoder decoder(w);
    cpu::Chunk weights;
    for (int64_t n = begin; n < end; ++n) {
      for (int64_t k = 0; k < w.k; k += cpu::kChunkSize) {
        const int64_t count = std::min(cpu::kChunkSize, w.k - k);
        decoder.Decode(n, k, count, weights.data());
        cpu::Narrow(weights.data(), count, out.dtype(), out.mutable_data(), n * w.k + k);
      }
    }
  });
}

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(std::string name) {
  return MakeHostDevice(std::move(name),
                        absl::StrCat("CPU, ", HostThreadCount(), " threads, ", cpu::SimdName()),
                        {"cpu", cpu::Round, Dequantize, cpu::Gemm});
}

}  // namespace quantd
