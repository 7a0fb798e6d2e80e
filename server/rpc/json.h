// The API in JSON, by protobuf's mapping, and its statuses in HTTP, as grpc-gateway has them.

#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "google/protobuf/message.h"

namespace quantd::rpc {

// While it is converted, a request in JSON takes at most so many times its size.
inline constexpr int kJsonRequestGrowth = 8;

// Gives the bytes that gRPC would have brought. Parsing those, and not the JSON itself, keeps a
// short request from growing into a huge message. An empty text is an empty message.
absl::StatusOr<absl::Cord> JsonToBytes(std::string_view json,
                                       const google::protobuf::Descriptor& type);

absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message);
// A google.rpc.Status.
std::string FailureToJson(const absl::Status& status);

int HttpStatusOf(absl::StatusCode code);

}  // namespace quantd::rpc
