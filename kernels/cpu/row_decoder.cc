#include "kernels/cpu/row_decoder.h"

#include <algorithm>
#include <array>

namespace quantd::cpu {
namespace {

// Spreads the kept halves of columns [first, first + count) of a 2:4 row to their places.
template <typename T>
void Expand(const QuantizedView& w, int64_t n, int64_t first, int64_t count, const T* kept, T zero,
            T* out) {
  const uint8_t* row = w.kept_positions + n * CeilDiv(w.k, 8) + first / 8;
  std::fill_n(out, count, zero);
  for (int64_t quad = 0; quad < count / 4; ++quad) {
    const uint32_t positions = LoadNibble(row, quad);
    out[4 * quad + (positions & 3)] = kept[2 * quad];
    out[4 * quad + (positions >> 2)] = kept[2 * quad + 1];
  }
}

}  // namespace

void RowDecoder::Decode(int64_t n, int64_t first, int64_t count, float* out) {
  if (CodeBits(w_.scheme.preset) == 4) return DecodeNibbles(n, first, count, out);
  if (w_.scheme.preset == Preset::kW8a16 || w_.scheme.preset == Preset::kFp8) {
    return DecodeScaledBytes(n, first, count, out);
  }
  if (w_.scheme.sparsity == Sparsity::kBlock) return DecodeBlocks(n, first, count, out);
  if (w_.scheme.sparsity == Sparsity::kDense) {
    return DecodeWideCodes(w_, n, n * w_.k + first, count, out);
  }
  Chunk kept;
  DecodeWideCodes(w_, n, (n * w_.k + first) / 2, count / 2, kept.data());
  Expand(w_, n, first, count, kept.data(), LeftOut(n), out);
}

void RowDecoder::DecodeBlock(int64_t n, int64_t block, float* out) const {
  const int64_t side = w_.scheme.block_size;
  DecodeWideCodes(w_, n, (block * side + n % side) * side, side, out);
}

void RowDecoder::DecodeNibbles(int64_t n, int64_t first, int64_t count, float* out) {
  const auto* packed = static_cast<const uint8_t*>(w_.codes);
  std::array<uint8_t, kChunkSize> codes;
  if (w_.scheme.sparsity == Sparsity::kDense) {
    UnpackNibbles(packed + n * CeilDiv(w_.k, 2) + first / 2, count, codes.data());
  } else {
    std::array<uint8_t, kChunkSize / 2> kept;
    UnpackNibbles(packed + (n * w_.k + first) / 4, count / 2, kept.data());
    Expand<uint8_t>(w_, n, first, count, kept.data(), kInt4Zero, codes.data());
  }

  if (w_.g_idx != nullptr) {
    NeedTables(n, 0, GroupCount(w_.scheme, w_.k));
    for (int64_t i = 0; i < count; ++i)
      out[i] = tables_[w_.g_idx[first + i] * kTableSize + codes[i]];
    return;
  }
  const int64_t group_size =
      w_.scheme.group_size == kPerChannel ? kChunkSize : w_.scheme.group_size;
  NeedTables(n, GroupOf(w_, first), CeilDiv(count, group_size));
  std::fill(codes.begin() + count, codes.begin() + RoundUp(count, kMaxLanes), 0);
  LookUp(tables_.data(), group_size, codes.data(), count, out);
}

void RowDecoder::DecodeScaledBytes(int64_t n, int64_t first, int64_t count, float* out) const {
  const auto* stored = static_cast<const uint8_t*>(w_.codes);
  if (w_.g_idx != nullptr) {
    for (int64_t i = 0; i < count; ++i) out[i] = DequantizedAt(w_, n, first + i);
  } else if (w_.scheme.sparsity == Sparsity::kDense) {
    DecodeBytes(w_, n, first, stored + n * w_.k + first, count, out);
  } else {
    std::array<uint8_t, kChunkSize> codes;
    Expand<uint8_t>(w_, n, first, count, stored + (n * w_.k + first) / 2, kUInt8Zero, codes.data());
    DecodeBytes(w_, n, first, codes.data(), count, out);
  }
}

void RowDecoder::DecodeBlocks(int64_t n, int64_t first, int64_t count, float* out) const {
  const int64_t side = w_.scheme.block_size;
  const int64_t* end = w_.block_columns + w_.block_row_starts[n / side + 1];
  const int64_t* column =
      std::lower_bound(w_.block_columns + w_.block_row_starts[n / side], end, first / side);
  std::fill_n(out, count, LeftOut(n));
  for (; column != end && *column * side < first + count; ++column) {
    DecodeBlock(n, column - w_.block_columns, out + (*column * side - first));
  }
}

float RowDecoder::LeftOut(int64_t n) const { return Dequantized(w_, n, 0, ParamsOf(w_, n, 0)); }

void RowDecoder::NeedTables(int64_t n, int64_t first_group, int64_t count) {
  if (n == tables_row_ && first_group == tables_first_group_) return;
  tables_.resize(std::max<size_t>(tables_.size(), count * kTableSize));
  BuildTables(w_, meaning_, n, first_group, count, tables_.data());
  tables_row_ = n;
  tables_first_group_ = first_group;
}

}  // namespace quantd::cpu
