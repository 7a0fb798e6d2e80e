// The inner loops of the CPU device. Each is compiled for several instruction sets, and the best
// that the CPU has is chosen at run time. Many are plain loops over the functions of formats/, with
// the types fixed so that the compiler vectorizes them; the others are tested against those.

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "formats/decode.h"
#include "formats/rules/activations.h"
#include "ops/gptq_steps.h"
#include "ops/quantize_job.h"

namespace quantd::cpu {

// The floats in the widest vector.
inline constexpr int64_t kMaxLanes = 16;

// Rows are worked on in chunks of this many columns, a multiple of every group and block size.
inline constexpr int64_t kChunkSize = 1024;
struct alignas(kMaxLanes * sizeof(float)) Chunk : std::array<float, kChunkSize> {};

// The instruction set in use, such as "AVX2".
std::string_view SimdName();

// Decoding: simd_decode.cc

inline constexpr int kTableSize = 16;

// Convert elements [first, first + count) of an array of `dtype`.
void Widen(DType dtype, const void* data, int64_t first, int64_t count, float* out);
void Narrow(const float* values, int64_t count, DType dtype, void* data, int64_t first);

// Which function of formats/decode.h gives a code's weight.
enum class WeightMeaning : uint8_t { kDequantized, kEffective };

// The weights of all 4-bit codes in `count` groups of row `n`, one table after another.
void BuildTables(const QuantizedView& w, WeightMeaning meaning, int64_t n, int64_t first_group,
                 int64_t count, float* tables);

// One byte for each nibble; `count` is rounded up to be even.
void UnpackNibbles(const uint8_t* packed, int64_t count, uint8_t* codes);

// Takes the next table after every `group_size` codes. `count` is rounded up to kMaxLanes.
void LookUp(const float* tables, int64_t group_size, const uint8_t* codes, int64_t count,
            float* out);

// The weights of elements [first, first + count) of the codes of w8a8 or w16a16, which belong to
// row `n`.
void DecodeWideCodes(const QuantizedView& w, int64_t n, int64_t first, int64_t count, float* out);

// The weights of the codes of w8a16 or fp8 that columns [first, first + count) of row `n` hold.
// `first` starts a group, and there is no act-order. `out` is written in whole vectors.
void DecodeBytes(const QuantizedView& w, int64_t n, int64_t first, const uint8_t* codes,
                 int64_t count, float* out);

// Rounding: simd_round.cc

void PruneToTwoOfFour(const float* values, int64_t count, float* kept);

// Group g is the values from starts[g] up to starts[g + 1].
void MeasureGroups(const float* values, const int32_t* starts, std::span<rules::Range> ranges);
void EncodeGroups(const float* values, const int32_t* starts,
                  std::span<const rules::Encoder> encoders, int32_t* codes);

// As RoundingJob::FitGroup for all groups of a row, by our own rule for w4a16 and w8a16.
void FitOwnIntegers(const RoundingJob& job, int64_t row, std::span<const rules::Range> ranges,
                    std::span<rules::Encoder> encoders);

// Measures, fits and encodes a row by our own rule for NVFP4, whose groups are too small to take
// one at a time. Stores its scales, and returns its codes and what they decode to.
void RoundOwnNvfp4(const RoundingJob& job, int64_t row, const float* values, int32_t* codes,
                   float* decoded);

// Stores a row of 4- or 8-bit codes. If job.k is odd, codes[job.k] must be 0.
void StoreCodes(const RoundingJob& job, int64_t row, const int32_t* codes);

// Adds the pieces of `count` inputs, at most a chunk, to one lane each.
void AddLoss(const float* source, const float* kept, const float* decoded, int64_t count,
             float unit, RowLoss* lanes);

// The methods mse and gptq: simd_search.cc

// Replaces each group's range by that of its best trial. `importance` is null, or weighs each
// value.
void SearchGroups(const RoundingJob& job, const float* values, const float* importance,
                  const int32_t* starts, std::span<rules::Range> ranges);

static_assert(kSquareSide % kMaxLanes == 0 && alignof(Square) >= alignof(Chunk));

// Adds a[i][r] * b[i][j] to sums[j][r], with one rounding for each i, in rising i.
void AddProduct(const Square& a, const Square& b, Square& sums);

// Multiplying: simd_gemm.cc

struct Magnitude {
  float largest_finite = 0;
  bool all_finite = true;
};
Magnitude MeasureRow(std::span<const float> row);

// Replaces the finite activations of a row with their operands, and returns their factor.
float ToOperands(const ActivationRule& rule, float largest, std::span<float> row);

// With 4-bit codes, the input that each of kMaxLanes columns of the operands must hold.
std::array<uint8_t, kMaxLanes> NibbleOrder();

inline constexpr int kStripRows = 8;
inline constexpr int64_t kMostBandRows = 72;
// Rows of x are taken this many at a time.
inline constexpr int kTileRows = 3;

// Some rows of operands, padded with zeros to a multiple of kMaxLanes.
struct Band {
  const float* x;
  int64_t stride;
  int64_t rows;
  // Under act-order, kTableSize times the group of each column.
  const int32_t* table_offsets;
};

// Sets sums[m * kStripRows + r] to the product of row m of the band with row first_n + r of w. Its
// bits depend on those two rows alone. Under act-order, `tables` holds kStripRows * kTableSize
// floats for each group.
void MultiplyStrip(const QuantizedView& w, int64_t first_n, const Band& band, float* tables,
                   float* sums);

// Multiplying int8 activations: simd_gemm_int8.cc

struct ByteLoops {
  // Puts a byte for each of a padded row's operands at the start of the row.
  void (*to_bytes)(std::span<float> row);
  // For a band of such rows.
  decltype(&MultiplyStrip) multiply_strip;
};
// Null without Highway's AVX3_DL, which came with Ice Lake and Zen 4.
const ByteLoops* FindByteLoops();

}  // namespace quantd::cpu
