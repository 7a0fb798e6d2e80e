// The two ways to a collector.

#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "server/tracing/settings.h"

namespace quantd::tracing {

// Sends the body of an export, and returns that of the answer. It blocks for up to the collector's
// timeout. Unavailable means that another try may succeed.
using Sender = std::function<absl::StatusOr<std::string>(const std::string& body)>;

// Neither connects before its first use.
absl::StatusOr<Sender> MakeHttpSender(const Collector& collector);
absl::StatusOr<Sender> MakeGrpcSender(const Collector& collector);

}  // namespace quantd::tracing
