#include "devices/cuda/shared_block.h"

#include <algorithm>

#include "formats/host_device.h"
#include "formats/status.h"
#include "kernels/cuda/common/driver.h"
#include "kernels/cuda/common/status.h"

namespace quantd::cuda {
namespace {

constexpr CUmemAllocationHandleType kAsFile = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemAllocationProp Exportable(int ordinal) {
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
          .requestedHandleTypes = kAsFile,
          .location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal}};
}

}  // namespace

absl::StatusOr<int64_t> SharedBlock::PaddedSize(int ordinal, int64_t size_bytes) {
  const CUmemAllocationProp properties = Exportable(ordinal);
  size_t granule = 0;
  const cudaError_t error = QUANTD_DRIVER(cuMemGetAllocationGranularity, &granule, &properties,
                                          CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  ABSL_RETURN_IF_ERROR(ToStatus(error, "asking about memory to share"));
  return RoundUp(std::max<int64_t>(size_bytes, 1), static_cast<int64_t>(granule));
}

absl::StatusOr<std::unique_ptr<SharedBlock>> SharedBlock::Create(int ordinal, int64_t size_bytes) {
  ABSL_ASSIGN_OR_RETURN(const int64_t padded, PaddedSize(ordinal, size_bytes));
  const CUmemAllocationProp properties = Exportable(ordinal);
  CUmemGenericAllocationHandle handle = 0;
  const cudaError_t error = QUANTD_DRIVER(cuMemCreate, &handle, padded, &properties, 0);
  ABSL_RETURN_IF_ERROR(ToStatus(error, "taking memory to share"));
  std::unique_ptr<SharedBlock> block(new SharedBlock(ordinal, padded, handle));
  ABSL_RETURN_IF_ERROR(block->Map(CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
  return block;
}

absl::StatusOr<std::unique_ptr<SharedBlock>> SharedBlock::Import(int ordinal, int64_t size_bytes,
                                                                 const UniqueFd& exported) {
  ABSL_ASSIGN_OR_RETURN(const int64_t padded, PaddedSize(ordinal, size_bytes));
  CUmemGenericAllocationHandle handle = 0;
  const cudaError_t error =
      QUANTD_DRIVER(cuMemImportFromShareableHandle, &handle,
                    reinterpret_cast<void*>(intptr_t{exported.get()}), kAsFile);
  ABSL_RETURN_IF_ERROR(ToStatus(error, "importing shared memory"));
  std::unique_ptr<SharedBlock> block(new SharedBlock(ordinal, padded, handle));
  ABSL_RETURN_IF_ERROR(block->Map(CU_MEM_ACCESS_FLAGS_PROT_READ));
  return block;
}

absl::Status SharedBlock::Map(CUmemAccess_flags access) {
  const CUmemAccessDesc description{{CU_MEM_LOCATION_TYPE_DEVICE, ordinal_}, access};
  cudaError_t error = QUANTD_DRIVER(cuMemAddressReserve, &address_, size_bytes_, 0, 0, 0);
  if (error == cudaSuccess) error = QUANTD_DRIVER(cuMemMap, address_, size_bytes_, 0, handle_, 0);
  is_mapped_ = error == cudaSuccess;
  if (is_mapped_) error = QUANTD_DRIVER(cuMemSetAccess, address_, size_bytes_, &description, 1);
  return ToStatus(error, "mapping shared memory");
}

SharedBlock::~SharedBlock() {
  cudaSetDevice(ordinal_);
  if (is_mapped_) QUANTD_DRIVER(cuMemUnmap, address_, size_bytes_);
  if (address_ != 0) QUANTD_DRIVER(cuMemAddressFree, address_, size_bytes_);
  QUANTD_DRIVER(cuMemRelease, handle_);
}

absl::StatusOr<UniqueFd> SharedBlock::Export() const {
  int fd = -1;
  const cudaError_t error = QUANTD_DRIVER(cuMemExportToShareableHandle, &fd, handle_, kAsFile, 0);
  ABSL_RETURN_IF_ERROR(ToStatus(error, "exporting shared memory"));
  return UniqueFd(fd);
}

}  // namespace quantd::cuda
