#include "server/tracing/spans.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "formats/status.h"
#include "tracing/otlp.pb.h"

namespace quantd::tracing {
namespace {

using engine::Clock;

// An empty `text` adds nothing.
void AddAttribute(auto& owner, std::string_view key, std::string_view text) {
  if (text.empty()) return;
  otlp::Attribute& attribute = *owner.add_attributes();
  attribute.set_key(key);
  attribute.mutable_value()->set_string_value(text);
}

void DescribeCall(const TracedCall& call, otlp::Span& span) {
  const engine::RunInfo& run = call.run;
  AddAttribute(span, "rpc.method", span.name());
  AddAttribute(span, "rpc.response.status_code", absl::StatusCodeToString(call.status.code()));
  AddAttribute(span, "quantd.request_id", call.request_id);
  AddAttribute(span, "quantd.caller", call.caller);
  AddAttribute(span, "quantd.peer", call.peer);
  AddAttribute(span, "quantd.device", run.device);
  AddAttribute(span, "quantd.kernel", run.trace.kernel);
  AddAttribute(span, "quantd.scheme", run.scheme);
  if (run.change) {
    AddAttribute(span, "quantd.weight_id", run.change->id);
  } else if (!run.weight_ids.empty()) {
    AddAttribute(span, "quantd.weight_id", run.weight_ids.front());
  }
  if (run.batch_calls > 0) {
    otlp::Attribute& batch = *span.add_attributes();
    batch.set_key("quantd.batch_calls");
    batch.mutable_value()->set_int_value(run.batch_calls);
  }
  if (call.status.ok()) return;
  span.mutable_status()->set_code(otlp::Span::Status::CODE_ERROR);
  span.mutable_status()->set_message(call.status.message());
}

void AddSpans(const TracedCall& call, std::chrono::nanoseconds epoch, otlp::ScopeSpans& spans) {
  const auto add = [&](std::string_view name, const std::string& parent_id, Clock::time_point start,
                       Clock::time_point end) -> otlp::Span& {
    otlp::Span& span = *spans.add_spans();
    span.set_trace_id(call.context.trace_id);
    span.set_span_id(NewId(kSpanIdBytes));
    span.set_trace_state(call.context.state);
    span.set_parent_span_id(parent_id);
    span.set_name(name);
    span.set_kind(otlp::Span::KIND_INTERNAL);
    span.set_start_time_unix_nano((epoch + start.time_since_epoch()).count());
    span.set_end_time_unix_nano((epoch + end.time_since_epoch()).count());
    return span;
  };
  otlp::Span& whole = add(absl::StrCat("quantd.v1.QuantService/", call.rpc), call.context.parent_id,
                          call.arrival, call.end);
  whole.set_kind(otlp::Span::KIND_SERVER);
  DescribeCall(call, whole);
  if (!call.received) return;
  add("receive", whole.span_id(), call.arrival, *call.received);
  add("parse", whole.span_id(), *call.received, call.parsed.value_or(call.end));
  if (!call.parsed) return;

  // Devices report how long each stage took, but not when. So the stages are laid end to end, and
  // one that would pass the end of the call is moved back: they overlap in a pipeline.
  const engine::RunInfo& run = call.run;
  Clock::time_point end = *call.parsed;
  for (const auto& [name, seconds] :
       {std::pair("load", run.load_seconds), std::pair("queue", run.queue_seconds),
        std::pair("copy_in", run.trace.copy_in_seconds),
        std::pair("kernel", run.trace.kernel_seconds),
        std::pair("copy_out", run.trace.copy_out_seconds)}) {
    if (seconds <= 0) continue;
    const auto length = std::chrono::round<Clock::duration>(std::chrono::duration<double>(seconds));
    end = std::min(end + length, call.end);
    add(name, whole.span_id(), std::max(end - length, *call.parsed), end);
  }
}

}  // namespace

std::string EncodeExport(std::span<const TracedCall> calls,
                         const std::map<std::string, std::string>& resource) {
  google::protobuf::Arena arena;
  auto& request = *google::protobuf::Arena::Create<otlp::ExportRequest>(&arena);
  otlp::ResourceSpans& own = *request.add_resource_spans();
  for (const auto& [key, value] : resource) AddAttribute(*own.mutable_resource(), key, value);
  otlp::ScopeSpans& spans = *own.add_scope_spans();
  spans.mutable_scope()->set_name("quantd");
  const std::chrono::nanoseconds epoch =
      std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
  for (const TracedCall& call : calls) AddSpans(call, epoch, spans);
  return request.SerializeAsString();
}

absl::Status CheckExportAnswer(const std::string& body) {
  otlp::ExportResponse answer;
  if (!answer.ParseFromString(body) || answer.partial_success().rejected_spans() == 0) {
    return absl::OkStatus();
  }
  return InvalidArgument("it rejected ", answer.partial_success().rejected_spans(),
                         " spans: ", Quoted(answer.partial_success().error_message()));
}

}  // namespace quantd::tracing
