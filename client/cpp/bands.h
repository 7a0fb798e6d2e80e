// Quantizing a large matrix as bands of rows, so that while the device works on one band, others
// are on their way to it and back. Where a matrix has experts, they take the place of its rows.

#pragma once

#include <chrono>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/cpp/types.h"

namespace quantd::client {

class Connection;
class Operation;

// Small enough for 4-bit results to come back inline.
inline constexpr int64_t kBandBytes = 8 << 20;
// Where many travel at once, nothing hides the last ones' way through the device and back.
inline constexpr int64_t kOverlappedBandBytes = 4 << 20;

// How many rows of a matrix of [n, k] make a band; all, if `options` let them depend on one
// another.
int64_t RowsPerBand(DType dtype, int64_t n, int64_t k, const QuantizeOptions& options,
                    int64_t band_bytes = kBandBytes);
// The same for the experts of [E, N, K].
int64_t ExpertsPerBand(DType dtype, const Shape& shape, const QuantizeOptions& options,
                       int64_t band_bytes = kBandBytes);

// Quantizes `count` rows from `first` on as a part of `operation`. It is called on several threads.
using BandQuantizer = absl::FunctionRef<absl::StatusOr<QuantizeReply>(
    Operation& operation, int64_t first, int64_t count)>;

// The same matrix as one call would give. A refusal is of one band, and counts rows from its start.
absl::StatusOr<QuantizeReply> QuantizeInBands(const Connection& connection,
                                              std::chrono::steady_clock::time_point deadline,
                                              int64_t n, int64_t rows_per_band,
                                              BandQuantizer quantize);

}  // namespace quantd::client
