// Lets a tensor be made where it is needed next, such as in memory that another process maps.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "formats/tensor.h"

namespace quantd {

class Placement {
 public:
  // A tensor whose elements are undefined, or nothing if it is to go in ordinary memory.
  virtual std::optional<Tensor> Place(DType dtype, const Shape& shape) = 0;

 protected:
  ~Placement() = default;
};

// While it lives, `placement` is that of this thread. Null means none.
class PlacementScope {
 public:
  explicit PlacementScope(Placement* placement);
  PlacementScope(const PlacementScope&) = delete;
  PlacementScope& operator=(const PlacementScope&) = delete;
  ~PlacementScope();

 private:
  Placement* const outer_;
};

// Whether this thread has a placement.
bool HasPlacement();

// A tensor from this thread's placement, or else in ordinary memory. The caller must write every
// byte. Another process may change them at any time, so none that is read back may decide an index
// or a size.
absl::StatusOr<Tensor> PlacedTensor(DType dtype, Shape shape);
// The same, filled with zeros.
absl::StatusOr<Tensor> PlacedZeros(DType dtype, Shape shape);

// On several threads if it is large, since one copies at a fraction of the pace of memory.
void CopyBytes(std::byte* to, std::span<const std::byte> from);

}  // namespace quantd
