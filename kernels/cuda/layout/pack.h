// Arranging a matrix in slabs. All pointers are to device memory, and the kernels are only
// enqueued.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/layout/slab_codec.h"

namespace quantd::cuda {

// Fills `matrix`, which has `slabs` slabs of zeros.
cudaError_t PackSlabs(const SlabSource& source, const SlabMatrix& matrix, int64_t slabs,
                      cudaStream_t stream);

// Fills `live`, which is zeros, from the runs of `matrix`.
cudaError_t MarkLiveSlabs(const SlabMatrix& matrix, LiveSlabs* live, cudaStream_t stream);

// Fails with cudaErrorNoKernelImageForDevice if the build has no code for the current GPU.
cudaError_t ProbeMachineCode();

}  // namespace quantd::cuda
