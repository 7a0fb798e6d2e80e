#include "formats/tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "formats/parallel.h"
#include "formats/placement.h"
#include "formats/status.h"

namespace quantd {
namespace {

// Touching fresh small pages takes longer than filling them.
void PreferHugePages(void* memory, size_t size) {
  constexpr size_t kHugePageBytes = size_t{2} << 20;
  if (size < 2 * kHugePageBytes) return;
  std::align(kHugePageBytes, kHugePageBytes, memory, size);
  madvise(memory, size / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
}

}  // namespace

std::string ShapeText(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::string PositionText(std::span<const int64_t> shape, int64_t index) {
  Shape position(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    position[axis] = index % shape[axis];
  }
  return ShapeText(position);
}

absl::StatusOr<int64_t> ByteSize(DType dtype, std::span<const int64_t> shape) {
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  if (shape.size() > kMaxRank) {
    return InvalidArgument("shape has ", shape.size(), " extents; use at most ", kMaxRank);
  }
  int64_t elements = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) {
      return InvalidArgument("shape is ", ShapeText(shape), "; extents must not be negative");
    }
    if (__builtin_mul_overflow(elements, std::max<int64_t>(extent, 1), &elements) ||
        elements > kMaxElements) {
      return InvalidArgument("shape is ", ShapeText(shape),
                             ", whose extents multiply to more than 2^56; use a smaller one");
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : elements * SizeOf(dtype);
}

Tensor::Tensor(DType dtype, Shape shape, const std::byte* data, int64_t size_bytes,
               std::shared_ptr<const void> owner)
    : dtype_(dtype),
      shape_(std::move(shape)),
      data_(data),
      size_bytes_(size_bytes),
      owner_(std::move(owner)) {}

absl::StatusOr<Tensor> Tensor::Zeros(DType dtype, Shape shape) {
  ABSL_ASSIGN_OR_RETURN(const int64_t size, ByteSize(dtype, shape));
  // calloc takes large blocks as untouched pages, so zeroing costs nothing extra.
  std::shared_ptr<void> memory(std::calloc(std::max<int64_t>(size, 1), 1), std::free);
  if (memory == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat("the host has no room for ", size,
                                                     " bytes of ", Name(dtype), " ",
                                                     ShapeText(shape), "; send a smaller tensor"));
  }
  PreferHugePages(memory.get(), size);
  const std::span bytes(static_cast<const std::byte*>(memory.get()), static_cast<size_t>(size));
  return Wrap(dtype, std::move(shape), bytes, std::move(memory));
}

absl::StatusOr<Tensor> Tensor::Wrap(DType dtype, Shape shape, std::span<const std::byte> bytes,
                                    std::shared_ptr<const void> owner) {
  ABSL_ASSIGN_OR_RETURN(const int64_t size, ByteSize(dtype, shape));
  if (std::cmp_not_equal(size, bytes.size())) {
    return InvalidArgument("data has ", bytes.size(), " bytes, but ", Name(dtype), " ",
                           ShapeText(shape), " takes ", size, "; correct the shape or the data");
  }
  Tensor tensor(dtype, std::move(shape), bytes.data(), size, std::move(owner));
  if (reinterpret_cast<uintptr_t>(bytes.data()) % SizeOf(dtype) != 0) return tensor.Clone();
  return tensor;
}

Tensor Tensor::Placeholder(DType dtype, Shape shape) {
  const int64_t size = ByteSize(dtype, shape).value();
  return {dtype, std::move(shape), nullptr, size, nullptr};
}

absl::StatusOr<Tensor> Tensor::Clone() const {
  ABSL_ASSIGN_OR_RETURN(Tensor copy, Zeros(dtype_, shape_));
  CopyBytes(copy.mutable_data<std::byte>(), bytes());
  return copy;
}

absl::StatusOr<Tensor> Tensor::Cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  ABSL_ASSIGN_OR_RETURN(Tensor result, Zeros(dtype, shape_));
  ParallelFor(size(), /*cost_per_item=*/1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) StoreFloat(dtype, result.mutable_data(), i, FloatAt(i));
  });
  return result;
}

Tensor Tensor::Reshaped(Shape shape) const {
  CHECK_EQ(ByteSize(dtype_, shape).value_or(-1), size_bytes_);
  return {dtype_, std::move(shape), data_, size_bytes_, owner_};
}

Tensor Tensor::Rows(int64_t first, int64_t count) const {
  CHECK(first >= 0 && count >= 0 && first + count <= dim(0));
  const int64_t row_bytes = size_bytes_ / std::max<int64_t>(dim(0), 1);
  Tensor result = *this;
  result.shape_[0] = count;
  result.data_ += first * row_bytes;
  result.size_bytes_ = count * row_bytes;
  return result;
}

std::string Tensor::Describe() const { return absl::StrCat(Name(dtype_), " ", ShapeText(shape_)); }

}  // namespace quantd
