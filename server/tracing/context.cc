#include "server/tracing/context.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"

namespace quantd::tracing {
namespace {

constexpr size_t kMaxStateBytes = 512;

// Takes so many bytes in lower-case hexadecimal from the start of `text`, and the dash after them.
bool TakeField(std::string_view& text, size_t count, std::string& bytes) {
  const std::string_view digits = text.substr(0, text.find('-'));
  text.remove_prefix(std::min(digits.size() + 1, text.size()));
  return digits.size() == 2 * count && std::ranges::none_of(digits, absl::ascii_isupper) &&
         absl::HexStringToBytes(digits, &bytes);
}

bool IsZero(std::string_view id) { return id.find_first_not_of('\0') == std::string_view::npos; }

}  // namespace

std::optional<Context> Context::Parse(std::string_view traceparent, std::string_view tracestate) {
  Context context;
  std::string version;
  std::string flags;
  std::string_view rest = traceparent;
  if (!TakeField(rest, 1, version) || !TakeField(rest, kTraceIdBytes, context.trace_id) ||
      !TakeField(rest, kSpanIdBytes, context.parent_id) || !TakeField(rest, 1, flags)) {
    return std::nullopt;
  }
  // Only a later version may have more fields.
  const bool has_more = !rest.empty() || traceparent.ends_with('-');
  if (version == "\xFF" || (IsZero(version) && has_more)) return std::nullopt;
  if (IsZero(context.trace_id) || IsZero(context.parent_id)) return std::nullopt;
  context.is_sampled = (flags[0] & 1) != 0;
  if (tracestate.size() <= kMaxStateBytes && std::ranges::all_of(tracestate, absl::ascii_isprint)) {
    context.state = tracestate;
  }
  return context;
}

std::string NewId(size_t bytes) {
  thread_local absl::InsecureBitGen bits;
  std::string id(bytes, '\0');
  for (size_t i = 0; i < bytes; i += sizeof(uint64_t)) {
    const auto word = absl::Uniform<uint64_t>(absl::IntervalClosed, bits, 1, UINT64_MAX);
    std::memcpy(&id[i], &word, sizeof(word));
  }
  return id;
}

}  // namespace quantd::tracing
