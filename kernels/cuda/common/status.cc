#include "kernels/cuda/common/status.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"

namespace quantd::cuda {
namespace {

// After these, all CUDA work of the process fails.
bool IsSticky(cudaError_t error) {
  constexpr std::array kSticky = {
      cudaErrorECCUncorrectable,    cudaErrorNvlinkUncorrectable, cudaErrorContained,
      cudaErrorIllegalAddress,      cudaErrorLaunchTimeout,       cudaErrorAssert,
      cudaErrorHardwareStackError,  cudaErrorIllegalInstruction,  cudaErrorMisalignedAddress,
      cudaErrorInvalidAddressSpace, cudaErrorInvalidPc,           cudaErrorLaunchFailure,
      cudaErrorTensorMemoryLeak,    cudaErrorMpsClientTerminated, cudaErrorExternalDevice};
  return std::ranges::count(kSticky, error) > 0;
}

}  // namespace

absl::Status ToStatus(cudaError_t error, std::string_view doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Or the next launch would report it again.
  if (error == cudaErrorMemoryAllocation) {
    return absl::ResourceExhaustedError(absl::StrCat("the GPU ran out of memory while ", doing,
                                                     "; delete a weight or send a smaller tensor"));
  }
  return {IsSticky(error) ? absl::StatusCode::kUnavailable : absl::StatusCode::kInternal,
          absl::StrCat("CUDA failed while ", doing, ": ", cudaGetErrorString(error), " (",
                       cudaGetErrorName(error), ")")};
}

}  // namespace quantd::cuda
