#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/row_decoder.h"
#include "ops/quantize_job.h"

namespace quantd::cpu {

// Takes rows through the steps of a job, each step over a whole row while that is in the cache.
class RowRounder {
 public:
  // `importance` is empty, or weighs each input's squared error in the search.
  explicit RowRounder(const RoundingJob& job, std::span<const float> importance = {});

  // All the steps.
  void Round(int64_t row);

  // For a caller that chooses the codes itself. Fit stores a row's parameters, and what it returns
  // is valid until the next call. Store stores the row's codes and its loss.
  struct Fitted {
    const float* kept;
    std::span<const rules::Encoder> encoders;
  };
  Fitted Fit(int64_t row);
  void Store(int64_t row, std::span<const uint16_t> codes);

 private:
  const float* Load(int64_t row);
  void Encode(const float* kept);
  RowLoss Loss(int64_t row, const float* kept, const float* decoded);

  const RoundingJob& job_;
  RowDecoder decoder_;
  std::vector<float> importance_;  // In the order of the groups.
  std::vector<float> source_;
  std::vector<float> decoded_;  // Empty unless encoding yields it.
  std::vector<float> kept_;
  std::vector<float> sorted_;  // Under act-order, the row and its codes in the order of the groups.
  std::vector<int32_t> sorted_codes_;
  std::vector<int32_t> codes_;  // The last stays 0, for the spare nibble of an odd row.
  std::vector<int32_t> starts_;
  std::vector<rules::Range> ranges_;
  std::vector<rules::Encoder> encoders_;
};

}  // namespace quantd::cpu
