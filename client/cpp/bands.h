// Quantizing a large matrix as bands of rows, so that while the device works on one band, others
// are on their way to it and back.

#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/operation.h"
#include "client/cpp/types.h"

namespace quantd::client {

// Quantizes `rows` as a part of `operation`. It is called on several threads.
using BandQuantizer =
    absl::FunctionRef<absl::StatusOr<QuantizeReply>(Operation& operation, const Tensor& rows)>;

// Whether `source` is large, and `options` round each of its rows without regard to the others.
bool IsWorthBands(const Tensor& source, const QuantizeOptions& options);

// The same matrix as one call would give. A refusal is of one band, and counts rows from its start.
absl::StatusOr<QuantizeReply> QuantizeInBands(const Connection& connection,
                                              Clock::time_point deadline, const Tensor& source,
                                              BandQuantizer quantize);

}  // namespace quantd::client
