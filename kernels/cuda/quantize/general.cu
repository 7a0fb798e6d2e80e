// Quantize and Dequantize on the GPU, for every scheme, rule, type and shape; the common cases have
// faster kernels of their own. These only share out the work. The arithmetic is that of job.h and
// decode.h, which is why the bits are the host's.

#include <algorithm>

#include "kernels/cuda/quantize.h"
#include "kernels/cuda/quantize/pieces.cuh"
#include "kernels/cuda/quantize/row_passes.cuh"

namespace quantd::cuda {
namespace {

constexpr int64_t kMaxBlocks = 1024;
// Dequantize gives a warp this many columns of a row at a time.
constexpr int kStripColumns = 1024;

__global__ void __launch_bounds__(kRowThreads, kResidentBlocks)
    RoundingKernel(const __grid_constant__ RoundingJob job, GroupScratch* all_scratch) {
  const int groups = static_cast<int>(job.groups());
  GroupScratch* scratch = all_scratch + int64_t{blockIdx.x} * groups;
  for (int64_t row = blockIdx.x; row < job.n; row += gridDim.x) {
    MeasureGroups(job, row, groups, scratch);
    __syncthreads();
    if (job.searches) {
      SearchGroups(job, row, groups, /*importance=*/nullptr, scratch);
      __syncthreads();
    }
    FitGroups(job, row, groups, scratch);
    __syncthreads();
    StoreRow(job, row, [&](int64_t /*column*/, int64_t group, float kept) {
      return job.Code(scratch[group].encoder, kept);
    });
  }
}

__global__ void __launch_bounds__(kRowThreads, kResidentBlocks)
    DequantizeKernel(const __grid_constant__ QuantizedView w, DType dtype, void* out) {
  const int64_t strips = CeilDiv(w.k, kStripColumns);
  for (int64_t task = blockIdx.x * kRowWarps + Warp(); task < w.n * strips;
       task += gridDim.x * kRowWarps) {
    const int64_t row = task / strips;
    const int64_t begin = task % strips * kStripColumns;
    const int64_t end = begin + kStripColumns < w.k ? begin + kStripColumns : w.k;
    for (int64_t column = begin + Lane(); column < end; column += kWarpSize) {
      StoreFloat(dtype, out, row * w.k + column, DequantizedAt(w, row, column));
    }
  }
}

}  // namespace

bool TryFastRounding(const RoundingJob& job, cudaStream_t stream) {
  return job.ByOwnRule() && job.setting.scheme.sparsity == Sparsity::kDense &&
         job.members == nullptr && job.k % kPieceSize == 0 && job.loss_unit == 1 &&
         job.setting.source_type != DType::kFloat32 &&
         (fast::TryIntegers(job, stream) || fast::TryMinifloats(job, stream));
}

int64_t RoundingScratchBytes(int64_t n, int64_t groups) {
  return std::min(n, kMaxBlocks) * groups * int64_t{sizeof(GroupScratch)};
}

cudaError_t LaunchRounding(const RoundingJob& job, void* scratch, cudaStream_t stream, bool* fast) {
  const bool launched = TryFastRounding(job, stream);
  if (fast != nullptr) *fast = launched;
  if (!launched) {
    RoundingKernel<<<std::min(job.n, kMaxBlocks), kRowThreads, 0, stream>>>(
        job, static_cast<GroupScratch*>(scratch));
  }
  return cudaGetLastError();
}

cudaError_t LaunchDequantize(const QuantizedView& w, DType dtype, void* out, cudaStream_t stream,
                             bool* fast) {
  const bool launched = TryFastDequantize(w, dtype, out, stream);
  if (fast != nullptr) *fast = launched;
  if (!launched) {
    const int64_t blocks = CeilDiv(w.n * CeilDiv(w.k, kStripColumns), kRowWarps);
    DequantizeKernel<<<std::min(blocks, 2 * kMaxBlocks), kRowThreads, 0, stream>>>(w, dtype, out);
  }
  return cudaGetLastError();
}

}  // namespace quantd::cuda
