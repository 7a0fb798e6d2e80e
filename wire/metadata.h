// The entries of gRPC metadata that service.proto describes.

#pragma once

#include <string_view>

namespace quantd::wire {

inline constexpr char kRouteKey[] = "quantd-route";
inline constexpr char kAuthorizationKey[] = "authorization";
inline constexpr std::string_view kBearer = "Bearer ";
inline constexpr char kCallersRequestIdKey[] = "x-request-id";
inline constexpr char kRequestIdKey[] = "quantd-request-id";
inline constexpr char kSegmentsKey[] = "quantd-segments";
inline constexpr char kTraceParentKey[] = "traceparent";
inline constexpr char kTraceStateKey[] = "tracestate";

}  // namespace quantd::wire
