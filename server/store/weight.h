// A weight as it is kept: what describes it, and what it holds.

#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/loss.h"
#include "formats/quantized.h"

namespace quantd::store {

struct WeightInfo {
  std::string id;
  std::string name;        // May be empty.
  std::string request_id;  // May be empty.
  std::chrono::system_clock::time_point create_time;
  Scheme scheme;
  int64_t n = 0;
  int64_t k = 0;
  bool has_bias = false;
  int64_t size_bytes = 0;  // Of the plain form and the bias.
  int64_t replicas = 1;    // How many devices its creator asked for.
  // If Quantize made it, what each source lost: a repeated request gets the same reply.
  std::vector<QuantizeLoss> losses;
};

struct WeightTensors {
  Quantized matrix;
  std::optional<Tensor> bias;

  int64_t size_bytes() const { return matrix.size_bytes() + (bias ? bias->size_bytes() : 0); }
};

// True for 128 bits in lower-case hexadecimal. No other text from a caller enters a path.
inline bool IsId(std::string_view text) {
  return text.size() == 32 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace quantd::store
