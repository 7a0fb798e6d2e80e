// The kernels without tensor cores. All pointers are to device memory, and they are only enqueued.

#pragma once

#include "kernels/cuda/gemm/activations.h"
#include "kernels/cuda/layout/slab_codec.h"

namespace quantd::cuda {

inline constexpr int kPlainTileTokens = 16;

// Any scheme and any types, without tensor cores.
cudaError_t PlainGemm(const SlabMatrix& matrix, const Operands& x, const RoutedRows& routed,
                      const Epilogue& epilogue, cudaStream_t stream);

// Applies `epilogue` to sums [m, pitch], for rows of y that a kernel cannot store itself.
cudaError_t FinishSums(const float* sums, int64_t pitch, const Epilogue& epilogue,
                       cudaStream_t stream);

}  // namespace quantd::cuda
