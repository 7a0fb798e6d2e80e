#include "kernels/cuda/layout/fp4_operands.h"

#include <algorithm>

#include "formats/layouts/nvfp4_swizzle.h"
#include "formats/parallel.h"
#include "formats/status.h"

namespace quantd::cuda {

absl::StatusOr<Fp4Operands> ArrangeFp4(const Quantized& matrix) {
  const int64_t rows = Fp4PaddedN(matrix.n);
  const int64_t row_bytes = Fp4PaddedK(matrix.k) / 2;
  const int64_t padded_blocks = Fp4PaddedK(matrix.k) / kNvfp4GroupSize;
  const int64_t blocks = matrix.k / kNvfp4GroupSize;
  Fp4Operands operands;
  ABSL_ASSIGN_OR_RETURN(operands.codes, Tensor::Zeros(DType::kUInt8, {rows, row_bytes}));
  ABSL_ASSIGN_OR_RETURN(operands.scales,
                        Tensor::Zeros(DType::kE4m3, {SwizzledScaleBytes(rows, padded_blocks)}));
  ParallelFor(matrix.n, matrix.k, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      std::copy_n(matrix.codes.data<uint8_t>() + n * matrix.k / 2, matrix.k / 2,
                  operands.codes.mutable_data<uint8_t>() + n * row_bytes);
      for (int64_t block = 0; block < blocks; ++block) {
        operands.scales.mutable_data<uint8_t>()[SwizzledScaleIndex(n, block, padded_blocks)] =
            matrix.scales->data<uint8_t>()[n * blocks + block];
      }
    }
  });
  return operands;
}

}  // namespace quantd::cuda
