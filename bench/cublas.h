#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "devices/cuda/context.h"

namespace quantd::bench {

// The host's cuBLAS, loaded at run time so that nothing has to link it.
class Cublas {
 public:
  // `library` is a path; empty looks in the usual places.
  static absl::StatusOr<std::unique_ptr<Cublas>> Load(cuda::Context& context,
                                                      const std::string& library);
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;
  ~Cublas();

  const std::string& version() const { return version_; }

  // Enqueues y[m, n] = x[m, k] * w[n, k]^T in float16 with float32 sums, as PyTorch's linear does.
  absl::Status Linear(const void* x, const void* w, void* y, int m, int n, int k) const;
  // The same from x and w in e4m3, with the fast sums that stay in the tensor cores.
  absl::Status Fp8Linear(const void* x, const void* w, void* y, int m, int n, int k) const;

 private:
  explicit Cublas(void* library) : library_(library) {}

  template <typename... Arguments>
  absl::Status Call(const char* name, Arguments... arguments) const;

  void* library_;
  void* handle_ = nullptr;
  cudaStream_t stream_ = nullptr;
  cuda::DeviceMemory workspace_;
  std::string version_;
};

}  // namespace quantd::bench
