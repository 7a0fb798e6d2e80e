#include "formats/layouts/arrangement.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "formats/parallel.h"
#include "formats/placement.h"
#include "formats/status.h"

namespace quantd::layouts {
namespace {

// Work goes in strips of 128 rows by 8 columns. Either side of a transpose then has at most 8 cache
// lines in use at once, which fit the first-level cache whatever their stride.
constexpr int kStripRows = 128;
constexpr int kStripColumns = 8;

template <int kBits>
uint32_t Load(const uint8_t* data, int64_t index) {
  if constexpr (kBits == 4) return LoadNibble(data, index);
  uint32_t value = 0;
  std::memcpy(&value, data + index * (kBits / 8), kBits / 8);
  return value;
}

// The place must hold zero.
template <int kBits>
void Store(uint8_t* data, int64_t index, uint32_t value) {
  if constexpr (kBits == 4) {
    data[index >> 1] |= value << (4 * (index & 1));
  } else {
    std::memcpy(data + index * (kBits / 8), &value, kBits / 8);
  }
}

template <int kPlainBits, int kBits, bool kToPlain>
void MoveRows(const Arrangement& a, int64_t first_row, const uint8_t* from, uint8_t* to) {
  const int64_t rows = std::min<int64_t>(kStripRows, a.rows - first_row);
  const int64_t row_bytes = CeilDiv(a.columns * kPlainBits, 8);
  const int64_t origin = a.index(0, 0);
  std::array<int64_t, kStripRows> row_place{};
  for (int64_t r = 0; r < rows; ++r) row_place[r] = a.index(first_row + r, 0) - origin;

  for (int64_t first_column = 0; first_column < a.columns; first_column += kStripColumns) {
    const int64_t columns = std::min<int64_t>(kStripColumns, a.columns - first_column);
    std::array<int64_t, kStripColumns> column_place{};
    for (int64_t c = 0; c < columns; ++c) column_place[c] = a.index(0, first_column + c);
    // Where a layout keeps a strip's columns together, as gptq does, their bytes move as they are.
    bool is_run = kPlainBits == kBits && columns == kStripColumns;
    for (int c = 1; c < columns; ++c) is_run = is_run && column_place[c] == column_place[0] + c;
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t run = (first_row + r) * row_bytes + first_column * kPlainBits / 8;
      if (const int64_t bit = (row_place[r] + column_place[0]) * kBits; is_run && bit % 8 == 0) {
        std::memcpy(to + (kToPlain ? run : bit / 8), from + (kToPlain ? bit / 8 : run),
                    kStripColumns * kBits / 8);
        continue;
      }
#pragma GCC unroll kStripColumns
      for (int c = 0; c < kStripColumns; ++c) {
        if (c == columns) break;
        const int64_t place = row_place[r] + column_place[c];
        if constexpr (kToPlain) {
          Store<kPlainBits>(to + run, c, Load<kBits>(from, place));
        } else {
          Store<kBits>(to, place, Load<kPlainBits>(from + run, c));
        }
      }
    }
  }
}

template <bool kToPlain>
auto ChooseMover(const Arrangement& a) {
  switch (a.bits) {
    case 4:
      return a.plain_bits == 4 ? MoveRows<4, 4, kToPlain> : MoveRows<8, 4, kToPlain>;
    case 8:
      return MoveRows<8, 8, kToPlain>;
    case 16:
      return MoveRows<16, 16, kToPlain>;
    default:
      return MoveRows<32, 32, kToPlain>;
  }
}

template <bool kToPlain>
absl::StatusOr<Tensor> Move(const Arrangement& a, const Tensor& from, DType dtype, Shape shape) {
  ABSL_ASSIGN_OR_RETURN(Tensor to, PlacedZeros(dtype, std::move(shape)));
  const auto move_rows = ChooseMover<kToPlain>(a);
  ParallelFor(CeilDiv(a.rows, kStripRows), kStripRows * a.columns, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      move_rows(a, i * kStripRows, from.data<uint8_t>(), to.mutable_data<uint8_t>());
    }
  });
  return to;
}

}  // namespace

Arrangement Nibbles(std::string_view name, DType dtype, Shape shape, const Quantized& m,
                    int64_t columns, IndexFunction index) {
  return {name, dtype, std::move(shape), 4, DType::kUInt8, m.n, columns, 4, std::move(index)};
}

Arrangement CodeWords(std::string_view name, Shape shape, const Quantized& m, int64_t columns,
                      IndexFunction index) {
  Arrangement codes = Nibbles(name, DType::kInt32, std::move(shape), m, columns, std::move(index));
  codes.bits = codes.plain_bits = CodeBits(m.scheme.preset);
  return codes;
}

Arrangement ZeroWords(std::string_view name, Shape shape, const Quantized& m, IndexFunction index) {
  Arrangement zeros = CodeWords(name, std::move(shape), m, Groups(m), std::move(index));
  zeros.plain_bits = 8;
  return zeros;
}

Arrangement ByGroup(std::string_view name, DType dtype, const Quantized& m,
                    int64_t (*order)(int64_t)) {
  const int bits = 8 * SizeOf(dtype);
  const auto index = [rows = m.n, order](int64_t n, int64_t group) {
    return group * rows + (order != nullptr ? order(n) : n);
  };
  return {name, dtype, {Groups(m), m.n}, bits, dtype, m.n, Groups(m), bits, index};
}

absl::StatusOr<Tensor> Scatter(const Arrangement& arrangement, const Tensor& plain) {
  return Move</*kToPlain=*/false>(arrangement, plain, arrangement.dtype, arrangement.shape);
}

absl::StatusOr<Tensor> Gather(const Arrangement& arrangement, const Tensor& packed) {
  const int64_t columns = CeilDiv(arrangement.columns, arrangement.plain_bits == 4 ? 2 : 1);
  return Move</*kToPlain=*/true>(arrangement, packed, arrangement.plain_dtype,
                                 {arrangement.rows, columns});
}

absl::StatusOr<Tensor> Reinterpret(const Tensor& tensor, DType dtype, Shape shape) {
  return Tensor::Wrap(dtype, std::move(shape), tensor.bytes(), std::make_shared<Tensor>(tensor));
}

absl::StatusOr<Tensor> MapWords(const Tensor& words, uint32_t (*change)(uint32_t)) {
  ABSL_ASSIGN_OR_RETURN(Tensor result, Tensor::Zeros(words.dtype(), words.shape()));
  const auto* from = words.data<uint32_t>();
  auto* to = result.mutable_data<uint32_t>();
  ParallelFor(words.size(), /*cost_per_item=*/1, [&](int64_t begin, int64_t end) {
    std::transform(from + begin, from + end, to + begin, change);
  });
  return result;
}

}  // namespace quantd::layouts
