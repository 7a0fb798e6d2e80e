#pragma once

#include <cstdint>
#include <iterator>
#include <string>

#include "absl/strings/str_format.h"

namespace quantd {

// A size for people to read, such as "512 B" or "1.5 GiB".
inline std::string ByteText(uint64_t bytes) {
  constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < std::size(kUnits); ++unit) value /= 1024;
  return absl::StrFormat("%.*g %s", value < 999 ? 3 : 4, value, kUnits[unit]);
}

}  // namespace quantd
