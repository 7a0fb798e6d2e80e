#pragma once

#include <cstdint>
#include <string>

namespace quantd::access {

inline constexpr int64_t kMaxSizeBytes = int64_t{1} << 50;

// The bytes of a text such as "64MiB", in a flag or the token file; -1 if it is no size.
int64_t ParseSize(std::string text);

}  // namespace quantd::access
