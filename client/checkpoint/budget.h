// Spends the bits of --bits where they lower the loss most.

#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/work.h"

namespace quantd::checkpoint {

// By layer: the KL divergence that symmetric int4 codes in groups of 32 would add. It may lack
// some.
using Sensitivities = std::map<std::string, double>;

// The mean over the weights that are quantized, with their scales and zero points.
double MeanBits(const Work& work);

// Fails unless the plan has 4-bit codes, can mix schemes, and is within the request's bits.
absl::Status CheckBudget(const Work& plan, const Request& request);

// Returns Request::choices for a plan that was made without any. They cost it no loader.
std::map<std::string, Override> SpendBudget(const Work& plan, const Request& request,
                                            const Sensitivities& sensitivities);

}  // namespace quantd::checkpoint
