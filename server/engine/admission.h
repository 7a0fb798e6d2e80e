// What an operation says of its size before it runs.

#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "formats/quantized.h"
#include "server/engine/call.h"
#include "server/engine/limits.h"

namespace quantd::engine {

// Adds `rows` uses of each weight of `matrix`, or of one of its experts, to the call's work.
void Count(const Quantized& matrix, int64_t rows, Call& call);

// Checks a result against the limits, and tells the call to expect it.
absl::Status AdmitResult(const Limits& limits, std::string_view field, DType dtype,
                         const Shape& shape, bool with_indices, Call& call);

}  // namespace quantd::engine
