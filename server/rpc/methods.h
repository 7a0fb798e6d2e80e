// How each gRPC method moves its messages. What it does with them is in handlers.h.

#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "server/rpc/stream.h"

namespace quantd::rpc {

// From the bytes of a request to its reply, which goes to `deliver` if there is one. It finishes
// `request`.
using UnaryHandler =
    absl::Status (*)(Request& request, absl::Cord bytes,
                     absl::FunctionRef<void(const google::protobuf::Message&)> deliver);

struct Method {
  std::string_view service;
  std::string_view name;
  Task (*serve)(std::shared_ptr<Stream> stream, std::string_view name);
  UnaryHandler answer = nullptr;  // For the unary methods of QuantService.
};

// Those of QuantService and of the standard health and reflection services.
std::span<const Method> Methods();

Task ServeGemmStream(std::shared_ptr<Stream> stream, std::string_view name);
Task ServeReflection(std::shared_ptr<Stream> stream, std::string_view name);

}  // namespace quantd::rpc
