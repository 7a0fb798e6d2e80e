#include "kernels/cuda/gemm/sm90/tensor_map.h"

#include <array>

#include "formats/status.h"
#include "kernels/cuda/common/driver.h"
#include "kernels/cuda/common/status.h"

namespace quantd::cuda {

absl::StatusOr<CUtensorMap> MapRows(void* data, int rows, int row_bytes, int box_rows,
                                    int box_bytes, int boxes) {
  using Wide = std::array<cuuint64_t, 3>;
  using Narrow = std::array<cuuint32_t, 3>;
  const auto row = static_cast<cuuint64_t>(row_bytes);
  const auto width = static_cast<cuuint32_t>(box_bytes);
  const Wide extents = {boxes > 1 ? width : row, static_cast<cuuint64_t>(rows), row / width};
  const Wide pitches = {row, width};
  const Narrow box = {width, static_cast<cuuint32_t>(box_rows), static_cast<cuuint32_t>(boxes)};
  const Narrow steps = {1, 1, 1};
  CUtensorMap map;
  const cudaError_t error = QUANTD_DRIVER(
      cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, boxes > 1 ? 3 : 2, data,
      extents.data(), pitches.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  ABSL_RETURN_IF_ERROR(ToStatus(error, "describing a tensor to TMA"));
  // CUTLASS clears this bit for tensors under 128 KiB on drivers up to CUDA 13.1, so we do too.
  if (DriverVersion() <= 13010 && int64_t{rows} * row_bytes < (128 << 10)) {
    map.opaque[1] &= ~(1ULL << 21);
  }
  return map;
}

}  // namespace quantd::cuda
