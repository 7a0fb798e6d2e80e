// How each gRPC method moves its messages. What it does with them is in handlers.h.

#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "server/rpc/stream.h"

namespace quantd::rpc {

struct Method {
  std::string_view service;
  std::string_view name;
  Task (*serve)(std::shared_ptr<Stream> stream, std::string_view name);
};

// Those of QuantService and of the standard health and reflection services.
std::span<const Method> Methods();

Task ServeGemmStream(std::shared_ptr<Stream> stream, std::string_view name);
Task ServeReflection(std::shared_ptr<Stream> stream, std::string_view name);

}  // namespace quantd::rpc
