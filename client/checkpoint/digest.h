#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/checkpoint/checkpoint.h"

namespace quantd::checkpoint {

// The first 16 hexadecimal digits of SHA-256.
std::string Digest(std::string_view bytes);
// That of the first 4096 bytes of a tensor, which tells one model from another.
absl::StatusOr<std::string> DigestOfStart(const Checkpoint& source, const std::string& tensor);

}  // namespace quantd::checkpoint
