// How a layout arranges one tensor of the plain form. A layout states its index function once, and
// the two functions here move elements through it in either direction.

#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "absl/status/statusor.h"
#include "formats/quantized.h"

namespace quantd::layouts {

// The place of element [row, column] in the packed tensor, counted in elements. It must be the sum
// of a function of the row and one of the column, as every permutation of index bits is. Rows that
// share a byte must lie in the same aligned run of 128.
using IndexFunction = std::function<int64_t(int64_t row, int64_t column)>;

struct Arrangement {
  // The packed tensor.
  std::string_view name;
  DType dtype;
  Shape shape;
  int bits;  // Of an element; 4-bit ones fill a word from its low end.

  // The plain one.
  DType plain_dtype;
  int64_t rows;
  int64_t columns;
  int plain_bits;

  IndexFunction index;
};

// For `columns` nibbles to a row: 4-bit codes, or the kept positions of 2:4.
Arrangement Nibbles(std::string_view name, DType dtype, Shape shape, const Quantized& m,
                    int64_t columns, IndexFunction index);

// For `columns` codes to a row, of 4 or 8 bits, as fields of int32 words.
Arrangement CodeWords(std::string_view name, Shape shape, const Quantized& m, int64_t columns,
                      IndexFunction index);

// For zero points, as fields as wide as the codes.
Arrangement ZeroWords(std::string_view name, Shape shape, const Quantized& m, IndexFunction index);

// For scales or offsets as [groups, N], where output n has the place order(n) in each row.
Arrangement ByGroup(std::string_view name, DType dtype, const Quantized& m,
                    int64_t (*order)(int64_t) = nullptr);

// Places that no element reaches are zero.
absl::StatusOr<Tensor> Scatter(const Arrangement& arrangement, const Tensor& plain);
// `packed` must have the arrangement's size.
absl::StatusOr<Tensor> Gather(const Arrangement& arrangement, const Tensor& packed);

// The same bytes under another type and shape.
absl::StatusOr<Tensor> Reinterpret(const Tensor& tensor, DType dtype, Shape shape);

// A tensor shaped like the int32 `words`, with change(word) for each.
absl::StatusOr<Tensor> MapWords(const Tensor& words, uint32_t (*change)(uint32_t));

// The order within each 8 that puts even elements in a word's low half and odd ones in its high
// half, so that one mask extracts two neighbours as a pair of 16-bit floats.
constexpr int64_t Interleaved(int64_t i) { return i / 8 * 8 + i % 8 / 2 + 4 * (i % 2); }

// How many codes an int32 holds.
inline int64_t WordCodes(const Quantized& m) { return 32 / CodeBits(m.scheme.preset); }

inline int64_t Groups(const Quantized& m) { return GroupCount(m.scheme, m.k); }

}  // namespace quantd::layouts
