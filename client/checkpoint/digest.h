#pragma once

#include <string>
#include <string_view>

namespace quantd::checkpoint {

// The first 16 hexadecimal digits of SHA-256.
std::string Digest(std::string_view bytes);

}  // namespace quantd::checkpoint
