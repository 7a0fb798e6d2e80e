// A call's place in a trace, as W3C Trace Context passes it on.

#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace quantd::tracing {

inline constexpr size_t kTraceIdBytes = 16;
inline constexpr size_t kSpanIdBytes = 8;

// The ids are bytes.
struct Context {
  std::string trace_id;
  std::string parent_id;  // Empty at the root of a trace.
  std::string state;
  bool is_sampled = false;

  // Nothing if `traceparent` is absent or malformed. A malformed `tracestate` is left out.
  static std::optional<Context> Parse(std::string_view traceparent, std::string_view tracestate);
};

// Random bytes, a multiple of 8, that are not all zero.
std::string NewId(size_t bytes);

}  // namespace quantd::tracing
