// Brings a caller's tensors into the form that the other kernels take, and results back.

#include <algorithm>
#include <bit>

#include "kernels/cuda/chain/steps.h"

namespace quantd::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 8192;

// An element is 2^shift units.
template <typename Unit>
__global__ void __launch_bounds__(kThreads) CopyKernel(Strided to, Strided from, int shift) {
  for (int64_t row = blockIdx.y; row < to.rows; row += gridDim.y) {
    for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < to.columns << shift;
         i += int64_t{gridDim.x} * kThreads) {
      const auto unit_of = [&](const Strided& matrix) {
        std::byte* element =
            matrix.data + row * matrix.row_pitch + (i >> shift) * matrix.column_pitch;
        return reinterpret_cast<Unit*>(element) + (i & ((1 << shift) - 1));
      };
      *unit_of(to) = *unit_of(from);
    }
  }
}

__global__ void __launch_bounds__(kThreads) WidenKernel(float* to, Strided from) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= from.columns) return;
  uint32_t bits = 0;
  for (int byte = 0; byte < SizeOf(from.dtype); ++byte) {
    bits |= static_cast<uint32_t>(from.data[i * from.column_pitch + byte]) << 8 * byte;
  }
  const auto half = static_cast<uint16_t>(bits);
  to[i] = from.dtype == DType::kFloat32   ? BitsToFloat(bits)
          : from.dtype == DType::kFloat16 ? DecodeFloat16(half)
                                          : DecodeBFloat16(half);
}

}  // namespace

cudaError_t CopyStrided(const Strided& to, const Strided& from, cudaStream_t stream) {
  const int element_bytes = SizeOf(to.dtype);
  const bool by_rows = to.dtype == from.dtype && to.HasWholeRows() && from.HasWholeRows();
  uint64_t offsets = sizeof(uint4) | (by_rows ? to.row_bytes() : element_bytes);
  for (const Strided* matrix : {&to, &from}) {
    offsets |= reinterpret_cast<uintptr_t>(matrix->data) | matrix->row_pitch |
               (by_rows ? 0 : matrix->column_pitch);
  }
  const int unit_bytes = 1 << std::countr_zero(offsets);

  Strided target = to;
  Strided source = from;
  if (by_rows) {
    target.columns = to.row_bytes() / unit_bytes;
    target.column_pitch = source.column_pitch = unit_bytes;
  }
  const int shift =
      by_rows ? 0 : std::countr_zero(static_cast<unsigned>(element_bytes / unit_bytes));
  auto* kernel = unit_bytes == 16  ? CopyKernel<uint4>
                 : unit_bytes == 8 ? CopyKernel<uint64_t>
                 : unit_bytes == 4 ? CopyKernel<uint32_t>
                 : unit_bytes == 2 ? CopyKernel<uint16_t>
                                   : CopyKernel<uint8_t>;
  const int64_t across = std::min(CeilDiv(target.columns << shift, kThreads), kMostBlocks);
  const dim3 grid(across, std::min(to.rows, kMostBlocks / across));
  return Launcher{stream, false}.Launch(kernel, grid, kThreads, target, source, shift);
}

cudaError_t WidenRow(float* to, const Strided& from, cudaStream_t stream) {
  return Launcher{stream, false}.Launch(WidenKernel, CeilDiv(from.columns, kThreads), kThreads, to,
                                        from);
}

}  // namespace quantd::cuda
