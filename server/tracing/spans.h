// From finished calls to the spans that a collector takes.

#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "server/engine/call.h"
#include "server/tracing/context.h"

namespace quantd::tracing {

struct TracedCall {
  Context context;
  std::string_view rpc;  // In static storage.
  std::string request_id;
  std::string caller;
  std::string peer;
  absl::Status status;  // Its message is valid UTF-8.
  engine::RunInfo run;
  engine::Clock::time_point arrival;
  // When its message was there, and when that was parsed. Nothing if it did not get so far, or is a
  // transfer of many messages.
  std::optional<engine::Clock::time_point> received;
  std::optional<engine::Clock::time_point> parsed;
  engine::Clock::time_point end;
};

// The body of an export: a span for each call, and under it one for each of its stages.
std::string EncodeExport(std::span<const TracedCall> calls,
                         const std::map<std::string, std::string>& resource);

// Fails if the body of a collector's answer says that it has rejected spans.
absl::Status CheckExportAnswer(const std::string& body);

}  // namespace quantd::tracing
