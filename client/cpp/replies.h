// From the messages of replies to the types of types.h.

#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/types.h"
#include "quantd/v1/service.pb.h"

namespace quantd::client {

template <typename Field>
std::vector<typename Field::value_type> ToVector(const Field& field) {
  return {field.begin(), field.end()};
}

std::vector<QuantizeLoss> LossesOf(const v1::QuantizeResponse& reply);
absl::StatusOr<Weight> FromProto(const v1::Weight& message);
// Kinds of sparsity that a newer daemon knows and this client does not are left out.
ServerInfo FromProto(const v1::GetServerInfoResponse& reply);

}  // namespace quantd::client
