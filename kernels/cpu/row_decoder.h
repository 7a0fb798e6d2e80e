#pragma once

#include <cstdint>
#include <vector>

#include "formats/decode.h"
#include "kernels/cpu/simd.h"

namespace quantd::cpu {

// Turns pieces of a matrix's rows into their weights. It keeps the tables of its last
// piece, so act-order matrices, whose every piece needs all the tables of its row, are best decoded
// row by row.
class RowDecoder {
 public:
  explicit RowDecoder(const QuantizedView& w, WeightMeaning meaning = WeightMeaning::kDequantized)
      : w_(w), meaning_(meaning) {}

  // Columns [first, first + count) of row `n`, with zeros where sparsity left weights out. `first`
  // is a multiple of kChunkSize, and `count` at most that. `out` holds a whole chunk, whose rest is
  // left undefined.
  void Decode(int64_t n, int64_t first, int64_t count, float* out);

 private:
  // The block_size weights that row `n` has in a stored block.
  void DecodeBlock(int64_t n, int64_t block, float* out) const;
  void DecodeNibbles(int64_t n, int64_t first, int64_t count, float* out);
  void DecodeScaledBytes(int64_t n, int64_t first, int64_t count, float* out) const;
  void DecodeBlocks(int64_t n, int64_t first, int64_t count, float* out) const;
  // The number of an 8- or 16-bit code that is not stored: -0 under a negative scale, else 0.
  float LeftOut(int64_t n) const;
  void NeedTables(int64_t n, int64_t first_group, int64_t count);

  QuantizedView w_;
  WeightMeaning meaning_;
  std::vector<float> tables_;
  int64_t tables_row_ = -1;
  int64_t tables_first_group_ = 0;
};

}  // namespace quantd::cpu
