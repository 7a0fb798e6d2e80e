// What gRPC costs by itself: a server that does nothing, and clients that add nothing.
//
// The server has quantd's methods and payloads. It parses no request, and answers each with the
// same bytes, on the thread that polled for it.

#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "formats/tensor.h"

namespace quantd::bench {

// Prints its address, and serves replies of `n` float16 values until stdin ends.
[[noreturn]] void ServeEcho(int threads, int64_t n);

// Each returns a function that makes one call with `x`, for one thread at a time. Those with the
// same `connection` number share a connection.
using EchoCall = std::function<absl::Status()>;
EchoCall UnaryEcho(const std::string& address, const Tensor& x);
EchoCall StreamEcho(const std::string& address, const Tensor& x, int connection = 0);
// Sends `x` in chunks, over so many connections at once.
EchoCall UploadEcho(const std::string& address, const Tensor& x, int connections);

}  // namespace quantd::bench
