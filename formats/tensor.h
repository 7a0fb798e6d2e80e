#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "formats/dtype.h"

namespace quantd {

using Shape = std::vector<int64_t>;

inline constexpr size_t kMaxRank = 8;

// Such as "[64, 128]".
std::string ShapeText(std::span<const int64_t> shape);

// Where element `index` lies in a row-major array of `shape`, such as "[5, 77]".
std::string PositionText(std::span<const int64_t> shape, int64_t index);

// The size of such a tensor. InvalidArgument for a negative extent, more than kMaxRank extents, or
// non-zero extents whose product passes 2^56, so that index arithmetic never overflows.
absl::StatusOr<int64_t> ByteSize(DType dtype, std::span<const int64_t> shape);

// A row-major array in host memory. Copies share the elements: whoever allocates a tensor fills
// it, and from then on it is read-only.
class Tensor {
 public:
  // An empty float32 vector.
  Tensor() = default;

  // Zero-filled. ResourceExhausted if the memory cannot be had.
  static absl::StatusOr<Tensor> Zeros(DType dtype, Shape shape);

  // A tensor over `bytes`, which `owner` keeps alive (null if the caller does). InvalidArgument if
  // their size is not that of the shape. Bytes that are not aligned for `dtype` are copied.
  static absl::StatusOr<Tensor> Wrap(DType dtype, Shape shape, std::span<const std::byte> bytes,
                                     std::shared_ptr<const void> owner);

  // Stands for a tensor that lies elsewhere, or does not exist yet: its elements must not be read.
  // `shape` has passed ByteSize.
  static Tensor Placeholder(DType dtype, Shape shape);

  // A copy that shares nothing with this tensor or its owner.
  absl::StatusOr<Tensor> Clone() const;

  // The values of a float tensor, rounded to another float type. Shares if the type is the same.
  absl::StatusOr<Tensor> Cast(DType dtype) const;

  // The same elements under a shape with the same count.
  Tensor Reshaped(Shape shape) const;

  // Shares `count` entries of the first axis, from `first`.
  Tensor Rows(int64_t first, int64_t count) const;

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t dim(int axis) const { return shape_[axis]; }
  int64_t size() const { return size_bytes_ / SizeOf(dtype_); }
  int64_t size_bytes() const { return size_bytes_; }
  std::span<const std::byte> bytes() const { return {data_, static_cast<size_t>(size_bytes_)}; }

  template <typename T = void>
  const T* data() const {
    return static_cast<const T*>(static_cast<const void*>(data_));
  }
  // Only for the code that made this tensor with Zeros or Clone, before it is shared.
  template <typename T = void>
  T* mutable_data() {
    return const_cast<T*>(data<T>());
  }

  // Element `index` of a tensor of a float type or int8.
  float FloatAt(int64_t index) const { return LoadFloat(dtype_, data_, index); }

  // Such as "float16 [64, 128]".
  std::string Describe() const;

 private:
  Tensor(DType dtype, Shape shape, const std::byte* data, int64_t size_bytes,
         std::shared_ptr<const void> owner);

  DType dtype_ = DType::kFloat32;
  Shape shape_ = {0};
  const std::byte* data_ = nullptr;
  int64_t size_bytes_ = 0;
  std::shared_ptr<const void> owner_;
};

}  // namespace quantd
