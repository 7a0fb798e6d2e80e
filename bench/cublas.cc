#include "bench/cublas.h"

#include <dlfcn.h>
#include <library_types.h>

#include <vector>

#include "absl/strings/str_join.h"
#include "formats/status.h"

namespace quantd::bench {
namespace {

// Values of cuBLAS's enums.
constexpr int kAsIs = 0;
constexpr int kTransposed = 1;
constexpr int kCompute32F = 68;
constexpr int kDefaultAlgorithm = -1;
// What NVIDIA recommends for Hopper; with less, some split-K kernels are not considered.
constexpr size_t kWorkspaceBytes = 32 << 20;

}  // namespace

template <typename... Arguments>
absl::Status Cublas::Call(const char* name, Arguments... arguments) const {
  auto* function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
  if (function == nullptr) return absl::NotFoundError(absl::StrCat("cuBLAS has no ", name));
  const int status = function(arguments...);
  if (status == 0) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(name, " failed with status ", status));
}

absl::StatusOr<std::unique_ptr<Cublas>> Cublas::Load(cuda::Context& context,
                                                     const std::string& library) {
  std::vector<std::string> names = {library};
  if (library.empty())
    names = {"libcublas.so.13", "libcublas.so.12", "/usr/local/cuda/lib64/libcublas.so"};
  void* loaded = nullptr;
  for (const std::string& name : names) {
    if (loaded == nullptr) loaded = dlopen(name.c_str(), RTLD_NOW);
  }
  if (loaded == nullptr) {
    return absl::NotFoundError(absl::StrCat("cuBLAS is not at ", absl::StrJoin(names, " or "),
                                            "; name the file with --cublas"));
  }
  std::unique_ptr<Cublas> cublas(new Cublas(loaded));
  ABSL_ASSIGN_OR_RETURN(cublas->workspace_, context.Allocate(kWorkspaceBytes));
  ABSL_RETURN_IF_ERROR(cublas->Call("cublasCreate_v2", &cublas->handle_));
  ABSL_RETURN_IF_ERROR(cublas->Call("cublasSetStream_v2", cublas->handle_, context.stream()));
  ABSL_RETURN_IF_ERROR(cublas->Call("cublasSetWorkspace_v2", cublas->handle_,
                                    cublas->workspace_.get(), kWorkspaceBytes));
  int version = 0;
  ABSL_RETURN_IF_ERROR(cublas->Call("cublasGetVersion_v2", cublas->handle_, &version));
  cublas->version_ = absl::StrCat(version / 10000, ".", version / 100 % 100, ".", version % 100);
  return cublas;
}

Cublas::~Cublas() {
  if (handle_ != nullptr) Call("cublasDestroy_v2", handle_).IgnoreError();
}

absl::Status Cublas::Linear(const void* x, const void* w, void* y, int m, int n, int k) const {
  const float one = 1;
  const float zero = 0;
  // cuBLAS is column-major, so it computes the transpose.
  return Call("cublasGemmEx", handle_, kTransposed, kAsIs, n, m, k, &one, w, CUDA_R_16F, k, x,
              CUDA_R_16F, k, &zero, y, CUDA_R_16F, n, kCompute32F, kDefaultAlgorithm);
}

}  // namespace quantd::bench
