#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace quantd::cuda {

// Programmatic dependent launch (PDL), from sm90: a kernel may start before the one ahead of it has
// ended. It must call ptx::WaitForPreviousKernel before it reads that one's results, and before it
// writes anything.
inline cudaLaunchAttribute PdlAttribute() {
  return {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
          .val = {.programmaticStreamSerializationAllowed = 1}};
}

// Which of an operation's kernels have PDL.
enum class Pdl : uint8_t { kNone, kAllButFirst, kAll };

// That of the operation which follows one with `pdl`.
constexpr Pdl After(Pdl pdl) { return pdl == Pdl::kNone ? Pdl::kNone : Pdl::kAll; }

// Where a kernel goes, and whether with PDL.
struct Launcher {
  cudaStream_t stream;
  bool pdl;
  size_t shared_bytes = 0;

  template <typename... Parameters, typename... Arguments>
  cudaError_t Launch(void (*kernel)(Parameters...), dim3 grid, int threads,
                     const Arguments&... arguments) const {
    cudaLaunchAttribute attribute = PdlAttribute();
    const cudaLaunchConfig_t config{grid,   dim3(threads), shared_bytes,
                                    stream, &attribute,    pdl ? 1U : 0U};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  }
};

}  // namespace quantd::cuda
