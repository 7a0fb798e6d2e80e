// Matrices with a leading axis of experts.

#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "formats/quantized.h"

namespace quantd {

// The matrix of one expert, sharing its memory. A matrix without experts is its own expert 0.
Quantized ExpertOf(const Quantized& matrix, int64_t expert);

// Experts [first, first + count) of a matrix that has them, sharing its memory.
Quantized SliceExperts(const Quantized& matrix, int64_t first, int64_t count);

// How many matrices ExpertOf can return.
inline int64_t MatrixCount(const Quantized& matrix) {
  return matrix.experts > 0 ? matrix.experts : 1;
}

// `shape` behind an axis of so many experts, unless they are 0.
Shape WithExperts(int64_t experts, Shape shape);
// [n, k] or [experts, n, k].
Shape ShapeOf(const Quantized& matrix);
// For a `shape` of three extents. The message starts with "shape".
absl::Status CheckExpertShape(const Shape& shape);
// Refuses a sparse scheme.
absl::Status CheckMayHaveExperts(Sparsity sparsity);

// One matrix with all the experts of valid ones, in order. A block without experts is one. They
// must agree in N, K, scheme, the type of their scales and input_scale, but each keeps its tensor
// scale, zero points and g_idx. The result shares no memory with them.
absl::StatusOr<Quantized> StackExperts(std::span<const Quantized> blocks);

// Gives all the input_scale that clips least, or none if one has none. True if that changed any.
bool ShareInputScale(std::span<Quantized> blocks);

// Entry `index` of the first axis, without that axis. It shares the memory.
Tensor EntryOf(const Tensor& tensor, int64_t index);
// Tensors of one type and shape, along a new first axis.
absl::StatusOr<Tensor> StackEntries(std::span<const Tensor> entries);

}  // namespace quantd
