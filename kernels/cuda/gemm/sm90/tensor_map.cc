#include "kernels/cuda/gemm/sm90/tensor_map.h"

#include <array>

#include "formats/status.h"
#include "kernels/cuda/common/driver.h"
#include "kernels/cuda/common/status.h"

namespace quantd::cuda {

absl::StatusOr<CUtensorMap> MapRows(void* data, int rows, int row_bytes, int box_rows,
                                    int box_bytes) {
  const std::array extents = {static_cast<cuuint64_t>(row_bytes), static_cast<cuuint64_t>(rows)};
  const std::array box = {static_cast<cuuint32_t>(box_bytes), static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps = {1, 1};
  CUtensorMap map;
  const cudaError_t error = QUANTD_DRIVER(
      cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, data, extents.data(),
      /*globalStrides=*/extents.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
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
