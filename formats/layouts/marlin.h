// The index functions of the Marlin family. Codes lie in tiles of 64 outputs by 16 inputs, ordered
// so that each lane of a warp loads the 32 codes of its tensor-core fragments in one piece.

#pragma once

#include <cstdint>
#include <string_view>

#include "formats/layouts/codec.h"

namespace quantd::layouts {

enum class MarlinTile : uint8_t { kDense, kSparse, kQqqGrouped, kQqqPerChannel };

// The place of code [n, k] in a matrix of `rows` outputs, whose codes have `bits` bits.
constexpr int64_t MarlinCodeIndex(MarlinTile tile, int bits, int64_t rows, int64_t n, int64_t k) {
  const bool sparse = tile == MarlinTile::kSparse;
  const bool int8 = tile == MarlinTile::kQqqGrouped || tile == MarlinTile::kQqqPerChannel;
  const int64_t dn = n % 64;
  const int64_t dk = k % 16;
  const int64_t lane = 4 * (sparse ? dn / 8 : dn % 8) + (int8 ? dk / 4 : dk % 8 / 2);
  const int64_t word = sparse ? dn % 4 : dn / 16;
  // A word has four inputs of each of two outputs; with 8 bits, it is a word for each.
  const int64_t output = (sparse ? dn / 4 : dn / 8) % 2;
  const int64_t input = int8 ? dk % 4 : dk % 2 + 2 * (dk / 8);
  int64_t field = Interleaved(4 * output + input);
  if (tile == MarlinTile::kQqqPerChannel) field = 2 * input + 1 - output;
  if (bits == 8) field = 4 * output + 2 * (input % 2) + input / 2;
  return 1024 * (k / 16 * (rows / 64) + n / 64) + 32 * lane + 8 * word + field;
}

// The place of output n in a row of scales.
constexpr int64_t GroupedScaleOrder(int64_t n) { return n / 64 * 64 + 8 * (n % 8) + n % 64 / 8; }
constexpr int64_t ChannelScaleOrder(int64_t n) {
  return n / 32 * 32 + 8 * (n % 8 / 2) + 2 * (n % 32 / 8) + n % 2;
}
constexpr int64_t SparseScaleOrder(int64_t n) { return n / 8 * 8 + 2 * (n % 4) + n % 8 / 4; }

// The tiles of a matrix with `columns` codes to a row.
Arrangement MarlinCodes(std::string_view name, MarlinTile tile, const Quantized& m,
                        int64_t columns);

// A w4a16 or w8a16 matrix with the extents that its tiles and scales imply, and no tensors yet.
absl::StatusOr<Quantized> StartFromTiles(Source& in, std::string_view codes_name,
                                         std::string_view scales_name, int inputs_per_tile);

}  // namespace quantd::layouts
