#pragma once

#include <bit>
#include <cstdint>

#include "formats/host_device.h"

namespace quantd::cuda {

// Divides numbers below 2^31 by a multiplication. A GPU has no divider, and a kernel of a few
// microseconds notices the long detour that the compiler takes.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(uint32_t value)
      : value_(value),
        shift_(std::bit_width(value - 1)),
        factor_(static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1)) {}

  QUANTD_HD uint32_t value() const { return value_; }
  QUANTD_HD uint32_t Quotient(uint32_t number) const {
    return (static_cast<uint32_t>(uint64_t{number} * factor_ >> 32) + number) >> shift_;
  }
  QUANTD_HD uint32_t Remainder(uint32_t number) const { return number - Quotient(number) * value_; }

 private:
  uint32_t value_ = 1;
  uint32_t shift_ = 0;
  uint32_t factor_ = 1;
};

}  // namespace quantd::cuda
