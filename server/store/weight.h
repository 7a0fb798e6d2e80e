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
  int64_t experts = 0;  // 0 without that axis.
  int64_t n = 0;
  int64_t k = 0;
  bool has_bias = false;
  int64_t size_bytes = 0;  // Of the plain form and the bias.
  int64_t replicas = 1;    // How many devices its creator asked for.
  // If Quantize made it, what each source lost: a repeated request gets the same reply.
  std::vector<QuantizeLoss> losses;
  // If its creator set a condition: the id that had to hold the name, or empty for none.
  std::optional<std::string> replaces;
  std::string owner;  // The caller whose limit it counts against. May be empty.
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

// The SHA-256 of `text` in hexadecimal.
std::string Digest(std::string_view text);

// A named weight's id starts with so many digits of its name's digest. So a name keeps its place
// in the order of ids when it is replaced, and a list in that order meets it once.
inline constexpr size_t kNameDigits = 16;

// The id for a new weight, from a random one.
std::string IdFor(std::string_view name, std::string_view random_id);
// The last id that this weight, or a later holder of its name, can have.
std::string LastIdOf(const WeightInfo& info);

}  // namespace quantd::store
