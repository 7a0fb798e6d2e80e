#include "bench/cublas.h"

#include <dlfcn.h>
#include <library_types.h>

#include <tuple>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "formats/status.h"

namespace quantd::bench {
namespace {

// Values of cuBLAS's enums.
constexpr int kAsIs = 0;
constexpr int kTransposed = 1;
constexpr int kCompute32F = 68;
constexpr int kDefaultAlgorithm = -1;
constexpr int kAttributeTransposeA = 3;
constexpr int kAttributeFastSums = 25;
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
  cublas->stream_ = context.stream();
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

// Only cuBLASLt has FP8. It comes with cuBLAS, and takes the same handle.
absl::Status Cublas::Fp8Linear(const void* x, const void* w, void* y, int m, int n, int k) const {
  void* product = nullptr;
  std::vector<void*> layouts;  // Of w, x and y.
  const absl::Cleanup destroy = [&] {
    if (product != nullptr) Call("cublasLtMatmulDescDestroy", product).IgnoreError();
    for (void* layout : layouts) Call("cublasLtMatrixLayoutDestroy", layout).IgnoreError();
  };
  ABSL_RETURN_IF_ERROR(Call("cublasLtMatmulDescCreate", &product, kCompute32F, CUDA_R_32F));
  const auto set = [&](int attribute, auto value) {
    return Call("cublasLtMatmulDescSetAttribute", product, attribute, &value, sizeof(value));
  };
  ABSL_RETURN_IF_ERROR(set(kAttributeTransposeA, int32_t{kTransposed}));
  ABSL_RETURN_IF_ERROR(set(kAttributeFastSums, int8_t{1}));
  using Layout = std::tuple<cudaDataType, int64_t, int64_t>;
  for (const auto& [type, rows, columns] :
       {Layout(CUDA_R_8F_E4M3, k, n), Layout(CUDA_R_8F_E4M3, k, m), Layout(CUDA_R_16F, n, m)}) {
    void* layout = nullptr;
    ABSL_RETURN_IF_ERROR(Call("cublasLtMatrixLayoutCreate", &layout, type, rows, columns, rows));
    layouts.push_back(layout);
  }
  const float one = 1;
  const float zero = 0;
  const void* best_algorithm = nullptr;
  return Call("cublasLtMatmul", handle_, product, &one, w, layouts[0], x, layouts[1], &zero, y,
              layouts[2], y, layouts[2], best_algorithm, workspace_.get(), kWorkspaceBytes,
              stream_);
}

}  // namespace quantd::bench
