// The inner loops of the CPU device. Each is compiled for several instruction sets, and the best
// that the CPU has is chosen at run time. Most are plain loops over the functions of formats/, with
// the types fixed so that the compiler vectorizes them; that is what keeps their bits right.

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "formats/decode.h"
#include "formats/rules/activations.h"
#include "kernels/quantize/job.h"

namespace quantd::cpu {

// The floats in the widest vector.
inline constexpr int64_t kMaxLanes = 16;

// Rows are worked on in chunks of this many columns, a multiple of every group and block size.
inline constexpr int64_t kChunkSize = 1024;
struct alignas(kMaxLanes * sizeof(float)) Chunk : std::array<float, kChunkSize> {};

// The instruction set in use, such as "AVX2".
std::string_view SimdName();

// Decoding: simd_decode.cc

// Which function of decode.h gives the number of a code.
enum class Meaning : uint8_t { kGemmOperand, kDequantized };

inline constexpr int kTableSize = 16;

// Convert elements [first, first + count) of an array of `dtype`.
void Widen(DType dtype, const void* data, int64_t first, int64_t count, float* out);
void Narrow(const float* values, int64_t count, DType dtype, void* data, int64_t first);

// The numbers of all 4-bit codes in `count` groups of row `n`, one table after another.
void BuildTables(const QuantizedView& w, Meaning meaning, int64_t n, int64_t first_group,
                 int64_t count, float* tables);

// One byte for each nibble; `count` is rounded up to be even.
void UnpackNibbles(const uint8_t* packed, int64_t count, uint8_t* codes);

// Takes the next table after every `group_size` codes. `count` is rounded up to kMaxLanes.
void LookUp(const float* tables, int64_t group_size, const uint8_t* codes, int64_t count,
            float* out);

// The numbers of elements [first, first + count) of 8- or 16-bit codes, which belong to row `n`.
void DecodeWideCodes(const QuantizedView& w, Meaning meaning, int64_t n, int64_t first,
                     int64_t count, float* out);

// Rounding: simd_round.cc

void PruneToTwoOfFour(const float* values, int64_t count, float* kept);

// Group g is the values from starts[g] up to starts[g + 1].
void MeasureGroups(const float* values, const int32_t* starts, std::span<rules::Range> ranges);
void EncodeGroups(const float* values, const int32_t* starts,
                  std::span<const rules::Encoder> encoders, int32_t* codes);

// Stores a row of 4- or 8-bit codes. If job.k is odd, codes[job.k] must be 0.
void StoreCodes(const RoundingJob& job, int64_t row, const int32_t* codes);

// The lanes of RowLoss, field by field so that they fill vectors.
struct LossLanes {
  std::array<double, kLossLanes> error_squares{};
  std::array<double, kLossLanes> source_squares{};
  std::array<float, kLossLanes> largest_error{};
  std::array<int32_t, kLossLanes> dropped_nonzeros{};

  RowLoss operator[](int64_t lane) const {
    return {error_squares[lane], source_squares[lane], largest_error[lane], dropped_nonzeros[lane]};
  }
};
// Element 0 goes to lane 0.
void AddLoss(const float* source, const float* kept, const float* decoded, int64_t count,
             LossLanes& lanes);

// Multiplying: simd_gemm.cc

struct Magnitude {
  float largest_finite = 0;
  bool all_finite = true;
};
Magnitude MeasureRow(std::span<const float> row);

// Replaces the finite activations of a row with their operands.
void ToOperands(const ActivationRule& rule, float largest, std::span<float> row);

// Some columns of kPanelRows rows of weights. Those of each run follow one another in `rows`.
inline constexpr int kPanelRows = 8;
struct Panel {
  struct Run {
    int64_t first_column;
    int64_t count;  // A multiple of kMaxLanes.
  };
  std::array<Chunk, kPanelRows> rows;
  std::array<Run, kChunkSize / kMaxLanes> runs;
  int run_count = 0;
};

// Adds to sums[m * kPanelRows + r] the float32 product of row m of x with row r of the panel. Its
// bits depend on those two rows alone.
void MultiplyPanel(const Panel& panel, const float* x, int64_t x_stride, int64_t x_rows,
                   double* sums);

}  // namespace quantd::cpu
