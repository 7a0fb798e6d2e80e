#include "client/checkpoint/transpose.h"

#include <algorithm>

#include "formats/status.h"

namespace quantd::checkpoint {
namespace {

// The source's rows of one strip stay in the first-level cache, whatever their stride.
constexpr int64_t kStripRows = 8;
constexpr int64_t kStripColumns = 256;

template <typename T>
void Transpose(const T* from, int64_t stride, int64_t rows, int64_t columns, T* to) {
  for (int64_t left = 0; left < columns; left += kStripColumns) {
    const int64_t right = std::min(left + kStripColumns, columns);
    for (int64_t top = 0; top < rows; top += kStripRows) {
      const int64_t bottom = std::min(top + kStripRows, rows);
      for (int64_t c = left; c < right; ++c) {
        for (int64_t r = top; r < bottom; ++r) to[c * rows + r] = from[r * stride + c];
      }
    }
  }
}

}  // namespace

absl::StatusOr<Tensor> TransposeColumns(const Tensor& matrix, int64_t first, int64_t count) {
  const int64_t rows = matrix.dim(0);
  ABSL_ASSIGN_OR_RETURN(Tensor result, Tensor::Zeros(matrix.dtype(), {count, rows}));
  const auto transpose_as = [&]<typename T>(T /*element*/) {
    Transpose(matrix.data<T>() + first, matrix.dim(1), rows, count, result.mutable_data<T>());
  };
  switch (SizeOf(matrix.dtype())) {
    case 1:
      transpose_as(uint8_t{});
      break;
    case 2:
      transpose_as(uint16_t{});
      break;
    case 4:
      transpose_as(uint32_t{});
      break;
    default:
      return InvalidArgument("cannot transpose a tensor of ", matrix.Describe());
  }
  return result;
}

}  // namespace quantd::checkpoint
