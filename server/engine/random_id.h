#pragma once

#include <unistd.h>

#include <array>
#include <string>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"

namespace quantd::engine {

inline constexpr size_t kIdBytes = 16;

// 128 bits from the kernel in hexadecimal, which nobody can guess from earlier ones.
inline std::string RandomId() {
  std::array<char, kIdBytes> bits{};
  PCHECK(getentropy(bits.data(), bits.size()) == 0);
  return absl::BytesToHexString({bits.data(), bits.size()});
}

}  // namespace quantd::engine
