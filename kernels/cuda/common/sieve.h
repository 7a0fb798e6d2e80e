#pragma once

#include <cstdint>

#include "formats/dtype.h"

namespace quantd::cuda {

// Spares a GEMM the writing of scores that top-k would pass over. A kernel may drop a run of a
// token's results if all are finite and below that token's bound. It then marks the run.
struct Sieve {
  static constexpr int kRun = 16;

  float* bounds = nullptr;   // [PaddedTokens(m)]; null for no sieve. No result is below a NaN.
  uint8_t* marks = nullptr;  // [m, pitch]. All are 0 before the GEMM.
  int pitch = 0;             // A multiple of 16.

  QUANTD_HD explicit operator bool() const { return bounds != nullptr; }

  QUANTD_HD uint8_t* MarkOf(uint32_t token, uint32_t row) const {
    return marks + uint64_t{token} * static_cast<uint32_t>(pitch) + row / kRun;
  }
  QUANTD_HD bool HasDropped(uint32_t token, uint32_t row) const {
    return bounds != nullptr && *MarkOf(token, row) != 0;
  }

  // For the tokens from `first` on.
  QUANTD_HD Sieve From(uint32_t first) const {
    return bounds != nullptr ? Sieve{bounds + first, MarkOf(first, 0), pitch} : Sieve();
  }
};

}  // namespace quantd::cuda
