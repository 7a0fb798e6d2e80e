#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "formats/dtype.h"

namespace quantd {

// A matrix in somebody else's memory, on the host or a GPU. Nothing about it need be aligned, and
// its pitches, which count bytes, may be negative.
struct Strided {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_pitch = 0;
  int64_t column_pitch = 0;

  static Strided RowMajor(void* data, DType dtype, int64_t rows, int64_t columns) {
    return {static_cast<std::byte*>(data), dtype,        rows, columns,
            columns * SizeOf(dtype),       SizeOf(dtype)};
  }

  int64_t row_bytes() const { return columns * SizeOf(dtype); }
  bool HasWholeRows() const { return columns == 1 || column_pitch == SizeOf(dtype); }
  bool IsRowMajor() const { return HasWholeRows() && (rows == 1 || row_pitch == row_bytes()); }

  // Whether the ranges of addresses that the two span have any in common.
  bool MayOverlap(const Strided& other) const {
    return begin() < other.end() && other.begin() < end();
  }

 private:
  uintptr_t begin() const {
    return reinterpret_cast<uintptr_t>(data) + std::min<int64_t>((rows - 1) * row_pitch, 0) +
           std::min<int64_t>((columns - 1) * column_pitch, 0);
  }
  uintptr_t end() const {
    return reinterpret_cast<uintptr_t>(data) + std::max<int64_t>((rows - 1) * row_pitch, 0) +
           std::max<int64_t>((columns - 1) * column_pitch, 0) + SizeOf(dtype);
  }
};

}  // namespace quantd
