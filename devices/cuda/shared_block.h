#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "formats/unique_fd.h"

namespace quantd::cuda {

// Device memory that several processes can map. It lives until the last has unmapped it, whichever
// made it. Destroying a block waits for nothing.
class SharedBlock {
 public:
  // What a block of at least `size_bytes` takes, which is a multiple of 2 MiB on today's GPUs.
  static absl::StatusOr<int64_t> PaddedSize(int ordinal, int64_t size_bytes);

  // The contents are undefined.
  static absl::StatusOr<std::unique_ptr<SharedBlock>> Create(int ordinal, int64_t size_bytes);
  // Maps read-only what another process created with that size and exported.
  static absl::StatusOr<std::unique_ptr<SharedBlock>> Import(int ordinal, int64_t size_bytes,
                                                             const UniqueFd& exported);
  SharedBlock(const SharedBlock&) = delete;
  SharedBlock& operator=(const SharedBlock&) = delete;
  ~SharedBlock();

  // Whoever gets it can also write the block. CUDA has no way to prevent that.
  absl::StatusOr<UniqueFd> Export() const;

  std::byte* data() const { return reinterpret_cast<std::byte*>(address_); }
  int64_t size_bytes() const { return size_bytes_; }

 private:
  SharedBlock(int ordinal, int64_t size_bytes, CUmemGenericAllocationHandle handle)
      : ordinal_(ordinal), size_bytes_(size_bytes), handle_(handle) {}

  absl::Status Map(CUmemAccess_flags access);

  int ordinal_;
  int64_t size_bytes_;
  CUmemGenericAllocationHandle handle_;
  CUdeviceptr address_ = 0;
  bool is_mapped_ = false;
};

}  // namespace quantd::cuda
