// The parts of requests that several of Client's calls have.

#pragma once

#include <string>
#include <variant>
#include <vector>

#include "client/cpp/operation.h"
#include "client/cpp/types.h"

namespace quantd::client {

// Calls on one weight go to one daemon, whether they give its name or its id.
std::string RouteOf(const WeightRef& weight);
std::string RouteOf(const Matrix& matrix);
// The daemon that serves a name learns of its new holder at once.
std::string RouteOf(const WeightOptions& options);

v1::WeightRef ToProto(const WeightRef& weight);

template <typename Request>
absl::Status SendMatrix(Operation& operation, const Matrix& matrix, Request& request) {
  if (const auto* quantized = std::get_if<Quantized>(&matrix)) {
    return operation.Send(*quantized, *request.mutable_quantized());
  }
  *request.mutable_weight() = ToProto(std::get<WeightRef>(matrix));
  return absl::OkStatus();
}

absl::StatusOr<v1::QuantizeRequest> SendQuantize(Operation& operation,
                                                 const std::vector<Tensor>& sources,
                                                 const QuantizeOptions& options);
// For a QuantizeResponse that does not match its request.
absl::Status WrongResultCount();

}  // namespace quantd::client
