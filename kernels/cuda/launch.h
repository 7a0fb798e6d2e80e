// The kernels that every architecture shares. All pointers are to device memory, and each function
// only enqueues.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "formats/rules/activations.h"
#include "kernels/cuda/epilogue.h"
#include "kernels/cuda/slab_codec.h"

namespace quantd::cuda {

// Activations as a GEMM kernel takes them.
struct Operands {
  void* data = nullptr;
  DType dtype = DType::kFloat16;  // kUInt8 stands for e2m1 codes, two to a byte.
  int columns = 0;                // Of each row, the zeros that pad it included.
  // With e2m1 codes: their block scales, swizzled. The padding must be zero already.
  uint8_t* block_scales = nullptr;
  // If each span of kFp8BlockSize inputs has a scale, and the data are codes: by SpanScaleIndex.
  float* span_scales = nullptr;
};

inline constexpr int kLargestParts = 1024;

struct ActivationArgs {
  const void* x = nullptr;  // [m, k] of rule.source
  int64_t m = 0;
  int k = 0;
  ActivationRule rule;
  // As in SlabSource: the input in each of the first `ordered_columns` columns. Null keeps the
  // order.
  const int32_t* order = nullptr;
  int ordered_columns = 0;
  Operands operands;  // Its columns are a multiple of 16. Without data, only the scales are made.
  // [m]: each row's factor, or NaN for a row that is not finite. Null if neither is needed.
  float* token_scales = nullptr;
  uint32_t* tensor_largest = nullptr;  // [kLargestParts]: scratch for scaling per tensor.

  int64_t MovedBytes() const {
    const int reads = rule.scaling == InputScaling::kPerTensor ? 2 : 1;
    return m * (int64_t{reads} * k * SizeOf(rule.source) +
                int64_t{operands.columns} * SizeOf(operands.dtype));
  }
};

// Lets a kernel start before the one ahead of it has ended, from sm90. It must then call
// ptx::WaitForPreviousKernel before it reads that one's results, and before it writes anything.
inline cudaLaunchAttribute StartEarly() {
  return {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
          .val = {.programmaticStreamSerializationAllowed = 1}};
}

// Which of an operation's kernels do so.
enum class EarlyStart : uint8_t { kNone, kAllButFirst, kAll };

// Orders, pads and quantizes the activations.
cudaError_t PrepareActivations(const ActivationArgs& args, EarlyStart early, cudaStream_t stream);

// Fills `matrix`, which has `slabs` slabs of zeros.
cudaError_t PackSlabs(const SlabSource& source, const SlabMatrix& matrix, int64_t slabs,
                      cudaStream_t stream);

// Fills `live`, which is zeros, from the runs of `matrix`.
cudaError_t MarkLiveSlabs(const SlabMatrix& matrix, LiveSlabs* live, cudaStream_t stream);

// Any scheme and any types, without tensor cores.
cudaError_t PlainGemm(const SlabMatrix& matrix, const Operands& x, const Epilogue& epilogue,
                      cudaStream_t stream);

// Applies `epilogue` to sums [m, pitch], for kernels that have none of their own.
cudaError_t FinishSums(const float* sums, int64_t pitch, const Epilogue& epilogue,
                       cudaStream_t stream);

// Fails with cudaErrorNoKernelImageForDevice if the build has no code for the current GPU.
cudaError_t ProbeMachineCode();

}  // namespace quantd::cuda
