#pragma once

#include <cstddef>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/engine/residency.h"

namespace quantd::engine {

// Calls work(i, own) for each lease: those of one device in turn, and those of different devices at
// the same time, on other threads. `own` stands for `call`, and gives up once that has or another
// part has failed. `call` gets the times of the device that took longest. Returns the first
// failure.
absl::Status FanOut(std::span<const Lease> leases, Call& call,
                    absl::FunctionRef<absl::Status(size_t, Call&)> work);

}  // namespace quantd::engine
